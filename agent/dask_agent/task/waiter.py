"""Passing signals to the supervisor and writing its log, until it gives the exit status."""

import os
import signal
import socket
import threading
from contextlib import suppress

from dask_agent import log
from dask_agent.channel import Channel, peer_uid
from dask_agent.dispatcher import dispatch
from dask_agent.exits import CANNOT_START, OK
from dask_agent.leftovers import hold_scratch, remove_leftovers
from dask_agent.processes import SIGNALS, UNKILLABLE_AFTER, adopt_orphans, kill_descendants, reap
from dask_agent.protocol import GREETING, TASK_EVENTS, TASK_ORDERS, Leftovers, Level

_SI_KERNEL = 0x80  # the origin of a terminal's signals
_TO_BE_ADMITTED = 20.0  # by another task's supervisor, which may be starting on a cold node
_SUPERVISOR_DIED = CANNOT_START, "the supervisor died; see above, or look for an OOM kill"


def await_own_supervisor(fd: int, inherited: set[int], is_shared: bool) -> tuple[int, str]:
    adopt_orphans()
    waiter = Waiter(socket.socket(fileno=fd))
    waiter.wait()
    if not (waiter.outcome and is_shared):  # if it is, it may be serving other tasks still
        kill_descendants(spare=inherited)
    return waiter.finish()


def join_supervisor(name: str) -> tuple[int, str] | None:
    """None if this task must start alone after all."""
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            sock.connect("\0" + name)
        except OSError:
            return None
        if peer_uid(sock) != os.geteuid():
            return None
        sock.settimeout(_TO_BE_ADMITTED)
        waiter = Waiter(sock)
        streams = [os.dup(1), os.dup(2)]
        greeting = GREETING.sender(lambda message: waiter.channel.send(message, streams))
        greeting.join(os.getpid(), dict(os.environ))
        waiter.wait()
    return waiter.finish() if waiter.is_admitted else None


class Waiter:
    def __init__(self, sock: socket.socket) -> None:
        self.channel = Channel(sock)
        self.outcome: tuple[int, str] | None = None
        self.leftovers: Leftovers = {}
        self.is_admitted = False

    def wait(self) -> None:
        """The connection ends when all of this task's processes have."""
        with suppress(EOFError, TimeoutError):
            while True:
                for order in self.channel.receive():
                    dispatch(order, TASK_ORDERS.handled_by(self))

    def finish(self) -> tuple[int, str]:
        status, cause = self.outcome or _SUPERVISOR_DIED
        if status and "rendezvous" in self.leftovers:
            from dask_agent.rendezvous import COMMAND_ENDED, Rendezvous

            rendezvous = Rendezvous(*self.leftovers["rendezvous"])
            if rendezvous.rank and rendezvous.is_over():  # as this task was still starting
                status, cause = OK, COMMAND_ENDED
        remove_leftovers(self.leftovers)
        return status, cause

    def set_up_log(self, log_format: str, rank: int | None) -> None:
        log.set_up(log_format, rank)

    def log(self, level: Level, event: str, text: str, worker: str | None) -> None:
        log.say(text, level, event, worker)

    def show_traceback(self, text: str) -> None:
        if text:
            log.show_traceback(text)

    def own(self, leftovers: Leftovers) -> None:
        self.leftovers = leftovers
        hold_scratch(leftovers)

    def exit(self, status: int, cause: str) -> None:
        self.outcome = status, cause
        self.channel.sock.settimeout(UNKILLABLE_AFTER + 1)

    def admit(self) -> None:
        self.is_admitted = True
        self.channel.sock.settimeout(None)
        threading.Thread(target=self._pass_signals_on, daemon=True).start()

    def _pass_signals_on(self) -> None:
        """Signals stay blocked and are taken here, where their sender can be seen."""
        events = TASK_EVENTS.sender(self.channel.send)
        while True:
            info = signal.sigwaitinfo({*SIGNALS, signal.SIGCHLD})
            if info.si_signo == signal.SIGCHLD:
                for _ in reap():
                    pass
            else:
                events.signalled(info.si_signo, from_terminal=info.si_code == _SI_KERNEL)
