"""How a `run` used its workers, from the heartbeats and events that its scheduler gets anyway."""

import time
from collections import Counter
from typing import Any

from distributed import SchedulerPlugin

from dask_agent.compat import server
from dask_agent.supervisor.tally import summary

_ENOUGH_SAMPLES = 5  # seconds; a heartbeat tells of the CPU use of up to a second ago
_WORTH_A_HINT = 30  # seconds; a shorter job is mostly its start
_MOSTLY_IDLE = 0.25  # of the threads' time
_NEARLY_FULL = 0.8  # of a worker's memory limit, where Dask pauses it


class JobUsage(SchedulerPlugin):
    name = "dask-agent-usage"

    def __init__(self, scheduler: Any) -> None:
        self.tasks = self.deaths = 0
        self.seconds: Counter[str] = Counter()  # of threads, of those with a task, and of CPU
        self.peak_memory = self.memory_limit = 0
        self.spilled: Counter[str] = Counter()  # the most that each worker had on disk
        self.began = time.monotonic()
        self._heard: dict[str, float] = {}
        self._closing: set[str] = set()
        scheduler.add_plugin(self)
        server.on_heartbeat(scheduler, self._note)

    def begin(self) -> None:
        """The wait for late tasks is not the command's idleness."""
        self.seconds.clear()
        self.began = time.monotonic()

    def _note(self, beat: server.Heartbeat) -> None:
        now = time.monotonic()
        elapsed = now - self._heard.get(beat.worker, now)
        self._heard[beat.worker] = now
        threads = {"all": beat.nthreads, "busy": min(beat.tasks, beat.nthreads), "cpu": beat.cpus}
        self.seconds.update({kind: number * elapsed for kind, number in threads.items()})
        if beat.memory > self.peak_memory:
            self.peak_memory, self.memory_limit = beat.memory, beat.memory_limit
        self.spilled[beat.worker] = max(self.spilled[beat.worker], beat.spilled)

    def add_worker(self, scheduler: Any, worker: str) -> None:
        if worker in scheduler.workers:
            self._note(server.last_heartbeat(scheduler, worker))

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if start == "processing" and finish in ("memory", "erred"):
            self.tasks += 1

    def log_event(self, topic: str, msg: Any) -> None:
        if server.is_closing_event(msg):
            self._closing.add(topic)
        elif topic in self._heard and server.is_unexpected_removal(msg):
            if topic not in self._closing:
                self.deaths += 1
            self._closing.discard(topic)

    def lines(self) -> list[str]:
        if not (self.tasks or self.deaths):
            return []
        spilled, available = self.spilled.total(), self.seconds["all"] or 1
        cpu, busy = self.seconds["cpu"] / available, self.seconds["busy"] / available
        elapsed = time.monotonic() - self.began
        known_cpu = cpu if elapsed > _ENOUGH_SAMPLES else None
        figures = summary(
            self.tasks, known_cpu, self.peak_memory, self.memory_limit, spilled, self.deaths
        )
        lines = [f"the whole job: {figures}"]
        if spilled or 0 < self.memory_limit * _NEARLY_FULL < self.peak_memory:
            lines.append(
                "the workers were short of memory; ask for more, or use smaller chunks or fewer "
                "threads"
            )
        elif max(busy, cpu) < _MOSTLY_IDLE and elapsed > _WORTH_A_HINT:
            lines.append(
                f"the workers had no task for {1 - busy:.0%} of the time; ask for fewer CPUs, or "
                "give them more tasks at once"
            )
        return lines
