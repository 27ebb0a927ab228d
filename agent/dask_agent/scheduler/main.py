"""The scheduler of `dask-agent scheduler`, or that of a `run`."""

import os
from functools import partial
from typing import Any

import dask.config

from dask_agent.child import Supervisor, survive_signals
from dask_agent.closed.keys import tls_config
from dask_agent.compat.server import run_dasks_command, serve_until_signalled
from dask_agent.compat.serving import run_loop
from dask_agent.detect.gpus import pinning
from dask_agent.plan.encryption import check_closable
from dask_agent.plan.model import Plan
from dask_agent.protocol import SCHEDULER, SCHEDULER_EVENTS
from dask_agent.scheduler.build import FAILED, OwnScheduler
from dask_agent.scheduler.run import Host


def main(plan: Plan) -> None:
    survive_signals()
    supervisor = Supervisor(plan.supervisor, SCHEDULER)
    if gpus := plan.share.found.gpus:  # in a spelling that Dask's NVML calls can read
        os.environ.update(pinning(gpus))
    with supervisor.exit_on_error(FAILED):
        if plan.rendezvous:
            run_loop(Host(plan, supervisor).serve())
        else:
            _serve_alone(plan, supervisor)


def _serve_alone(plan: Plan, supervisor: Supervisor) -> None:
    flags = plan.request.flags
    # Dask's own clients must get into what Dask's own line started. In a container, keys cannot be
    # shared, and the network is the boundary.
    stays_open = flags.get("taken_over") or plan.task.is_contained
    is_closed = flags.get("tls", plan.settings.tls and not stays_open)
    has_own_keys = dask.config.get("distributed.comm.tls.scheduler.cert")
    if plan.settings.tls and not (is_closed or has_own_keys or flags.get("taken_over")):
        supervisor.notice("in a container, anyone who reaches the scheduler gets in; see --tls")
    own = OwnScheduler(plan, supervisor, keys="" if is_closed else None)
    own.when_serving = supervisor.events(SCHEDULER_EVENTS).serving

    def build(**options: Any) -> Any:
        if is_closed and not has_own_keys:
            options = _with_throwaway_keys(own, options)
        return own.build(**options)

    if flags.get("taken_over") and "spec_options" in flags:
        run_loop(serve_until_signalled(partial(build, **flags["spec_options"])))
    else:
        run_dasks_command(list(plan.request.extra_args), build)
    own.forget()


def _with_throwaway_keys(own: OwnScheduler, options: dict[str, Any]) -> dict[str, Any]:
    given = options["protocol"]
    check_closable(given if isinstance(given, list) else [given], [options["host"]], "--no-tls")
    dask.config.set(tls_config(own.make_keys()))
    return options | {"security": None, "protocol": given or "tls"}
