"""How the supervisor's descendants talk with it, and live through signals meant for it."""

import asyncio
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dask_agent.channel import Channel
from dask_agent.exits import CANNOT_START, Failure
from dask_agent.processes import SIGNALS


@contextmanager
def reporting(channel: Channel, what: str) -> Iterator[None]:
    """Make an error the supervisor's to show, once however many processes meet it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if failure := next((one for one in _causes(error) if isinstance(one, Failure)), None):
            channel.send("failed", status=failure.status, cause=str(failure), details="")
        else:
            root = _causes(error)[-1]
            cause = f"{what}: {type(root).__name__}: {root}"
            details = "" if _is_ours_or_dasks(root) else "".join(traceback.format_exception(root))
            advice = (
                "see the traceback above" if details else "check the flags and the installation"
            )
            channel.send("failed", status=CANNOT_START, cause=f"{cause}; {advice}", details=details)
        os._exit(1)


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _is_ours_or_dasks(error: BaseException) -> bool:
    """A port in use or a missing module needs no traceback; an error in a user's code does."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    known = (
        "dask_agent",
        "distributed",
        "dask",
        "tornado",
        "asyncio",
        "importlib",
        "shutil",
        "ssl",
    )
    plain = isinstance(error, OSError | ImportError)
    return plain and all(name.partition(".")[0] in (*known, "contextlib") for name in modules)


def obey(channel: Channel, servant: object) -> None:
    """Have the running loop pass each message with the op `x` to `servant.on_x`."""
    loop = asyncio.get_running_loop()

    def read() -> None:
        try:
            for message in channel.receive():
                getattr(servant, "on_" + message.pop("op"))(**message)
        except EOFError:
            loop.remove_reader(channel)  # the template is about to kill us

    loop.add_reader(channel, read)


def survive_signals(notice: Callable[[int], None] = lambda number: None) -> None:
    """Slurm and `tini -g` signal every process, and it is the supervisor that decides.

    Handlers rather than SIG_IGN or a mask, both of which the subprocesses of tasks would inherit.
    """
    for number in SIGNALS:
        signal.signal(number, lambda number, frame: notice(number))
        signal.siginterrupt(number, False)
    ours = {number: signal.getsignal(number) for number in SIGNALS}

    def restore() -> None:
        for number, handler in ours.items():
            if signal.getsignal(number) is handler:
                usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                signal.signal(number, usual)

    os.register_at_fork(after_in_child=restore)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
