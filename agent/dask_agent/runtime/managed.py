"""What is mixed into the worker class: it reports to the supervisor, and leaves when told."""

import asyncio
import math
import os
import random
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed.core import Status

from dask_agent.channel import Channel
from dask_agent.config.settings import Settings
from dask_agent.plan.model import WorkerPlan
from dask_agent.processes import STOP_SIGNALS
from dask_agent.runtime.dashboard import load_on_first_request
from dask_agent.runtime.internals import RegistrationHook
from dask_agent.runtime.reporting import obey, reporting, survive_signals
from dask_agent.runtime.retries import retrying
from dask_agent.runtime.serving import StrictPreloads

DRAIN_STIMULUS = "dask-agent-drain"
_SIGNAL_FALLOUT = 2.0  # how soon after a signal a task's failure is put down to it


@dataclass(frozen=True)
class Duties:
    slot: int
    supervisor: str
    settings: Settings
    planned: WorkerPlan


class Agent:
    """The worker's end of the supervisor's channel. It keeps our names off Dask's object."""

    def __init__(self, worker: "Managed", duties: Duties, channel: Channel) -> None:
        self.worker, self.duties, self.channel = worker, duties, channel
        self.leaving: asyncio.Task[None] | None = None
        self.closing: asyncio.Task[Any] | None = None
        self.watching: asyncio.Task[None] | None = None
        self.told_of_closing = False
        self.last_report = self.last_signal = -math.inf
        self.loop = asyncio.get_running_loop()

    def tell(self, op: str, **fields: Any) -> None:
        self.channel.send(op, slot=self.duties.slot, **fields)

    def notice_signal(self, number: int) -> None:
        self.last_signal = time.monotonic()
        if number in STOP_SIGNALS and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.tell, "signalled")

    def on_close(self) -> None:
        self.closing = asyncio.create_task(self.worker.close(reason="dask-agent-stop"))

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
                    worker.give_back(task.key)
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


class Managed(RegistrationHook):
    def __init__(
        self, *, duties: Duties, channel: Channel, on_closed: Callable[[], None], **kwargs: Any
    ) -> None:
        self._agent = Agent(self, duties, channel)
        self._on_closed = on_closed
        self._wants_dashboard = kwargs.pop("dashboard", False)
        self._dashboard_prefix = kwargs.get("http_prefix", "/")
        survive_signals(self._agent.notice_signal)
        super().__init__(**kwargs)
        self.preloads = StrictPreloads(list(self.preloads))

    async def start_unsafe(self) -> "Managed":
        agent = self._agent
        with reporting(agent.channel, "the worker cannot start"):
            await super().start_unsafe()  # type: ignore[no-untyped-call]
        obey(agent.channel, agent)
        agent.tell("joined", address=self.contact_address)
        if timeout := agent.duties.settings.idle_timeout:
            agent.watching = asyncio.create_task(agent.watch_idleness(timeout))
        return self

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        super().start_http_server(*args, **kwargs)  # type: ignore[no-untyped-call]
        if self._wants_dashboard:
            load_on_first_request(self, self._dashboard_prefix)

    async def register(self, attempt: Callable[[], Awaitable[None]]) -> None:
        """After an outage, the scheduler may take a while to forget our predecessor."""
        try:
            await attempt()
        except ValueError as error:
            if "name taken" not in str(error):
                raise
            self._agent.tell("name_taken", name=str(self.name))
            patience = self._agent.duties.settings.patience
            await retrying(patience, lambda error: "name taken" in str(error))(attempt)

    async def heartbeat(self) -> None:
        agent, delay = self._agent, self.scheduler_delay
        await super().heartbeat()
        answered = self.scheduler_delay != delay
        if answered and time.monotonic() - agent.last_report >= agent.duties.settings.report_period:
            agent.last_report = time.monotonic()
            interval = self.periodic_callbacks["heartbeat"].callback_time / 1000
            agent.channel.send("heard", interval=interval)

    def handle_worker_status_change(self, status: str, stimulus_id: str) -> None:
        if stimulus_id == DRAIN_STIMULUS:
            # We set our own status in a drain, and this echo can come after it was called off.
            self.status = self.status
        else:
            super().handle_worker_status_change(status, stimulus_id)

    def give_back(self, key: object) -> None:
        self.batched_send({"op": "reschedule", "key": key, "stimulus_id": DRAIN_STIMULUS})

    def batched_send(self, msg: dict[str, Any]) -> None:
        if (
            msg["op"] == "task-erred"
            and time.monotonic() - self._agent.last_signal < _SIGNAL_FALLOUT
        ):
            # The signal that we survived has probably killed the task's subprocess.
            self.give_back(msg["key"])
        else:
            super().batched_send(msg)

    async def close_gracefully(self, restart: bool | None = None, reason: str = "") -> None:
        self._agent.tell(
            "expired", restart=bool(self.lifetime_restart if restart is None else restart)
        )
        await self.finished()

    async def close(  # type: ignore[override]
        self,
        timeout: float = 30,
        executor_wait: bool = True,
        nanny: bool = True,
        reason: str = "worker-close",
    ) -> str | None:
        """The nanny stays, since whether to start another worker is the supervisor's decision."""
        agent = self._agent
        if agent.leaving and reason in ("scheduler-remove-worker", "worker-heartbeat-missing"):
            await asyncio.sleep(1)  # the drain has removed us, and the order to close is on its way
        if not agent.told_of_closing:
            agent.told_of_closing = True
            retiring = self.status == Status.closing_gracefully and not agent.leaving
            agent.tell("closing", reason=reason, final=nanny, retiring=retiring)
        result: str | None = await super().close(
            timeout=timeout, executor_wait=executor_wait and not nanny, nanny=False, reason=reason
        )
        if self.active_threads:  # the interpreter would wait for them, and nobody wants the results
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(0)
        self._on_closed()
        return result
