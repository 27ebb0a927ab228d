"""Making a forked worker what a spawned one would be, or spawning where a fork cannot."""

import os
import pickle
import resource
import socket
import sys
from functools import partial

from dask_agent.forkserver.hazards import reseed
from dask_agent.forkserver.reexec import Job, re_exec
from dask_agent.nanny.inheritance import Inheritance
from dask_agent.plan.model import Plan
from dask_agent.processes import open_files_for
from dask_agent.protocol import ProcessId


class Snapshot:
    """What the fork server has imported, from where, and under which variables."""

    def __init__(self, plan: Plan, has_hazard: bool) -> None:
        self.has_hazard = has_hazard
        self.plan = plan
        self.path = list(sys.path)
        self.stamps: dict[str, tuple[int, int, int] | None] = {}
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.open_files = max(soft, min(hard, open_files_for(1))), hard

    def note_files(self) -> None:
        files = {
            vars(module).get("__file__")
            for module in list(sys.modules.values())
            if hasattr(module, "__dict__")
        }
        # A folder's own time changes when a package is installed in it.
        self.stamps = {path: _stamp(path) for path in {*files, *self.path} if isinstance(path, str)}

    def suits(self, plan: Plan) -> bool:
        return plan.settings.prefork and not self.has_hazard and _values(plan) == _values(self.plan)

    def is_outdated(self) -> bool:
        for folder in filter(os.path.isdir, set(sys.path) - set(self.path)):
            if any(name.partition(".")[0] in sys.modules for name in os.listdir(folder)):
                return True  # it would hide a module that is already loaded
        return any(_stamp(path) != stamp for path, stamp in self.stamps.items())


def _values(plan: Plan) -> dict[str, str | None]:
    return {name: variable.value for name, variable in plan.variables.items()}


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


def run_for_nanny(
    plan: Plan, snapshot: Snapshot, worker: ProcessId, nanny: socket.socket, fds: list[int]
) -> None:
    from dask_agent.compat.nanny import run_worker_target

    with nanny, nanny.makefile("rb") as stream:
        inheritance: Inheritance = pickle.load(stream)
    streams, queues = fds[:2], fds[2:]
    inheritance.take_on(streams)
    for fd in queues:
        os.set_inheritable(fd, True)
    is_usable = not inheritance.environ and (inheritance.is_pristine or not snapshot.is_outdated())
    job = partial(run_worker_target, inheritance.target, queues, worker)
    _run(job, plan, snapshot.suits(plan) and is_usable)


def run_alone(plan: Plan, snapshot: Snapshot, worker: ProcessId, slot: int, address: str) -> None:
    """`--no-nanny`."""
    from dask_agent.worker.main import run_without_nanny

    job = partial(run_without_nanny, plan, slot, worker, address)
    _run(job, plan, snapshot.suits(plan) and not snapshot.is_outdated())


def _run(job: Job, plan: Plan, in_this_fork: bool) -> None:
    if not in_this_fork:
        re_exec(job, plan.config, dict(os.environ))
    reseed()
    job()
