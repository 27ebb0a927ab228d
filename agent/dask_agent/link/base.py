"""Holding one idle connection to the scheduler, and saying whether it can be reached."""

import asyncio
import os
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from dask_agent.child import Supervisor, survive_signals
from dask_agent.exits import BadInput
from dask_agent.link.connect import Attempt, Unreachable, locate
from dask_agent.plan.model import Plan, Target
from dask_agent.protocol import LINK, RENDEZVOUS_EVENTS, WATCH_EVENTS, WATCH_ORDERS
from dask_agent.retries import longest_pause, retrying

_FAILED = "the link to the scheduler failed"
_FOR_A_NEW_FIRST_TASK = 3.0  # to remove what an earlier `run` in the same job left


class Link(ABC):
    """A dropped connection is made again at once. Only a failure to do so is news."""

    def __init__(self, plan: Plan, supervisor: Supervisor) -> None:
        self.plan, self.supervisor, self.target = plan, supervisor, plan.target
        self.watch = supervisor.events(WATCH_EVENTS)
        self.handlers = [WATCH_ORDERS.handled_by(self)]
        self.death_timeout = plan.settings.scheduler_wait
        self.tasks: set[asyncio.Task[None]] = set()
        self.address = ""
        self._latest: Callable[[], None] = lambda: None
        self._believe_end_at = time.monotonic() + _FOR_A_NEW_FIRST_TASK
        self._is_probing = False

    @classmethod
    def main(cls, plan: Plan) -> None:
        survive_signals()
        supervisor = Supervisor(plan.supervisor, LINK)
        with supervisor.exit_on_error(_FAILED):
            asyncio.run(cls(plan, supervisor).run())
        os._exit(0)

    @abstractmethod
    async def hold(self, attempt: Attempt, promised_id: str | None) -> None:
        """Connect, call `answered`, and return when the connection drops."""

    @abstractmethod
    async def ask_for_a_sign_of_life(self, attempt: Attempt) -> None:
        """On a new connection, since the one that is held may have been dropped in silence."""

    async def run(self) -> None:
        self.supervisor.dispatch_orders(*self.handlers)
        while True:
            self._watching = asyncio.create_task(self.keep_connected())
            await asyncio.wait([self._watching])
            if not self._watching.cancelled():  # as it is by `redirect`
                self._watching.result()

    async def keep_connected(self) -> None:
        # Under `run` the scheduler is about to appear, and the command waits for us.
        pace = min(self.death_timeout, 5) if self.plan.rendezvous else self.death_timeout
        eager = True  # but not after a loss, which every agent meets at the same moment
        while True:
            try:
                await self._try()
            except Unreachable:
                await asyncio.sleep(0 if eager else random.uniform(0, longest_pause(pace)))
                await retrying(pace, _is_unreachable, eager)(self._try)
            self._believe_end_at, eager = 0, False
            await asyncio.sleep(random.uniform(0, longest_pause(pace) / 6))

    async def _try(self) -> None:
        rendezvous = self.plan.rendezvous
        if rendezvous and rendezvous.is_over() and time.monotonic() > self._believe_end_at:
            self.supervisor.events(RENDEZVOUS_EVENTS).command_ended()
        try:
            address, promised_id = locate(self.target)
            await self.hold(self.attempt(address), promised_id)
        except (Unreachable, BadInput) as error:
            # Under `run`, the keys come and go with the first task.
            if isinstance(error, BadInput) and not rendezvous:
                raise
            self._tell(partial(self.watch.unreachable, str(error)))
            raise Unreachable from None

    def _tell(self, news: Callable[[], None]) -> None:
        self._latest = news
        news()

    def attempt(self, address: str) -> Attempt:
        # Short enough to read a corrected file again within the death timeout.
        timeout = min(20, max(0.5, self.death_timeout / 3))
        return Attempt(address, timeout, self.plan.options)

    def answered(self, address: str, id: str | None, mismatch: str = "") -> None:
        self.address = address
        authenticated = address.startswith(("tls://", "wss://")) or bool(self.target.file)
        self._tell(partial(self.watch.answered, address, id, authenticated, mismatch))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def work_or_report() -> None:
            with self.supervisor.exit_on_error(_FAILED):
                await work

        self.tasks.add(task := asyncio.create_task(work_or_report()))
        task.add_done_callback(self.tasks.discard)

    # The supervisor's orders

    def repeat(self) -> None:
        self._latest()

    def redirect(self, address: str) -> None:
        self.target, self._latest = Target(address), lambda: None
        self._watching.cancel()

    def probe(self) -> None:
        async def ask() -> None:
            await self.ask_for_a_sign_of_life(self.attempt(self.address))

        async def ask_until_answered() -> None:
            try:
                await retrying(self.death_timeout, _is_unreachable)(ask)
            finally:
                self._is_probing = False
            self.watch.heard(None)

        if self.address and not self._is_probing:  # without one, the first answer will do
            self._is_probing = True
            self.spawn(ask_until_answered())


def _is_unreachable(error: BaseException) -> bool:
    return isinstance(error, Unreachable)
