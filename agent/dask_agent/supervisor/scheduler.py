"""`dask-agent scheduler`."""

import signal

from dask_agent.exits import CANNOT_START, NEVER_JOINED, OK
from dask_agent.processes import describe_exit
from dask_agent.protocol import (
    SCHEDULER,
    SCHEDULER_EVENTS,
    Exit,
    Fault,
    ProcessId,
    SupervisorConfig,
)
from dask_agent.supervisor.context import Context, Timer
from dask_agent.supervisor.role import Role, stopped_by


class Scheduler(Role):
    def __init__(self, context: Context, config: SupervisorConfig) -> None:
        super().__init__(context, config)
        self.handlers.append(SCHEDULER_EVENTS.handled_by(self))
        self.address: str | None = None  # once it serves
        self.has_exited = False
        context.fork_server.start_scheduler(context.task)
        cause = (
            "the scheduler's start hung; look for a preload that blocks, or raise --stall-timeout"
        )
        self.start = Timer(context)
        self.start.start(self.settings.stall, lambda: self.end(NEVER_JOINED, cause))

    def serving(self, address: str) -> None:
        self.address = address
        self.start.cancel()

    def stop(self, number: int) -> None:
        self.end(OK, stopped_by(number))
        self.context.fork_server.send_signal(SCHEDULER, signal.SIGTERM)

    def failed(self, process: ProcessId, fault: Fault) -> None:
        self.fail(fault)

    def exited(self, process: ProcessId, exit: Exit) -> None:
        if process != SCHEDULER:
            return
        self.has_exited = True
        if exit["status"] or not self.address:
            how = describe_exit(exit["status"])
            self.end(CANNOT_START, f"the scheduler {how}; see its log above")
        self.end(OK, "the scheduler shut down")

    def settle(self) -> None:
        if self.has_exited or not self.address:
            self.conclude()

    def scheduler_address(self) -> str:
        return self.address or "not yet listening"

    def trouble(self) -> str | None:
        return None if self.address else "still starting"
