"""What a plan needs before any process starts: scratch, the pid file, a `run`'s rendezvous."""

import fcntl
import os
import re
import resource
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dask_agent.exits import BadInput, Failure
from dask_agent.forkserver.libraries import CLIENTS_LIBRARIES, shareable
from dask_agent.log import count
from dask_agent.plan.model import Plan
from dask_agent.processes import open_files_for
from dask_agent.protocol import Leftovers, TaskId

_SETTLED = 60  # seconds; a younger folder may be about to be locked


def prepare(
    plan: Plan, task: TaskId, announce: Callable[[Leftovers], None], is_alone: bool
) -> Plan:
    """Each file is announced as soon as can be, so that it is removed however the task ends."""
    _check_open_files(len(plan.workers))
    # Dask adds no folder of its own to a path that has "dask-scratch-space" in it.
    prefix = f"dask-scratch-space-{_kernel_id()}-"
    scratch = os.path.join(plan.scratch_parent, prefix + os.urandom(6).hex())
    leftovers = Leftovers(scratch=scratch)
    announce(leftovers)
    try:
        os.makedirs(scratch, 0o700)
    except OSError as error:
        raise BadInput(
            f"cannot write scratch files in {plan.scratch_parent}: {error.strerror}; "
            "pass a writable folder as --local-directory"
        ) from None
    plan = plan._replace(scratch=scratch)

    if pid_file := plan.request.flags.get("pid_file"):
        try:
            Path(pid_file).write_text(str(task))
        except OSError as error:
            raise BadInput(f"cannot write --pid-file {pid_file}: {error.strerror}") from None
        leftovers["pid_file"] = os.path.abspath(pid_file)
    announce(leftovers)
    if plan.request.role == "run":
        from dask_agent.planner.run import open_rendezvous, prepare_run

        leftovers["rendezvous"] = rendezvous = open_rendezvous(plan, task)
        announce(leftovers)
        plan = prepare_run(plan, rendezvous, task, is_alone)
    elif loaded := plan.request.environ.get(CLIENTS_LIBRARIES):
        plan = plan._replace(libraries=shareable(loaded.split(",")))
    _purge_abandoned(Path(plan.scratch_parent), prefix)
    return plan


def _check_open_files(workers: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < (needed := open_files_for(workers)):
        raise Failure(
            f"the hard limit on open files (ulimit -Hn) is {most}, and {count(workers, 'worker')} "
            f"would need {needed}; raise it, or start fewer"
        )


def _kernel_id() -> str:
    """Keeps purging to this kernel's folders, the only ones whose locks we can trust."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return re.sub(r"[^\w.]", "_", os.uname().nodename, flags=re.ASCII)


def _purge_abandoned(parent: Path, prefix: str) -> None:
    """Remove the scratch folders of this host's agents that were killed whole."""
    with suppress(OSError):
        for other in parent.glob(prefix + "*"):
            with suppress(OSError):
                found = other.lstat()
                if found.st_uid == os.getuid() and found.st_mtime < time.time() - _SETTLED:
                    _purge(other)


def _purge(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
    finally:
        os.close(fd)
