"""A worker's end of the supervisor's channel: what it reports, and the orders that it follows."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from distributed import Worker

from dask_agent.child import Supervisor, survive_signals
from dask_agent.compat.worker import HookedWorker, is_name_taken
from dask_agent.config.settings import Settings
from dask_agent.plan.model import WorkerPlan
from dask_agent.processes import STOP_SIGNALS, exit_now
from dask_agent.protocol import (
    DRAIN_EVENTS,
    POOL_EVENTS,
    WATCH_EVENTS,
    WORKER_ORDERS,
    CloseCause,
    DrainReason,
)
from dask_agent.retries import retrying
from dask_agent.worker.cards import CardWatch
from dask_agent.worker.drain import Drain

_SLOW_ANSWER = 2.0
_SIGNAL_FALLOUT = 2.0  # how soon after a signal a task's failure is put down to it
_FOR_THE_LAST_HEARTBEAT = 0.1


class WorkerControl:
    def __init__(
        self,
        cls: type[Worker],
        supervisor: Supervisor,
        settings: Settings,
        planned: WorkerPlan,
        on_closed: Callable[[], None],
    ) -> None:
        self.supervisor, self.settings, self.on_closed = supervisor, settings, on_closed
        self.id = supervisor.process
        self.pool = supervisor.events(POOL_EVENTS)
        self.drains = supervisor.events(DRAIN_EVENTS)
        self.watch = supervisor.events(WATCH_EVENTS)
        self.loop = asyncio.get_running_loop()
        self.hooked = HookedWorker(cls, self)
        self.cards = CardWatch(planned, self._card_failed)
        self._has_fixed_port = "worker_port" in planned.network
        self._drain: Drain | None = None
        self._draining: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._between_heartbeats = asyncio.Event()
        self._between_heartbeats.set()
        self._told_of_closing = False
        self._last_report = self._last_signal = -math.inf
        survive_signals(self._notice_signal)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _notice_signal(self, number: int) -> None:
        self._last_signal = time.monotonic()
        if number in STOP_SIGNALS and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.drains.signalled, self.id)

    def _card_failed(self, error: str) -> None:
        """On the card watch's thread."""
        self.loop.call_soon_threadsafe(self.drains.card_failed, self.id, error)

    # The supervisor's orders

    def drain(self, reason: DrainReason, seconds: float, siblings: list[str]) -> None:
        self.drains.draining(self.id)
        if self._told_of_closing:
            return
        if not self._drain:
            self._drain = Drain(self.hooked, self.settings, self.cards)
            self._draining = self._spawn(self._hand_over(self._drain))
        self._drain.order(reason, seconds, siblings)

    async def _hand_over(self, drain: Drain) -> None:
        hand_over = await drain.run()
        if hand_over:
            self.drains.drained(self.id, hand_over)
        else:
            self._drain = None
            self.drains.stayed(self.id)

    def close(self) -> None:
        self._tasks.add(self.hooked.close_on_order())

    # What Dask's worker does

    async def start(self, attempt: Callable[[], Awaitable[None]]) -> None:
        with self.supervisor.exit_on_error("the worker cannot start"):
            await attempt()
        self.supervisor.dispatch_orders(WORKER_ORDERS.handled_by(self))
        self.pool.joined(self.id, self.hooked.address)
        self.cards.start()
        if self._has_fixed_port:
            self._spawn(self._clear_warning())
        if self.settings.idle_timeout:
            self._spawn(self._watch_idleness(self.settings.idle_timeout))

    async def _clear_warning(self) -> None:
        """One that had this address before may have been killed while it was warned."""
        with suppress(Exception):
            await self.hooked.scheduler.clear_warning(self.hooked.address)

    async def register(self, attempt: Callable[[], Awaitable[None]]) -> None:
        """After an outage, the scheduler may take a while to forget our predecessor."""
        try:
            await attempt()
        except ValueError as error:
            if not is_name_taken(error):
                raise
            self.pool.name_taken(self.id, self.hooked.name)
            await retrying(self.settings.scheduler_wait, is_name_taken)(attempt)

    async def heartbeat(self, attempt: Callable[[], Awaitable[float | None]]) -> None:
        overdue = self.loop.call_later(_SLOW_ANSWER, self.watch.unanswered, _SLOW_ANSWER)
        self._between_heartbeats.clear()
        try:
            interval = await attempt()
        finally:
            self._between_heartbeats.set()
            overdue.cancel()
        if interval and time.monotonic() - self._last_report >= self.settings.report_period:
            self._last_report = time.monotonic()
            self.watch.heard(interval)
            self.pool.reported(self.id, self.hooked.usage())

    def first_used(self) -> None:
        self.pool.used(self.id)

    async def is_blameless(self) -> bool:
        if time.monotonic() - self._last_signal < _SIGNAL_FALLOUT:
            return True  # the signal that we survived has probably killed the task's subprocess
        return self.cards.is_watching and await self.cards.has_failed_by_now()

    def lifetime_is_over(self, restart: bool) -> None:
        self.drains.expired(self.id, restart)

    async def closing(self, cause: CloseCause, dasks_reason: str) -> None:
        if self._drain and self._draining:
            if self._drain.is_removing:  # which is why we are being closed
                await asyncio.wait([self._draining])
            self._draining.cancel()
        if not self._told_of_closing:
            self._told_of_closing = True
            self.pool.reported(self.id, self.hooked.usage())
            self.pool.closing(self.id, cause, dasks_reason)
        if cause == "ordered":  # or the scheduler may warn of a TLS handshake that was broken off
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._between_heartbeats.wait(), _FOR_THE_LAST_HEARTBEAT)

    def closed(self, tasks_still_run: bool) -> None:
        if tasks_still_run:  # the interpreter would wait for them, and nobody wants the results
            exit_now()
        self.on_closed()

    async def _watch_idleness(self, timeout: float) -> None:
        hooked, since, tasks_run = self.hooked, time.monotonic(), 0
        while True:
            await asyncio.sleep(min(1, timeout / 10))
            is_busy = hooked.has_tasks() or hooked.actors() or hooked.shuffles()
            if is_busy or hooked.tasks_run != tasks_run:
                since, tasks_run = time.monotonic(), hooked.tasks_run
            elif time.monotonic() - since >= timeout:
                self.drains.idle(self.id)
                # Idle peers that keep trying to leave at the same moment would each have to stay.
                await asyncio.sleep(random.SystemRandom().uniform(0.5, 1.5) * min(timeout, 10))
