"""Planning tasks, and telling the supervisor what came of it."""

import os
import signal
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn

from dask_agent import variables
from dask_agent.channel import Channel
from dask_agent.child import exit_on_error
from dask_agent.dispatcher import dispatch
from dask_agent.plan.model import Plan, Request
from dask_agent.plan.packing import pack_plan
from dask_agent.plan.report import summary
from dask_agent.planner.gather import make_plan
from dask_agent.planner.prepare import prepare
from dask_agent.processes import die_with_parent, fork
from dask_agent.protocol import (
    BOOT_EVENTS,
    PLANNER_ORDERS,
    SupervisorConfig,
    TaskId,
    WorkerInfo,
    planner_of,
)
from dask_agent.rendezvous import forget_ended_run


class Planner:
    """It forks for each task, since they wait for each other to compare their GPUs, and since one
    that is refused must not take the rest with it.
    """

    def __init__(self, supervisor: str, channel: Channel) -> None:
        self.supervisor, self.channel = supervisor, channel
        # The import waits for the first plan alone, and all of the others wait for the import.
        self.later_priority = os.getpriority(os.PRIO_PROCESS, 0) + 10

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that they need no reaping
        with suppress(EOFError):
            while True:
                for order in self.channel.receive():
                    dispatch(order, PLANNER_ORDERS.handled_by(self))
        os._exit(0)

    def plan(self, task: TaskId, request: dict[str, Any], is_alone: bool) -> None:
        parent = os.getpid()
        if fork():
            os.setpriority(os.PRIO_PROCESS, 0, self.later_priority)
            return
        die_with_parent(parent)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.channel.sock.close()
        _plan_task(task, Request(**request), self.supervisor, is_alone)
        os._exit(0)

    def finish(self) -> None:
        os._exit(0)


def _plan_task(task: TaskId, request: Request, supervisor: str, is_alone: bool) -> None:
    events = BOOT_EVENTS.sender(Channel.connect(supervisor, planner_of(task)).send)
    with exit_on_error(partial(events.refused, task), "dask-agent could not start"):
        forget_ended_run(request.environ)
        variables.replace_with(request.environ)
        with suppress(OSError):  # it has been killed already
            os.sched_setaffinity(0, os.sched_getaffinity(task))
        plan = make_plan(request, task)._replace(supervisor=supervisor)
        if request.role in ("worker", "guard"):
            plan.target.require()
        plan = prepare(plan, task, partial(events.made_files, task), is_alone)
        events.planned(task, _supervisor_config(plan), summary(plan), pack_plan(plan))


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
        early_address=plan.target.address if plan.has_nanny_preloads else None,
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
