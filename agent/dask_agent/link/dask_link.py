"""The link of the agent's own workers, which speaks Dask's protocol."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from dask_agent.child import Supervisor
from dask_agent.compat.scheduler import SchedulerCalls
from dask_agent.detect.gpus import NVIDIA
from dask_agent.link.base import Link
from dask_agent.link.connect import Attempt, Unreachable
from dask_agent.link.connection import Connection, connect, sign_of_life
from dask_agent.link.scheduler_gpu import scheduler_gpu
from dask_agent.link.walltime import Walltime
from dask_agent.log import one_line
from dask_agent.plan.model import Plan
from dask_agent.protocol import DRAIN_EVENTS, POOL_EVENTS, POOL_ORDERS, ProcessId
from dask_agent.retries import retrying

T = TypeVar("T")


class DaskLink(Link):
    def __init__(self, plan: Plan, supervisor: Supervisor) -> None:
        super().__init__(plan, supervisor)
        self.handlers.append(POOL_ORDERS.handled_by(self))
        self.connection: Connection | None = None  # the latest
        self.has_connected = asyncio.Event()
        self.walltime: Walltime | None = None
        self.has_checked_gpu = False

    async def hold(self, attempt: Attempt, promised_id: str | None) -> None:
        connection = await connect(attempt)
        try:
            is_stale = None not in (promised_id, connection.id) and promised_id != connection.id
            if is_stale and self.plan.settings.rejoin != "any":
                raise Unreachable(
                    f"scheduler file: {self.target.file} is stale, since another scheduler has "
                    f"{connection.address} now; have that one write it, or set agent.rejoin=any"
                )
            if self.connection and self.connection.id != connection.id:
                self.walltime = None
                for task in self.tasks:  # their questions were for the one before
                    task.cancel()
            self.connection = connection
            self.has_connected.set()
            self.answered(connection.address, connection.id or promised_id, connection.mismatch)
            await connection.dropped()
        finally:
            self.has_connected.clear()  # or a successor would be asked about this one's workers
            connection.close()

    async def ask_for_a_sign_of_life(self, attempt: Attempt) -> None:
        await sign_of_life(attempt)

    async def ask(self, question: Callable[[SchedulerCalls], Awaitable[T]]) -> T | None:
        """Try until the scheduler answers. None if it refuses, which costs only this question."""

        async def attempt() -> T:
            await self.has_connected.wait()
            assert self.connection
            async with self.connection.calls() as scheduler:
                return await question(scheduler)

        with suppress(Exception):
            with suppress(OSError):
                return await attempt()
            return await retrying(self.death_timeout, lambda e: isinstance(e, OSError))(attempt)
        return None

    def tell(self, news: Callable[[SchedulerCalls], Awaitable[None]]) -> None:
        self.spawn(self.ask(news))

    def announce(self, rank: int) -> None:
        if self.plan.rendezvous:
            self.tell(lambda scheduler: scheduler.task_joined(rank, os.uname().nodename))
        else:
            if not self.walltime:
                self.walltime = Walltime(self.plan.task, self.ask)
                self.spawn(self.walltime.watch(self.supervisor.events(DRAIN_EVENTS).job_ending))
            if rank == 0:
                self.walltime.asks_slurm = True
        has_nvidia = any(gpu.vendor == NVIDIA for gpu in self.plan.share.found.gpus)
        if has_nvidia and not self.has_checked_gpu:
            self.has_checked_gpu = True
            self.tell(self._check_gpu)

    async def _check_gpu(self, scheduler: SchedulerCalls) -> None:
        will_do, finding = await scheduler_gpu(scheduler, self.plan.settings.min_compute_capability)
        if will_do is False:
            text = (
                f"{finding}, so graphs that hold GPU objects will fail there; a small one will do"
            )
            self.supervisor.notice(text)
            await scheduler.warn_clients(text)

    def retire(self, address: str) -> None:
        self.tell(lambda scheduler: scheduler.retire(address))

    def remove(self, worker: ProcessId, address: str, expected: bool) -> None:
        async def remove_and_report() -> None:
            removal = await self.ask(lambda scheduler: scheduler.remove_worker(address, expected))
            self.supervisor.events(POOL_EVENTS).removed(worker, removal)

        self.spawn(remove_and_report())

    def warn_clients(self, text: str) -> None:
        self.tell(lambda scheduler: scheduler.warn_clients(one_line(text)))
