"""A task's role until it has a plan and Dask is imported."""

from dataclasses import asdict

from dask_agent.config.settings import Settings
from dask_agent.exits import CANNOT_START, NEVER_JOINED, OK
from dask_agent.protocol import PLANNER, Exit, Fault, ProcessId, SupervisorConfig, planner_of
from dask_agent.supervisor.context import Context, Timer
from dask_agent.supervisor.role import Role, stopped_by


class Boot(Role):
    """A slow file system is not a dead scheduler, so the death timeout does not run yet."""

    def __init__(self, context: Context, command: str, settings: Settings) -> None:
        config = SupervisorConfig(
            settings=asdict(settings),
            workers=[],
            nanny=False,
            early_address=None,
            ignored_signals=[],
            target="",
            host="",
            rank=0,
            size=1,
            local_size=1,
            job_hosts=[],
            has_early_command=False,
            has_report=False,
        )
        super().__init__(context, config)
        self.command = command
        self.began = context.now
        self.is_planned = False
        self.packed_plan = ""
        self.warnings: list[int] = []  # kept for the role that takes over
        self.deadline = Timer(context)
        self._bound()

    def planned(self, config: SupervisorConfig, packed_plan: str) -> None:
        self.config, self.settings = config, Settings(**config["settings"])
        self.is_planned, self.packed_plan = True, packed_plan
        self._bound()

    def _bound(self) -> None:
        stall = self.settings.stall
        cause = (
            f"the start hung: Dask and --pre-import were not imported in {stall:g} s; "
            "check the file system that holds them, or raise --stall-timeout"
        )
        left = self.began + stall - self.context.now
        self.deadline.start(left, lambda: self.end(NEVER_JOINED, cause))

    def end(self, status: int, cause: str) -> None:
        """Nothing has started that needs a grace."""
        super().end(status, cause)
        self.conclude()

    def stop(self, number: int) -> None:
        # Under `run`, 0 would claim that the command succeeded.
        self.end(128 + number if self.command == "run" else OK, stopped_by(number))

    def warn(self, number: int) -> None:
        self.warnings.append(number)

    def settle(self) -> None:
        return

    def hung_up(self, process: ProcessId) -> None:
        if not self.is_planned and process in (PLANNER, planner_of(self.context.task)):
            self.end(CANNOT_START, "the planner died; see above, or look for an OOM kill")

    def exited(self, process: ProcessId, exit: Exit) -> None:
        """It is another task's."""

    def failed(self, process: ProcessId, fault: Fault) -> None:
        """It is another task's."""

    def trouble(self) -> str | None:
        return "still starting"
