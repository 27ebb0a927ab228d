"""Making a forked worker what a spawned one would be, or spawning where a fork cannot."""

import multiprocessing
import os
import pickle
import resource
import socket
import sys
from functools import partial
from typing import NamedTuple

from dask_agent.plan.model import Plan
from dask_agent.runtime import fresh, internals, worker

_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})


class Snapshot:
    """What the template has imported, and from where."""

    def __init__(self) -> None:
        self.path = list(sys.path)
        self.environ = dict(os.environ)
        files = {
            vars(module).get("__file__")
            for module in list(sys.modules.values())
            if hasattr(module, "__dict__")
        }
        # A folder's own time changes when a package is installed in it.
        self.stamps = {path: _stamp(path) for path in {*files, *self.path} if isinstance(path, str)}

    def is_outdated(self) -> bool:
        for folder in filter(os.path.isdir, set(sys.path) - set(self.path)):
            if any(name.partition(".")[0] in sys.modules for name in os.listdir(folder)):
                return True  # it would hide a module that is already loaded
        return any(_stamp(path) != stamp for path, stamp in self.stamps.items())


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


class Inheritance(NamedTuple):
    """What a spawned worker would get from its nanny's process."""

    environ: dict[str, str]
    path: list[str]
    folder: str
    limits: dict[int, tuple[int, int]]
    daemon: bool
    pristine: bool  # nothing has had the chance to change code on disk
    target: bytes
    queues: list[str]

    @classmethod
    def of_this_process(
        cls, added: dict[str, str], daemon: bool, pristine: bool, target: bytes, queues: list[str]
    ) -> "Inheritance":
        limits = {limit: resource.getrlimit(limit) for limit in _LIMITS}
        return cls(
            os.environ | added, sys.path, os.getcwd(), limits, daemon, pristine, target, queues
        )


def run_for_nanny(plan: Plan, snapshot: Snapshot, nanny: socket.socket, fds: list[int]) -> None:
    with nanny, nanny.makefile("rb") as stream:
        inherited: Inheritance = pickle.load(stream)
    sys.path[:] = inherited.path
    os.chdir(inherited.folder)
    for limit, value in inherited.limits.items():
        if resource.getrlimit(limit) != value:
            resource.setrlimit(limit, value)
    job = partial(_run_target, inherited, fds)
    usable = inherited.environ == snapshot.environ and (
        inherited.pristine or not snapshot.is_outdated()
    )
    if not (usable and plan.settings.prefork):
        for fd in fds:
            os.set_inheritable(fd, True)
        fresh.restart(job, plan.config, inherited.environ, plan.scratch)
    job()


def _run_target(inherited: Inheritance, fds: list[int]) -> None:
    multiprocessing.set_start_method("spawn", force=True)
    process = multiprocessing.current_process()
    process.name, process.daemon = "Dask Worker process (from Nanny)", inherited.daemon
    internals.run_worker_target(pickle.loads(inherited.target), inherited.queues, fds)


def run_alone(plan: Plan, snapshot: Snapshot, slot: int, address: str) -> None:
    """`--no-nanny`."""
    job = partial(worker.run_without_nanny, plan, slot, address)
    if not plan.settings.prefork or snapshot.is_outdated():
        fresh.restart(job, plan.config, dict(os.environ), plan.scratch)
    job()
