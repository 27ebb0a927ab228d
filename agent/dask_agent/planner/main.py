"""Planning a task, and telling the supervisor what came of it."""

import base64
import os
import pickle
import signal
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn

from dask_agent.child import Supervisor, exit_on_error
from dask_agent.dispatcher import dispatch
from dask_agent.plan.model import Plan, Request
from dask_agent.plan.report import summary
from dask_agent.planner.prepare import prepare
from dask_agent.planning import make_plan
from dask_agent.processes import die_with_parent
from dask_agent.protocol import (
    BOOT_EVENTS,
    PLANNER,
    PLANNER_ORDERS,
    BootEvents,
    SupervisorConfig,
    TaskId,
    WorkerInfo,
)
from dask_agent.rendezvous import forget_ended_run


def plan_task(
    events: BootEvents, task: TaskId, request: Request, supervisor: str, is_alone: bool
) -> Plan:
    """Exits the process if the request is refused."""
    with exit_on_error(partial(events.refused, task), "dask-agent could not start"):
        forget_ended_run(request.environ)
        plan = make_plan(request, task)
        if request.role in ("worker", "guard"):
            plan.target.require()
        plan = plan._replace(supervisor=supervisor)
        plan = prepare(plan, task, partial(events.made_files, task), is_alone)
        events.planned(task, _supervisor_config(plan), summary(plan), pack_plan(plan))
    return plan


def pack_plan(plan: Plan) -> str:
    return base64.b64encode(pickle.dumps(plan)).decode()


def unpack_plan(packed: str) -> Plan:
    plan: Plan = pickle.loads(base64.b64decode(packed))
    return plan


def has_nanny_preloads(plan: Plan) -> bool:
    return bool(plan.options.get("preload_nanny") or plan.config["distributed"]["nanny"]["preload"])


def _supervisor_config(plan: Plan) -> SupervisorConfig:
    return SupervisorConfig(
        settings=asdict(plan.settings),
        workers=[
            WorkerInfo(
                name=worker.name,
                nthreads=worker.nthreads,
                memory_limit=worker.memory_limit,
                card=worker.gpu.uuid if worker.gpu else None,
            )
            for worker in plan.workers
        ],
        nanny=plan.nanny,
        early_address=plan.target.address if has_nanny_preloads(plan) else None,
        ignored_signals=list(plan.task.ignored_signals),
        target=str(plan.target),
        host=os.uname().nodename,
        rank=plan.task.rank,
        size=plan.task.size,
        local_size=plan.task.local_size,
        job_hosts=list(plan.hosting.job_hosts),
        has_early_command=bool(plan.hosting.reserved_port),
        has_report="report" in plan.request.flags,
    )


class Planner:
    """Plans the tasks that share a fork server. It forks for each, since they wait for each other
    to compare their GPUs, and since one that is refused must not take the rest with it.
    """

    def __init__(self, supervisor: str) -> None:
        self.supervisor = supervisor

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that they need no reaping
        self.channel = Supervisor(self.supervisor, PLANNER).channel
        with suppress(EOFError):
            while True:
                for order in self.channel.receive():
                    dispatch(order, PLANNER_ORDERS.handled_by(self))
        os._exit(0)

    def plan(self, task: TaskId, request: dict[str, Any]) -> None:
        parent = os.getpid()
        if os.fork():
            return
        die_with_parent(parent)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.channel.sock.close()
        os.environ.clear()
        os.environ.update(request["environ"])
        with suppress(OSError):  # it has been killed already
            os.sched_setaffinity(0, os.sched_getaffinity(task))
        events = Supervisor(self.supervisor, f"planner-{task}").events(BOOT_EVENTS)
        plan_task(events, task, Request(**request), self.supervisor, is_alone=False)
        os._exit(0)

    def finish(self) -> None:
        os._exit(0)
