"""How the supervisor's descendants talk with it, and live through signals meant for their task."""

import errno
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TypeVar

from dask_agent.channel import Channel
from dask_agent.dispatcher import Group, Handler, dispatch
from dask_agent.exits import CANNOT_START, Failure
from dask_agent.processes import SIGNALS
from dask_agent.protocol import PROCESS_EVENTS, Fault, ProcessId

P = TypeVar("P")

_NOT_USERS = {"dask_agent", "dask", "distributed", "tornado", *sys.stdlib_module_names}
_ADVICE = {
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
    errno.EAGAIN: "raise the limit on processes (ulimit -u)",
    errno.ENOSPC: "free some space, or pass another disk as --local-directory",
    errno.EDQUOT: "free some space, or pass another disk as --local-directory",
}


class Supervisor:
    """A child's connection to the supervisor."""

    def __init__(self, name: str, process: ProcessId) -> None:
        self.process = process
        self.channel = Channel.connect(name, process)

    def events(self, group: Group[P]) -> P:
        return group.sender(self.channel.send)

    def notice(self, text: str) -> None:
        self.events(PROCESS_EVENTS).noticed(text)

    def exit_on_error(self, what: str) -> AbstractContextManager[None]:
        return exit_on_error(partial(self.events(PROCESS_EVENTS).failed, self.process), what)

    def dispatch_orders(self, *handlers: Handler) -> None:
        """Have the running event loop pass each order to its handler."""
        import asyncio  # here, since the planner has no use for it

        loop = asyncio.get_running_loop()

        def read() -> None:
            try:
                for order in self.channel.receive():
                    dispatch(order, *handlers)
            except EOFError:
                loop.remove_reader(self.channel)  # we are about to be killed

        loop.add_reader(self.channel, read)


@contextmanager
def exit_on_error(report: Callable[[Fault], None], what: str) -> Iterator[None]:
    """Make an error the supervisor's to show, once however many processes meet it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        report(describe_fault(error, what))
        os._exit(1)


def describe_fault(error: BaseException, what: str) -> Fault:
    while not isinstance(error, Failure) and error.__cause__:
        error = error.__cause__
    if isinstance(error, Failure):
        return Fault(status=error.status, cause=str(error), traceback="", in_dask=False)
    cause = f"{what}: {type(error).__name__}: {error}"
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    in_dask = {
        frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames
    } <= _NOT_USERS
    if in_dask and isinstance(error, OSError | ImportError):  # a port in use needs no traceback
        advice = _ADVICE.get(getattr(error, "errno", 0), "check the flags and the installation")
        return Fault(status=CANNOT_START, cause=f"{cause}; {advice}", traceback="", in_dask=False)
    return Fault(
        status=CANNOT_START,
        cause=f"{cause}; see the traceback above",
        traceback="".join(traceback.format_exception(error)),
        in_dask=in_dask,
    )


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
