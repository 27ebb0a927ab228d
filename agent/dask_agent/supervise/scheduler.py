"""`dask-agent scheduler`."""

import signal

from dask_agent.exits import CANNOT_START, NEVER_JOINED, OK
from dask_agent.processes import describe_exit
from dask_agent.supervise.role import Role


class Scheduler(Role):
    def begin(self) -> None:
        self.order("template", "start", role="scheduler")
        cause = (
            "the scheduler's start hung; look for a preload that blocks, or raise --stall-timeout"
        )
        self.after("serve", self.settings.stall, lambda: self.exit(NEVER_JOINED, cause))

    def on_serving(self, address: str) -> None:
        self.cancel("serve")

    def stop(self, number: int) -> None:
        self.end_by_signal(number)
        if "serve" in self.timers:
            self.conclude()
        self.send_signal("scheduler", signal.SIGTERM)

    def on_exited(self, role: str, slots: list[int], status: int) -> None:
        if status:
            self.end(CANNOT_START, f"the scheduler {describe_exit(status)}; see its log above")
        self.end(OK, "the scheduler shut down")
        self.conclude()

    def trouble(self) -> str | None:
        return "stopping" if self.ending else "still starting" if "serve" in self.timers else None
