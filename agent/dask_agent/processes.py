"""The Linux process controls that keep a tree from outliving its root."""

import os
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from resource import struct_rusage
    from typing import NoReturn

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGALRM}  # Flux ends a job with ALRM
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # ignored under nohup
    STOP_SIGNALS.add(signal.SIGHUP)
WARNING_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG}
SIGNALS = STOP_SIGNALS | WARNING_SIGNALS

HASH_SEED = "6640"  # what Dask's nanny gives every worker
# Those that our interpreters can take. The rest change the import path, or run no program.
PYTHON_OPTIONS = ("-b", "-B", "-d", "-O", "-q", "-u", "-v", "-W", "-X")
UNKILLABLE_AFTER = 5.0  # a process stuck in a driver or a dead mount never goes

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def fork() -> int:
    """Python warns of any thread, even PyArrow's idle one, and under `-W error` 3.15 raises.

    Threads that a worker would miss are for `forkserver.hazards` to find.
    """
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def die_with_parent(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def outlive_parent() -> None:
    """Wake up when it dies, so as to clean up after it even if the whole job was suspended."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def reap() -> Iterator[tuple[int, int, "struct_rusage"]]:
    """Yield the pid, status (negative for a signal) and usage of each child that has ended."""
    with suppress(ChildProcessError):
        while True:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
            if not pid:
                return
            yield pid, os.waitstatus_to_exitcode(status), usage


def children_of(pid: int) -> list[int]:
    """Read from the parent's side: under hidepid, some of our own children are not listed."""
    found: list[int] = []
    if not os.path.exists("/proc/thread-self/children"):  # the kernel was built without it
        import psutil

        with suppress(psutil.Error):
            found = [child.pid for child in psutil.Process(pid).children()]
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as listing:
                found += map(int, listing.read().split())
    return found


def kill_trees(roots: Iterable[int], deputy: int = 0) -> None:
    """Kill these processes and their descendants.

    All are stopped first, so that none forks, or sees another die and fills the log with it. The
    `deputy` is not, since it must finish the job if we are killed in between.
    """
    doomed = list(roots)
    for pid in doomed:  # which grows
        if pid != deputy:
            send_signal(pid, signal.SIGSTOP)
        doomed += children_of(pid)
    for pid in doomed:
        send_signal(pid, signal.SIGKILL)


def kill_descendants(spare: Collection[int] = (), deputy: int = 0) -> None:
    """Kill and reap all below this subreaper, but for the children in `spare` and theirs."""
    deadline = time.monotonic() + UNKILLABLE_AFTER
    while time.monotonic() < deadline:
        doomed = [pid for pid in children_of(os.getpid()) if pid not in spare]
        if not doomed:
            return
        kill_trees(doomed, deputy)
        time.sleep(0.002)
        for pid in doomed:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def send_signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by {signal_name(-status)}"


def shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status


def raise_open_files_limit() -> None:
    """For the processes that hold a few descriptors for each worker."""
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def open_files_for(workers: int) -> int:
    """What the busiest of our processes holds, which is that of the nannies."""
    return 40 + 12 * workers


def add_cpus(cpus: Iterable[int]) -> None:
    with suppress(OSError):
        os.sched_setaffinity(0, {*cpus, *os.sched_getaffinity(0)})


def is_python(program: str) -> bool:
    return os.path.basename(program).rstrip("0123456789.") == "python"


def split_python_options(args: list[str]) -> tuple[list[str], list[str]]:
    """The interpreter's options, one a word, and the rest: `-uOm x` is `-u -O` and `-m x`."""
    options: list[str] = []
    rest = list(args)
    while rest and rest[0][:1] == "-" and rest[0][1:2].isalpha():
        word = rest.pop(0)
        option, attached = word[:2], word[2:]
        if option in ("-m", "-c"):
            return options, [option, attached, *rest] if attached else [option, *rest]
        if option in ("-W", "-X"):
            option += rest.pop(0) if rest and not attached else attached
        elif attached:
            rest.insert(0, f"-{attached}")
        options.append(option)
    return options, rest


def python_calling(
    module: str, function: str, *args: int, record: str = "", options: Iterable[str] = ()
) -> list[str]:
    """A command that makes this call in a new interpreter with our options and import path.

    It reads ahead, and keeps the record of that name; with none, it only uses the workers'.
    """
    read_ahead = f"start({record!r}, for_other_interpreters={record in ('run', 'guard')})"
    statements = [
        "import sys",
        "sys.path[:] = sys.argv[1:]",
        "del sys.argv[1:]",
        "from dask_agent import readahead",
        f"readahead.{read_ahead}" if record else "readahead.use('worker')",
        f"import {module} as m",
        f"m.{function}(*{args})",
    ]
    ours, _ = split_python_options(sys.orig_argv[1:])
    kept = [option for option in (*ours, *options) if option[:2] in PYTHON_OPTIONS]
    return [sys.executable, *kept, "-c", "; ".join(statements), *sys.path]


def exit_now() -> "NoReturn":
    """Without waiting for threads, or taking the interpreter apart."""
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        stream.flush()
    os._exit(0)


def exec_command(command: list[str], environ: dict[str, str]) -> "NoReturn":
    """Become a user's command, with the signal handling that a shell would give it."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.execvpe(command[0], command, environ)
