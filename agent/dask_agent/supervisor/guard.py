"""`dask-agent guard`: the deadlines, around a command that runs as it is."""

import signal

from dask_agent.exits import CANNOT_START, NEVER_JOINED, OK, SCHEDULER_LOST
from dask_agent.processes import describe_exit, shell_status
from dask_agent.protocol import (
    GUEST_EVENTS,
    GUEST_ORDERS,
    WATCH_EVENTS,
    Exit,
    Fault,
    ProcessId,
    SupervisorConfig,
)
from dask_agent.supervisor.context import Context, Timer
from dask_agent.supervisor.pool import SHORT_LIFE, STRIKES
from dask_agent.supervisor.role import Role, stopped_by
from dask_agent.supervisor.watch import SchedulerWatch

_TO_SEE_A_LOSS = 1.0  # for the link, if the scheduler went when the command did
_TO_EXIT = 2.0  # for a Dask command whose workers have gone


class Guard(Role):
    """Owns a watch and at most one command."""

    def __init__(self, context: Context, config: SupervisorConfig) -> None:
        super().__init__(context, config)
        self.watch = SchedulerWatch(context, self.settings, config["target"])
        self.handlers.append(WATCH_EVENTS.handled_by(self.watch))
        self.command: ProcessId | None = None
        self.watch.start()

    def start_command(self) -> None:
        self.command = self.context.new_id("command")
        self.context.fork_server.start_command(self.context.task, self.command, self.watch.address)

    def terminate(self) -> None:
        if self.command:
            self.context.fork_server.send_signal(self.command, signal.SIGTERM)

    def end_with_the_watch(self) -> None:
        if self.watch.failure and not self.ending:
            self.end(*self.watch.failure)
            self.terminate()
        if self.ending:
            self.watch.hush()
            if not self.command:
                self.conclude()

    def failed(self, process: ProcessId, fault: Fault) -> None:
        self.watch.failed(process, fault)
        if process == self.command:
            self.fail(fault)


class CommandGuard(Guard):
    """Any command. All that can be known is whether its scheduler is reachable."""

    def __init__(self, context: Context, config: SupervisorConfig, is_dask: bool) -> None:
        super().__init__(context, config)
        self.is_dask = is_dask
        self.watch.joins_anyone = True  # whom to join is the command's affair
        text = (
            "this command's workers cannot report to us, so it is only checked for whether "
            f"{self.watch.address} is reachable, and is never restarted"
        )
        context.log("guard", text)
        self.start_command()

    def warn(self, number: int) -> None:
        if self.command:
            self.context.fork_server.forward_signal(self.command, number)

    def stop(self, number: int) -> None:
        self.end(OK, stopped_by(number))
        self.warn(number)

    def exited(self, process: ProcessId, exit: Exit) -> None:
        self.watch.exited(process)
        if process == self.command:
            self.command = None
            outcome = shell_status(exit["status"]), f"the command {describe_exit(exit['status'])}"
            # A lost scheduler ends Dask's command with 0, or with 1 if a nanny was still starting.
            if self.is_dask and (exit["status"] == 0 or self.watch.has_joined):
                Timer(self.context).start(_TO_SEE_A_LOSS, lambda: self._judge(*outcome))
            else:
                self.end(*outcome)

    def _judge(self, status: int, cause: str) -> None:
        if self.watch.is_connected:
            self.end(status, cause)
        else:
            self.end(SCHEDULER_LOST, "the scheduler is gone, and whether it meant to is unknown")

    def settle(self) -> None:
        if self.watch.is_connected:
            self.watch.has_joined = True
        self.end_with_the_watch()

    def trouble(self) -> str | None:
        return self.watch.trouble()


class WorkerGuard(Guard):
    """A Dask worker command. A preload in each of its workers reports to us as a guest."""

    def __init__(self, context: Context, config: SupervisorConfig) -> None:
        super().__init__(context, config)
        self.handlers.append(GUEST_EVENTS.handled_by(self))
        self.guests: set[ProcessId] = set()
        self.started = context.now
        self.was_killed = False
        self.strikes = 0
        self.join, self.back_off, self.leave = (Timer(context) for _ in range(3))

    def settle(self) -> None:
        self.watch.has_guests = bool(self.guests)
        self.watch.settle()
        self.end_with_the_watch()
        if self.ending or self.guests:
            self.join.cancel()
        elif not self.watch.is_connected:
            self.join.cancel()
            self._kill("it would join whoever takes the scheduler's address next")
        elif not self.command and not self.back_off.is_pending:
            self.started, self.was_killed = self.context.now, False
            self.start_command()
        if self.command and self.watch.is_connected and not (self.ending or self.guests):
            self._bound_start()

    def _bound_start(self) -> None:
        def expire() -> None:
            self.end(CANNOT_START if self.watch.has_joined else NEVER_JOINED, cause)
            self._kill("no worker joined in time")

        cause = self.watch.hung_start()
        if not self.join.is_pending:
            self.join.start(self.watch.start_limit, expire)

    def _kill(self, why: str) -> None:
        if self.command and not self.was_killed:
            self.was_killed = True
            self.context.kill(self.command, "the command", why)

    def joined(self, command: ProcessId, guest: ProcessId) -> None:
        if command != self.command or self.was_killed:
            return
        if not self.guests:
            self.context.log("joined", f"the command's first worker joined {self.watch.address}")
        self.guests.add(guest)
        self.watch.has_joined = True
        self.watch.heard(None)

    def left(self, guest: ProcessId, dismissed: bool) -> None:
        if guest not in self.guests:
            return
        self.guests.remove(guest)
        if not self.guests and (dismissed or self.ending):
            self.end(OK, "the scheduler shut down, or retired the workers")
            self.terminate()
            self.leave.start(_TO_EXIT, lambda: self._kill("its workers have gone, and it has not"))

    def hung_up(self, process: ProcessId) -> None:
        self.left(process, dismissed=False)

    def stop(self, number: int) -> None:
        self.end(OK, stopped_by(number))
        if self.guests and not self.watch.trouble():
            for guest in self.guests:
                self.context.orders_for(guest, GUEST_ORDERS).retire()
            self.leave.start(self.grace * 0.75, self.terminate)
        else:
            self._kill("it has no worker that could hand anything over")

    def exited(self, process: ProcessId, exit: Exit) -> None:
        self.watch.exited(process)
        if process != self.command:
            return
        self.command = None
        self.guests.clear()
        self.join.cancel()
        self.context.fork_server.kill_orphans()
        if self.context.now - self.started > SHORT_LIFE:
            self.strikes = 0
        if self.watch.is_connected and not self.was_killed:
            self.strikes += 1
            if not self.watch.has_joined or self.strikes >= STRIKES:
                when = "again and again" if self.watch.has_joined else "before it joined"
                how = describe_exit(exit["status"])
                self.end(CANNOT_START, f"the command {how} {when}; see its output above")
        self.back_off.start(_TO_SEE_A_LOSS)

    def trouble(self) -> str | None:
        return self.watch.trouble() or (None if self.guests else "no worker has joined")
