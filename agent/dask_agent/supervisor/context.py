"""All that a role knows of the world: the time, its timers, and where to put its orders.

Roles do no I/O. The loop sets the time, hands them events, and carries out what they ordered.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from dask_agent.dispatcher import Group, Message
from dask_agent.protocol import (
    FORK_SERVER,
    FORK_SERVER_ORDERS,
    LINK,
    POOL_ORDERS,
    TASK_ORDERS,
    Leftovers,
    Level,
    ProcessId,
    TaskId,
)

P = TypeVar("P")


class Outcome(NamedTuple):
    status: int
    cause: str


def task_process(task: TaskId) -> ProcessId:
    return f"task-{task}"


class Context:
    def __init__(self, task: TaskId, now: float) -> None:
        self.task = task
        self.now = now
        self.orders: list[tuple[ProcessId, Message]] = []
        self.leftovers = Leftovers()
        self.deadlines: dict[Timer, float] = {}
        self.fork_server = self.orders_for(FORK_SERVER, FORK_SERVER_ORDERS)
        self.link = self.orders_for(LINK, POOL_ORDERS)
        self.task_process = self.orders_for(task_process(task), TASK_ORDERS)
        self._processes = 0

    def orders_for(self, process: ProcessId, group: Group[P]) -> P:
        return group.sender(lambda message: self.orders.append((process, message)))

    def new_id(self, kind: str) -> ProcessId:
        self._processes += 1
        return f"{kind}-{self.task}-{self._processes}"

    def log(self, event: str, text: str, level: Level = "INFO", worker: str | None = None) -> None:
        self.task_process.log(level, event, text, worker)

    def kill(self, process: ProcessId, what: str, why: str) -> None:
        self.log("kill", f"killing {what}: {why}", "WARNING")
        self.fork_server.kill(process)

    @property
    def next_deadline(self) -> float:
        return min(self.deadlines.values(), default=math.inf)

    def fire_timers(self) -> None:
        while self.next_deadline <= self.now:
            timer = min(self.deadlines, key=self.deadlines.__getitem__)
            timer.cancel()
            timer.action()


class Timer:
    """Holds at most one deadline: starting it again replaces the last."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.action: Callable[[], None] = lambda: None

    def start(self, seconds: float, action: Callable[[], None] = lambda: None) -> None:
        self.action = action
        self._context.deadlines[self] = self._context.now + seconds

    def cancel(self) -> None:
        self._context.deadlines.pop(self, None)

    @property
    def is_pending(self) -> bool:
        return self in self._context.deadlines

    @property
    def seconds_left(self) -> float:
        return self._context.deadlines.get(self, math.inf) - self._context.now
