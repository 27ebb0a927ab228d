"""`dask-agent run`: a cluster for the life of one command."""

import math
import signal

from dask_agent.exits import NEVER_JOINED, OK, SCHEDULER_LOST
from dask_agent.processes import describe_exit, shell_status, signal_name
from dask_agent.protocol import (
    ASSEMBLY_EVENTS,
    EARLY_COMMAND,
    RENDEZVOUS_EVENTS,
    SCHEDULER,
    SCHEDULER_EVENTS,
    SCHEDULER_ORDERS,
    Exit,
    Fault,
    ProcessId,
    SupervisorConfig,
)
from dask_agent.rendezvous import COMMAND_ENDED
from dask_agent.supervisor.context import Context, Outcome, Timer
from dask_agent.supervisor.role import stopped_by
from dask_agent.supervisor.workers import SHUT_DOWN, RoleWithWorkers

_FOR_THE_FIRST_TASK = 5.0
_BETWEEN_REMINDERS = 10.0
_FOR_A_CLIENT = 30.0
_FOR_THE_SUMMARY = 2.0  # a report may take the whole grace
_NO_CLIENT = (
    "so the workers have nothing to do; the command must call distributed.Client() with no "
    "arguments, and make no cluster of its own"
)


class FirstTask(RoleWithWorkers):
    """Hosts the scheduler and the command, besides its workers."""

    def __init__(self, context: Context, config: SupervisorConfig) -> None:
        super().__init__(context, config, may_shrink=False)
        self.handlers += [SCHEDULER_EVENTS.handled_by(self), ASSEMBLY_EVENTS.handled_by(self)]
        self.scheduler = context.orders_for(SCHEDULER, SCHEDULER_ORDERS)
        self.command: ProcessId | None = None  # while it runs
        if config["has_early_command"]:
            self.command = EARLY_COMMAND
        self.is_open = False  # the wait for tasks is over
        self.lacks_a_client = True  # and nobody has said so
        self.summary: list[str] | None = None
        self.scheduler_runs = True
        self.is_serving = False
        self.is_closing_scheduler = False
        self.has_failed = False
        self.missing = set(range(1, config["size"]))
        self.hosts = {config["host"]}
        self.assembly, self.reminder, self.serve = (Timer(context) for _ in range(3))
        self.no_client, self.summing_up = Timer(context), Timer(context)
        context.fork_server.start_scheduler(context.task)
        cause = "the scheduler's start hung; look for a preload that blocks"
        self.serve.start(self.watch.start_limit, lambda: self._fail(NEVER_JOINED, cause))

    def serving(self, address: str) -> None:
        if not self.is_serving and not self.ending:
            self.is_serving = True
            self.serve.cancel()
            self.watch.start()

    def task_joined(self, rank: int, host: str) -> None:
        self.missing.discard(rank)
        self.hosts.add(host)

    def client_connected(self) -> None:
        self.lacks_a_client = False

    def summed_up(self, lines: list[str]) -> None:
        self.summary = lines

    def _await_other_tasks(self) -> None:
        if not self.missing:
            self._open()
        elif not self.assembly.is_pending:
            wait = self.settings.wait_for_tasks
            self.assembly.start(self.settings.scheduler_wait if wait is None else wait, self._open)
            self.reminder.start(_BETWEEN_REMINDERS, self._remind)

    def _remind(self) -> None:
        left = self.assembly.seconds_left
        how_long = f"up to {left:.0f} s more" if left < math.inf else "with no limit"
        self.context.log("waiting", f"waiting {how_long}: {self._absentees()}")
        self.reminder.start(_BETWEEN_REMINDERS, self._remind)

    def _absentees(self) -> str:
        ranks = ", ".join(map(str, sorted(self.missing)[:10]))
        text = f"{len(self.missing)} of {self.config['size']} tasks did not join yet (rank {ranks})"
        present = {host.partition(".")[0] for host in self.hosts}
        if absent := [host for host in self.config["job_hosts"] if host not in present]:
            return f"{text}, and none from {', '.join(absent[:10])}"
        return f"{text}; those that did are on {', '.join(sorted(present)[:10])}"

    def _open(self) -> None:
        self.assembly.cancel()
        self.reminder.cancel()
        if self.missing and not self.pool.slots and len(self.missing) == self.config["size"] - 1:
            self._fail(NEVER_JOINED, f"there is no worker: {self._absentees()}")
        if self.ending:
            return
        if self.missing:
            self.context.log("partial", f"going ahead, though {self._absentees()}", "WARNING")
        self.is_open = True
        self.scheduler.open()
        self.no_client.start(_FOR_A_CLIENT, lambda: self._miss_a_client("has connected yet"))
        if not self.config["has_early_command"]:
            context, self.command = self.context, self.context.new_id("command")
            context.fork_server.start_command(context.task, self.command, self.watch.address)

    def _miss_a_client(self, how: str) -> None:
        if self.lacks_a_client:
            self.lacks_a_client = False
            self.context.log("no-client", f"no client {how}, {_NO_CLIENT}", "WARNING")

    def warn(self, number: int) -> None:
        if self.command:
            self.context.fork_server.forward_signal(self.command, number)
        else:
            self.context.log("signal", f"ignoring {signal_name(number)}: no command is running")

    def interrupt(self) -> None:
        """The terminal has sent the command its Ctrl-C, and what that means is its own affair."""
        if not self.command:
            super().interrupt()

    def stop(self, number: int) -> None:
        self.end(128 + number, stopped_by(number))  # 0 would claim that the command succeeded
        if self.command:
            self.context.fork_server.forward_signal(self.command, number)
            if self.config["size"] > 1:  # or the other tasks would leave their data here
                self.drains.warn(stopped_by(number))

    def _fail(self, status: int, cause: str) -> None:
        if not self.ending:
            self.has_failed = True
            self.end(status, cause)
            if self.command:
                self.context.fork_server.send_signal(self.command, signal.SIGTERM)

    def failed(self, process: ProcessId, fault: Fault) -> None:
        super().failed(process, fault)
        if process in (SCHEDULER, self.command) and not self.ending:
            self.context.task_process.show_traceback(fault["traceback"])
            self._fail(fault["status"], fault["cause"])

    def exited(self, process: ProcessId, exit: Exit) -> None:
        super().exited(process, exit)
        status = exit["status"]
        if process == self.command:
            self.command = None
            if not self.ending and not status:
                self._miss_a_client("ever connected")
            if self.is_serving:
                self.scheduler.sum_up()
                self.summing_up.start(self.grace if self.config["has_report"] else _FOR_THE_SUMMARY)
            if not self.has_failed:
                result = Outcome(shell_status(status), f"the command {describe_exit(status)}")
                self.end(*result)
                self.ending = result
        elif process == SCHEDULER:
            self.scheduler_runs = False
            if status:
                self._fail(SCHEDULER_LOST, f"the scheduler {describe_exit(status)}")

    def settle(self) -> None:
        pool = self.pool
        if pool.saw_shutdown or not self.scheduler_runs:
            self.close_workers(SHUT_DOWN)  # the command may go on after `client.shutdown()`
            if not self.is_open:
                self._fail(NEVER_JOINED, f"the cluster never started: {SHUT_DOWN}")
        elif self.watch.failure:
            self._fail(*self.watch.failure)
        is_summing_up = self.summing_up.is_pending and self.scheduler_runs and self.summary is None
        if self.ending and not (self.command or is_summing_up):
            self.close_workers("")
        self.drains.settle()
        pool.settle()

        if pool.slots and pool.is_empty and not self.is_open:
            status, cause = pool.outcome
            self._fail(status or NEVER_JOINED, f"the cluster never started: {cause}")
        elif pool.is_empty and pool.outcome.status and self.config["size"] == 1:
            self._fail(*pool.outcome)
        if self.ending:
            self.reminder.cancel()
            if not (self.command or is_summing_up):
                self._disband()
        elif not self.is_open and self.watch.is_connected and self._has_its_workers():
            self._await_other_tasks()

    def _has_its_workers(self) -> bool:
        pool = self.pool
        return not pool.slots or (pool.is_complete and bool(pool.registered()))

    def last_words(self) -> list[str]:
        words = super().last_words()
        for line in self.summary or ():
            self.context.log("summary", line)
        return words

    def _disband(self) -> None:
        if not self.pool.is_empty:
            return
        if not (self.scheduler_runs and self.is_serving and self.config["size"] > 1):
            self.conclude()
        elif not self.is_closing_scheduler:  # which is what tells the other tasks
            self.is_closing_scheduler = True
            self.scheduler.close()
            self.serve.start(_FOR_THE_FIRST_TASK, self.conclude)


class OtherTask(RoleWithWorkers):
    """Stays for as long as the command does, and exits 0, to leave the job's status to it."""

    def __init__(self, context: Context, config: SupervisorConfig) -> None:
        super().__init__(context, config, may_shrink=False)
        self.handlers.append(RENDEZVOUS_EVENTS.handled_by(self))
        self.is_over = False
        self.watch.quiet_until = context.now + _FOR_THE_FIRST_TASK
        # This scheduler cannot be restarted, and the allocation is being paid for.
        self.watch.after_a_loss = min(self.watch.after_a_loss, _FOR_THE_FIRST_TASK)
        self.watch.start()

    def warn(self, number: int) -> None:
        """The command has been told, and may need the whole cluster for a checkpoint."""

    def interrupt(self) -> None:
        """Only a task that shares the command's terminal gets here."""

    def stop(self, number: int) -> None:
        self.end(OK, stopped_by(number))
        if self.pool.registered():
            # If the whole job is stopping, no peer is staying, and the workers work on.
            self.drains.warn(stopped_by(number), self.grace - min(1.5, self.grace / 3))
        else:
            self.close_workers("")

    def command_ended(self) -> None:
        self.is_over = True

    def settle(self) -> None:
        if self.is_over or self.pool.saw_shutdown:
            self.end(OK, COMMAND_ENDED if self.is_over else SHUT_DOWN)
            self.close_workers("")
        self.follow_workers()
