"""How the supervisor's descendants talk with it, and live through signals meant for it."""

import asyncio
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dask_agent.channel import Channel, Message
from dask_agent.exits import CANNOT_START, Failure
from dask_agent.processes import SIGNALS

_NOT_USERS = {"dask_agent", "dask", "distributed", "tornado", *sys.stdlib_module_names}


@contextmanager
def reporting(channel: Channel, what: str) -> Iterator[None]:
    """Make an error the supervisor's to show, once however many processes meet it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        channel.send("failed", **_describe(error, what))
        os._exit(1)


def _describe(error: BaseException, what: str) -> Message:
    while not isinstance(error, Failure) and error.__cause__:
        error = error.__cause__
    if isinstance(error, Failure):
        return {"status": error.status, "cause": str(error)}
    cause = f"{what}: {type(error).__name__}: {error}"
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    in_dask = packages <= _NOT_USERS
    if in_dask and isinstance(error, OSError | ImportError):  # a port in use needs no traceback
        return {"status": CANNOT_START, "cause": f"{cause}; check the flags and the installation"}
    return {
        "status": CANNOT_START,
        "cause": f"{cause}; see the traceback above",
        "details": "".join(traceback.format_exception(error)),
        "in_dask": in_dask,
    }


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
