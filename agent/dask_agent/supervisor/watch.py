"""The deadlines on a scheduler that is absent, lost or silent."""

from enum import Enum

from dask_agent.config.settings import Settings
from dask_agent.exits import BAD_INPUT, NEVER_JOINED, SCHEDULER_LOST
from dask_agent.protocol import LINK, WATCH_ORDERS, Fault, ProcessId
from dask_agent.supervisor.context import Context, Outcome, Timer

_WARN_AFTER = 10.0
_BEFORE_A_NEW_LINK = 0.5


class Contact(Enum):
    """Each of these holds one deadline."""

    ABSENT = "the link cannot reach it: until the death timeout, which a worker's word renews"
    CONNECTED = "it was heard lately: until it is time to ask for a sign of life"
    SILENT = "it has been asked for a sign of life: until the stall timeout"


class SchedulerWatch:
    """Its owner reads `is_connected`, `generation` and `failure`."""

    def __init__(self, context: Context, settings: Settings, target: str) -> None:
        self.context, self.settings = context, settings
        self.address = target
        self.contact = Contact.ABSENT
        self.failure: Outcome | None = None
        self.generation = 0  # how often another scheduler has taken the last one's place
        self.links = 0  # how many link processes have been started; orders die with theirs
        self.mismatch = ""  # how the scheduler's versions differ from ours
        self.began = context.now

        # For the owner to set.
        self.has_joined = False
        self.has_guests = False  # workers that can vouch for a scheduler whose id is unknown
        self.joins_anyone = settings.rejoin == "any"
        self.after_a_loss = settings.scheduler_wait
        self.quiet_until = 0.0  # before this, a missing scheduler is not worth a line in the log

        self._link = context.orders_for(LINK, WATCH_ORDERS)
        self._id: str | None = None
        self._has_answered = False
        self._unvouched: tuple[str, bool] | None = None
        self._obstacle = "it did not answer; check the address"
        self._reported = ""
        self._heard_while_absent = -float("inf")
        self._heartbeat_interval = 1.0
        self._warned_of_silence = False
        self._deadline, self._warning, self._new_link = (Timer(context) for _ in range(3))

    @property
    def is_connected(self) -> bool:
        return self.contact is not Contact.ABSENT

    def start(self) -> None:
        self.began = self.context.now
        self._start_link()
        self._await_scheduler()

    def _start_link(self) -> None:
        self.links += 1
        self.context.fork_server.start_link()
        self._link.repeat()

    def hush(self) -> None:
        """The scheduler's going is expected from here on."""
        self.quiet_until = float("inf")

    def _await_scheduler(self) -> None:
        seconds = self.after_a_loss if self.has_joined else self.settings.scheduler_wait

        def give_up() -> None:
            if self.has_joined:
                what = f"lost the scheduler at {self.address}, and it was not back in {seconds:g} s"
            else:
                what = f"never joined in {seconds:g} s"
            self._fail(f"{what}: {self._obstacle}")

        self._deadline.start(seconds, give_up)

    def _fail(self, cause: str) -> None:
        status = SCHEDULER_LOST if self.has_joined else NEVER_JOINED
        self.failure = self.failure or Outcome(status, cause)

    def unreachable(self, cause: str) -> None:
        if not self.links:
            return
        self._obstacle, self._unvouched = cause, None
        if self.is_connected:
            self.contact, self._reported = Contact.ABSENT, ""
            self._heard_while_absent = -float("inf")
            self._warning.cancel()
            self._await_scheduler()
        if cause != self._reported and self.context.now >= self.quiet_until:
            self._reported = cause
            self.context.log("waiting", f"waiting for the scheduler: {cause}", "WARNING")

    def answered(self, address: str, id: str | None, authenticated: bool, mismatch: str) -> None:
        if not self.links or self.failure:
            return
        if id is None and not self.is_connected and self.has_guests:
            self._unvouched = address, authenticated
            return
        is_same = id == self._id and (id is not None or self.is_connected)
        if self._has_answered and not is_same:
            if self.has_joined and not (authenticated or self.joins_anyone):
                self.contact = Contact.ABSENT
                self._fail(
                    f"lost the scheduler: {address} now has one with another id, which could be a "
                    "stranger's; to join it, use TLS or a scheduler file, or set agent.rejoin=any"
                )
                return
            self.generation += 1
            self.context.log("new-scheduler", f"there is a new scheduler at {address}")
        self._id, self._has_answered = id, True
        self.address, self.mismatch = address, mismatch
        self._connect()

    def settle(self) -> None:
        if self._unvouched and not self.has_guests:
            (address, authenticated), self._unvouched = self._unvouched, None
            self.answered(address, None, authenticated, "")

    def redirected(self, address: str) -> None:
        """A nanny's preload has changed the scheduler's address."""
        if self.links and not self.has_joined and address != self.address:
            self.address, self._has_answered = address, False
            self._link.redirect(address)
            if self.is_connected:
                self.contact = Contact.ABSENT
                self._await_scheduler()

    def heard(self, heartbeat_interval: float | None) -> None:
        """The scheduler answered a worker's heartbeat, or the link's probe."""
        self._heartbeat_interval = heartbeat_interval or self._heartbeat_interval
        if self.is_connected or self._unvouched:
            self._connect()
        elif self.has_joined:  # only the link's own connection is down
            self._heard_while_absent = self.context.now
            self._await_scheduler()

    def _connect(self) -> None:
        if self._warned_of_silence:
            self.context.log("answers", "the scheduler answers again")
        self.contact, self._unvouched, self._warned_of_silence = Contact.CONNECTED, None, False
        self._warning.cancel()
        self._deadline.start(self.longest_quiet, lambda: self.unanswered(0))

    @property
    def longest_quiet(self) -> float:
        """How long a healthy worker may go without a report."""
        period = self.settings.report_period
        return period + self._heartbeat_interval + max(period, 0.2)

    def unanswered(self, seconds: float) -> None:
        """Silence may only mean that tasks hold the GIL, so ask before judging."""
        stall = self.settings.stall
        left = max(stall - seconds, 0.2)  # the probe gets a moment, however short the timeout
        if self.contact is Contact.CONNECTED:
            self.contact = Contact.SILENT
            self._link.probe()
            self._warning.start(min(_WARN_AFTER, stall / 3), self._warn_of_silence)
        elif self.contact is Contact.ABSENT or self._deadline.seconds_left <= left:
            return
        cause = (
            f"the scheduler at {self.address} has not answered for {stall:g} s; "
            "if it is only busy, raise --stall-timeout"
        )
        self._deadline.start(left, lambda: self._fail(cause))

    def _warn_of_silence(self) -> None:
        if self.context.now >= self.quiet_until:
            self._warned_of_silence = True
            stall = self.settings.stall
            text = f"the scheduler does not answer; keeping the workers for up to {stall:g} s"
            self.context.log("silent", text, "WARNING")

    def exited(self, process: ProcessId) -> None:
        """The link's death says nothing about the scheduler."""
        if process == LINK and self.links:
            self._new_link.start(_BEFORE_A_NEW_LINK, self._start_link)

    def failed(self, process: ProcessId, fault: Fault) -> None:
        if process != LINK:
            return
        if fault["status"] == BAD_INPUT and not self.has_joined:
            self.failure = self.failure or Outcome(BAD_INPUT, fault["cause"])
        elif fault["cause"] != self._obstacle:
            self._obstacle = fault["cause"]
            self.context.task_process.show_traceback(fault["traceback"])
            self.context.log("link", fault["cause"], "WARNING")

    @property
    def start_limit(self) -> float:
        """How long a worker may take to join a scheduler that answers."""
        if self.settings.death_timeout or self.mismatch:
            spent = 0 if self.has_joined else self.context.now - self.began
            return self.settings.scheduler_wait - spent
        return self.settings.stall

    def hung_start(self) -> str:
        if self.mismatch:
            return f"never joined {self.address}: {self.mismatch}"
        flag = "--death-timeout" if self.settings.death_timeout else "--stall-timeout"
        return (
            f"the start hung: {self.address} answers, but a worker did not join in time; "
            f"look for a preload or plugin that blocks, or raise {flag}"
        )

    def trouble(self) -> str | None:
        if self.is_connected or self.context.now - self._heard_while_absent < self.longest_quiet:
            return None
        return f"no scheduler: {self._obstacle}"
