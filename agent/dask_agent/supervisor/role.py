"""What every role has: its settings, the way signals stop it, and an end within the grace."""

import signal
from abc import ABC, abstractmethod

from dask_agent.config.settings import Settings
from dask_agent.dispatcher import Handler
from dask_agent.processes import STOP_SIGNALS, signal_name
from dask_agent.protocol import (
    PROCESS_EVENTS,
    TASK_EVENTS,
    Exit,
    Fault,
    ProcessId,
    SupervisorConfig,
    WorkerStatus,
)
from dask_agent.supervisor.context import Context, Outcome, Timer


def stopped_by(number: int) -> str:
    return f"stopped by {signal_name(number)}"


class Role(ABC):
    """One task's behaviour. Handlers note what happened, and `settle` acts on the result."""

    def __init__(self, context: Context, config: SupervisorConfig) -> None:
        self.context = context
        self.config = config
        self.settings = Settings(**config["settings"])
        self.grace = self.settings.grace or 0.0
        self.handlers: list[Handler] = [
            TASK_EVENTS.handled_by(self),
            PROCESS_EVENTS.handled_by(self),
        ]
        self.ending: Outcome | None = None  # decided, and within the grace of being the outcome
        self.outcome: Outcome | None = None
        self.grace_timer = Timer(context)
        self._interrupted = False

    @abstractmethod
    def stop(self, number: int) -> None:
        """The first signal that says to stop."""

    @abstractmethod
    def settle(self) -> None:
        """Act on the state that a batch of events and timers has left."""

    @abstractmethod
    def trouble(self) -> str | None:
        """Why `dask-agent health` should fail."""

    @abstractmethod
    def exited(self, process: ProcessId, exit: Exit) -> None: ...

    @abstractmethod
    def failed(self, process: ProcessId, fault: Fault) -> None: ...

    def warn(self, number: int) -> None:
        """A batch system says that the end is near."""
        self.ignore(number)

    def ignore(self, number: int) -> None:
        self.context.log("signal", f"ignoring {signal_name(number)}")

    def hung_up(self, process: ProcessId) -> None:
        """Of the fork server's children, the exit is the news."""
        return

    def noticed(self, text: str) -> None:
        self.context.log("notice", text, "WARNING")

    def announced(self, text: str) -> None:
        self.context.log("announcement", text)

    def registered(self, record: str) -> None:
        self.context.leftovers["record"] = record
        self.context.task_process.own(self.context.leftovers)

    def scheduler_address(self) -> str:
        return self.config["target"]

    def workers(self) -> list[WorkerStatus]:
        return []

    def last_words(self) -> list[str]:
        """What the last line adds to the cause."""
        return []

    def signalled(self, number: int, from_terminal: bool) -> None:
        if number in self.config["ignored_signals"]:
            self.ignore(number)
        elif number not in STOP_SIGNALS:
            self.warn(number)
        elif from_terminal and number == signal.SIGINT:
            self.interrupt()
        elif not self.ending:
            self.stop(number)

    def interrupt(self) -> None:
        """Ctrl-C. Slurm and LSF repeat their signals, so only a person can cut a stop short."""
        if self._interrupted:
            self.conclude("cut short by a second Ctrl-C")
        elif not self.ending:
            self.stop(signal.SIGINT)
        self._interrupted = True

    def end(self, status: int, cause: str) -> None:
        """Fix the outcome, unless that has been done, and be gone within the grace."""
        if not self.ending:
            self.ending = Outcome(status, cause)
            to_clean_up = min(0.3, self.grace / 10)
            self.grace_timer.start(
                self.grace - to_clean_up,
                lambda: self.conclude("the grace ran out, so what still ran was killed"),
            )

    def conclude(self, *remarks: str) -> None:
        if self.ending and not self.outcome:
            line = "; ".join([self.ending.cause, *remarks, *self.last_words()])
            self.outcome = Outcome(self.ending.status, line)

    def fail(self, fault: Fault) -> None:
        if not self.ending:
            self.context.task_process.show_traceback(fault["traceback"])
            self.end(fault["status"], fault["cause"])
