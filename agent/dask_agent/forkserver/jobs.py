"""What the fork server's children run. Each imports its code here, unless that has been done."""

import os
import resource
import socket
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from dask_agent.channel import Channel
from dask_agent.forkserver.forking import Snapshot
from dask_agent.forkserver.reexec import Job, re_exec
from dask_agent.plan.model import Plan
from dask_agent.processes import open_files_for
from dask_agent.protocol import ProcessId, TaskId

PRELOADS_SECURITY = "security.pickle"  # in scratch, where a nanny leaves it for the link


class NannyOrder(NamedTuple):
    task: TaskId
    nanny: ProcessId
    plan: Plan
    slot: int
    address: str


@dataclass(eq=False)
class Child:
    """A process, or until it has a pid the wish for one."""

    owners: dict[ProcessId, TaskId | None]  # the nannies' process goes by the ids of them all
    job: Job
    pid: int = 0
    is_command: bool = False
    nannies: list[NannyOrder] = field(default_factory=list)
    nanny: Channel | None = None  # of a worker: who waits for its exit
    fds: tuple[int, ...] = ()  # which are for it alone

    def release(self) -> None:
        if self.nanny:
            self.nanny.sock.close()
        for fd in self.fds:
            os.close(fd)


def link(plan: Plan, is_guard: bool) -> None:
    if is_guard:
        from dask_agent.link.port_link import PortLink

        PortLink.main(plan)
    else:
        from dask_agent.link.dask_link import DaskLink

        left = {"preloads_security": os.path.join(plan.scratch, PRELOADS_SECURITY)}
        DaskLink.main(plan._replace(options=plan.options | left))


def scheduler(plan: Plan) -> None:
    from dask_agent.scheduler.main import main

    main(plan)


def command(plan: Plan, process: ProcessId, address: str) -> None:
    from dask_agent.forkserver.command import main

    main(plan, process, address)


def nannies(orders: list[NannyOrder], snapshot: Snapshot, fork_server: socket.socket) -> None:
    from dask_agent.nanny.main import main

    # Not the hard limit, or a preload that raises it to that would seem to have changed nothing.
    soft, hard = snapshot.open_files
    wanted = max(soft, 2 * open_files_for(len(orders)))
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))
    job = partial(main, orders, fork_server.detach(), snapshot.plan)
    if snapshot.has_hazard:
        os.set_inheritable(job.args[1], True)
        re_exec(job, snapshot.plan.config, dict(os.environ))
    job()
