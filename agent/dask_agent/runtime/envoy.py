"""A worker's end of the supervisor's channel: it leaves, stays or closes when told."""

import asyncio
import math
import random
import time
from contextlib import suppress
from typing import Any, NamedTuple

from distributed import Worker
from distributed.core import Status

from dask_agent.channel import Channel
from dask_agent.config.settings import Settings
from dask_agent.plan.model import WorkerPlan
from dask_agent.processes import STOP_SIGNALS

DRAIN_STIMULUS = "dask-agent-drain"
ORDERED = "dask-agent-stop"  # the reason for a close that the supervisor asked for


class Duties(NamedTuple):
    slot: int
    supervisor: str
    settings: Settings
    planned: WorkerPlan


class Envoy:
    """An object of its own, which keeps our names off Dask's."""

    def __init__(self, worker: Worker, duties: Duties, channel: Channel) -> None:
        self.worker, self.duties, self.channel = worker, duties, channel
        self.leaving: asyncio.Task[None] | None = None
        self.closing: asyncio.Task[Any] | None = None
        self.watching: asyncio.Task[None] | None = None
        self.between_heartbeats = asyncio.Event()
        self.between_heartbeats.set()
        self.told_of_closing = False
        self.last_report = self.last_signal = -math.inf
        self.loop = asyncio.get_running_loop()

    def tell(self, op: str, **fields: Any) -> None:
        self.channel.send(op, slot=self.duties.slot, **fields)

    def give_back(self, key: object) -> None:
        self.worker.batched_send({"op": "reschedule", "key": key, "stimulus_id": DRAIN_STIMULUS})

    def notice_signal(self, number: int) -> None:
        self.last_signal = time.monotonic()
        if number in STOP_SIGNALS and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.tell, "signalled")

    def on_close(self) -> None:
        self.closing = asyncio.create_task(self.worker.close(reason=ORDERED))

    def on_leave(self) -> None:
        if self.leaving:
            self.leaving.cancel()
        if self.worker.status in (Status.running, Status.paused, Status.closing_gracefully):
            self.worker.status = Status.closing_gracefully
            self.leaving = asyncio.create_task(self._finish_tasks())

    def on_stay(self) -> None:
        if self.leaving and self.worker.status == Status.closing_gracefully:
            self.leaving.cancel()
            self.leaving = None
            self.worker.status = Status.running

    async def _finish_tasks(self) -> None:
        worker, state = self.worker, self.worker.state
        actors = [str(key) for key in state.actors]
        self.tell("progress", to="link", actors=actors, quiet=False)
        returned: set[object] = set()
        with suppress(OSError, KeyError):  # the scheduler has gone, or has let us go
            while True:
                for task in {*state.ready, *state.constrained, *state.waiting} - returned:
                    returned.add(task)
                    self.give_back(task.key)
                # The scheduler must have heard of each result before it can move it.
                if not state.all_running_tasks:
                    pending = await worker.scheduler.processing(workers=[worker.address])
                    if not any(key in worker.data for key in pending[worker.address]):
                        break
                await asyncio.sleep(0.02)
        self.tell("progress", to="link", actors=actors, quiet=True)

    async def watch_idleness(self, timeout: float) -> None:
        state, since, executed = self.worker.state, time.monotonic(), 0
        while True:
            await asyncio.sleep(min(1, timeout / 10))
            busy = state.all_running_tasks or state.ready or state.waiting or state.actors
            if busy or state.executed_count != executed:
                since, executed = time.monotonic(), state.executed_count
            elif time.monotonic() - since >= timeout:
                self.tell("idle")
                # Idle peers that keep trying to leave at the same moment would each have to stay.
                await asyncio.sleep(random.SystemRandom().uniform(0.5, 1.5) * min(timeout, 10))
