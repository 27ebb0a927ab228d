"""Building a worker in its own process."""

import faulthandler
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import dask.config
from distributed import Worker
from distributed.utils import import_term

from dask_agent.child import Supervisor
from dask_agent.closed.finding import owners_keys
from dask_agent.closed.keys import tls_security
from dask_agent.compat import cuda
from dask_agent.compat.nanny import allow_memory
from dask_agent.compat.serving import run_loop
from dask_agent.compat.tls import mend_tls
from dask_agent.config.layers import CARRIERS, CLIENT_ONLY, WORKER_PAGES, dotted, nested, split_key
from dask_agent.dask_logs import set_up_dask_logs
from dask_agent.exits import Failure
from dask_agent.plan.model import CUDA_CLASS, DEFAULT_CLASS, Plan
from dask_agent.protocol import ProcessId
from dask_agent.worker.control import WorkerControl


def worker_options(plan: Plan, slot: int, address: str) -> dict[str, Any]:
    """The keywords of this slot's Nanny."""
    planned, shared = plan.workers[slot], dict(plan.options)
    shared.pop("worker_class", None)
    if address.startswith("tls://") and "security" not in shared and (keys := owners_keys(address)):
        plan = plan._replace(
            config=dask.config.merge(plan.config, nested(split_key(WORKER_PAGES), []))
        )
        shared |= {"security": tls_security(keys), "dashboard": False}
    name = planned.name
    is_text = name == plan.request.flags.get("spec_options", {}).get("name")
    is_number = name and name.isascii() and name.isdigit() and not is_text
    return {
        **planned.network,
        **shared,
        "worker_class": partial(make_worker, plan._replace(workers=[planned])),
        "name": int(name) if name and is_number else name,
        "nthreads": planned.nthreads,
        "memory_limit": planned.memory_limit,
        "resources": planned.resources,
        "local_directory": plan.scratch,
    }


def make_worker(
    plan: Plan, process: ProcessId, on_closed: Callable[[], None] = lambda: None, **kwargs: Any
) -> Worker:
    """`plan` has only this worker in it."""
    [planned] = plan.workers
    supervisor = Supervisor(plan.supervisor, process)
    with supervisor.exit_on_error("the worker cannot start"):
        set_up_dask_logs(plan, planned.name or f"pid {os.getpid()}")
        mend_tls()
        with suppress(OSError, RuntimeError):  # there is no stderr
            faulthandler.enable()
        # The nanny's start-up code has read the node's files and variables again.
        for key in list(dask.config.config):
            if dotted((key,)) in (*CLIENT_ONLY, *CARRIERS):
                del dask.config.config[key]
        dask.config.set({WORKER_PAGES: dask.config.get(WORKER_PAGES, config=plan.config)})
        allow_memory(planned.memory_limit)
        if planned.gpu:
            os.sched_setaffinity(0, planned.affinity)
            if planned.cls == CUDA_CLASS:
                cuda.enter_gpu(planned.gpu, planned.affinity)
        for name in plan.settings.pre_import:
            import_module(name)
        cls = _worker_class(plan.options.get("worker_class", DEFAULT_CLASS))
        return WorkerControl(cls, supervisor, plan.settings, planned, on_closed).hooked.build(
            **kwargs
        )


def _worker_class(name: str) -> type[Worker]:
    try:
        found = import_term(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise Failure(
            f"--worker-class {name} cannot be imported ({error}); check its name"
        ) from None
    if not (isinstance(found, type) and issubclass(found, Worker)):
        raise Failure(f"--worker-class {name} is not a subclass of distributed.Worker")
    return found


def run_without_nanny(plan: Plan, slot: int, process: ProcessId, address: str) -> None:
    os.environ.update(plan.workers[slot].env)
    kwargs = worker_options(plan, slot, address)
    kwargs.pop("preload_nanny", None)
    kwargs.setdefault("port", kwargs.pop("worker_port", None))

    async def serve() -> None:
        async with kwargs.pop("worker_class")(process, scheduler_ip=address, **kwargs) as worker:
            await worker.finished()

    run_loop(serve())
