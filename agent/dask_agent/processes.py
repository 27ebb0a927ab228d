"""The Linux process controls that keep a tree from outliving its root."""

import os
import signal
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # ignored under nohup
    STOP_SIGNALS.add(signal.SIGHUP)
WARNING_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG}
SIGNALS = STOP_SIGNALS | WARNING_SIGNALS

HASH_SEED = "6640"  # what Dask's nanny gives every worker

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_UNKILLABLE_AFTER = 5.0  # a process stuck in a driver or a dead mount never goes


def _prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def outlive_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, 0)


def reap() -> Iterator[tuple[int, int]]:
    """Yield the pid and status (negative for a signal) of each child that has ended."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def kill_descendants(spare: Collection[int] = (), deputy: int = 0) -> None:
    """Kill every descendant of this subreaper, but for the children in `spare` and theirs.

    All are stopped first, so that none sees another die and fills the log with it. The `deputy`
    is not, since it must finish the job if we are killed in between.
    """
    import psutil

    deadline = time.monotonic() + _UNKILLABLE_AFTER
    while time.monotonic() < deadline:
        doomed = set(psutil.Process().children(recursive=True))
        for kept in [process for process in doomed if process.pid in spare]:
            with suppress(psutil.Error):
                doomed -= {kept}
                doomed -= set(kept.children(recursive=True))
        if not doomed:
            return
        stopped = [process for process in doomed if process.pid != deputy]
        for number, processes in ((signal.SIGSTOP, stopped), (signal.SIGKILL, doomed)):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
        time.sleep(0.002)
        for process in doomed:
            with suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def is_python(program: str) -> bool:
    return os.path.basename(program).rstrip("0123456789.") == "python"


def python_calling(module: str, function: str, *args: int) -> list[str]:
    """A command that makes this call in a new interpreter with our import path."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; import {module} as m"
    return [sys.executable, "-c", f"{code}; m.{function}(*{args})", *sys.path]


def exec_command(command: list[str], environ: dict[str, str]) -> "NoReturn":
    """Become a user's command, with the signal handling that a shell would give it."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.execvpe(command[0], command, environ)
