"""What the last lines of the log say: what was moved or lost, and how the workers were used."""

from collections import Counter

from dask_agent.log import count, size
from dask_agent.protocol import HandOver, Removal
from dask_agent.supervisor.states import Worker

_LOSSES = {"results": "result", "scattered": "scattered value", "actors": "actor"}


class Tally:
    def __init__(self) -> None:
        self.left: Counter[str] = Counter()
        self.tasks = 0
        self.cpu_seconds = 0.0
        self.thread_seconds = 0.0
        self.peak_memory = 0
        self.memory_limit = 0
        self.spilled = 0

    def add_hand_over(self, hand_over: HandOver) -> None:
        removal, actors = hand_over["removal"], hand_over["actors"]
        self.left.update(
            workers=1,
            moved=hand_over["moved"],
            tasks=hand_over["tasks_sent_back"],
            actors=actors,
            shuffles=hand_over["shuffles"],
        )
        if removal is None:
            self.left.update(unknown=1)
        else:
            self.left.update(
                tasks=removal["tasks"], results=removal["results"], scattered=removal["scattered"]
            )

    def add_removal(self, worker: Worker, removal: Removal | None) -> None:
        """For a worker that was to hand over, and did not report."""
        worker.drain = None
        if removal or worker.was_used:
            self.add_hand_over(
                HandOver(removal=removal, moved=0, tasks_sent_back=0, actors=0, shuffles=0)
            )

    def describe(self) -> str:
        """It says "nothing lost" only where the scheduler, or an empty worker, has confirmed it."""
        left = self.left
        parts = [f"moved {count(left['moved'], 'key')}"]
        if left["tasks"]:
            parts.append(f"sent {count(left['tasks'], 'unfinished task')} back")
        lost = [count(left[key], noun) for key, noun in _LOSSES.items() if left[key]]
        if lost:
            parts.append(f"could not move {' and '.join(lost)}")
        if left["shuffles"]:
            parts.append("a shuffle has to restart")
        if left["unknown"]:
            parts.append(f"what was lost with {count(left['unknown'], 'worker')} is unknown")
        if not (lost or left["shuffles"] or left["unknown"]):
            parts.append("nothing lost")
        return ", ".join(parts)

    def add_life(self, worker: Worker, now: float) -> None:
        if worker.exit and worker.address:
            self.cpu_seconds += worker.exit["cpu_seconds"]
            self.thread_seconds += (now - worker.started) * worker.slot.info["nthreads"]
            self.peak_memory = max(self.peak_memory, worker.exit["peak_memory"])
            self.memory_limit = worker.slot.info["memory_limit"]
        if worker.usage:
            self.tasks += worker.usage["tasks"]
            self.spilled += worker.usage["spilled"]

    def summary(self, deaths: int) -> str:
        busy = self.cpu_seconds / (self.thread_seconds or 1)
        return summary(self.tasks, busy, self.peak_memory, self.memory_limit, self.spilled, deaths)


def summary(
    tasks: int, cpu: float | None, memory: int, limit: int, spilled: int, deaths: int
) -> str:
    parts = [f"{count(tasks, 'task')} run"]
    if cpu is not None:
        parts.append(f"{cpu:.0%} of the CPU time used")
    parts.append(f"a worker's peak memory {size(memory)} of {size(limit) if limit else 'no limit'}")
    return ", ".join([*parts, f"{size(spilled)} spilled", count(deaths, "death")])
