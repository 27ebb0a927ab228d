"""The process that holds the agent's one connection to the scheduler.

No user code runs here, so it sees a loss, and can drain, whatever the tasks are doing.
"""

import asyncio
import random
import time
import uuid
from collections.abc import Coroutine
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from distributed.comm.tcp import set_tcp_timeout

from dask_agent.channel import Channel
from dask_agent.exits import BadInput
from dask_agent.plan.model import Plan
from dask_agent.runtime.drain import Drain
from dask_agent.runtime.line import Refused
from dask_agent.runtime.reach import Attempt, Reached, Unreachable, locate, mismatch
from dask_agent.runtime.reporting import obey, reporting, survive_signals
from dask_agent.runtime.retries import longest_pause, retrying
from dask_agent.runtime.scheduler_gpu import warn_about_scheduler_gpu
from dask_agent.runtime.serving import run_loop
from dask_agent.runtime.walltime import Walltime

_FOR_A_NEW_FIRST_TASK = 3.0  # to remove what an earlier `run` in the same job left


def main(plan: Plan) -> None:
    survive_signals()
    channel = Channel.connect(plan.supervisor, "link")
    link = PortLink if plan.request.role == "guard" else DaskLink
    with reporting(channel, "the link to the scheduler failed"):
        run_loop(link(plan, channel).run())


class Link:
    def __init__(self, plan: Plan, channel: Channel) -> None:
        self.plan, self.channel = plan, channel
        self.patience = plan.settings.patience
        self.tasks: set[asyncio.Task[None]] = set()
        self.believe_end_at = time.monotonic() + _FOR_A_NEW_FIRST_TASK

    async def hold(self, attempt: Attempt, promised_id: str | None) -> None:
        """Connect, say so, and return when the connection is lost."""
        raise NotImplementedError

    async def run(self) -> None:
        obey(self.channel, self)
        # Under `run` the scheduler is about to appear, and the command waits for us.
        pace = min(self.patience, 5) if self.plan.meeting else self.patience
        eager = True  # but not after a loss, which every agent meets at the same moment
        while True:
            try:
                await self._try()
            except Unreachable:
                await retrying(pace, lambda error: isinstance(error, Unreachable), eager)(self._try)
            self.channel.send("lost")
            for task in self.tasks:
                task.cancel()
            self.believe_end_at, eager = 0, False
            await asyncio.sleep(random.uniform(0, longest_pause(pace)))

    async def _try(self) -> None:
        meeting = self.plan.meeting
        if meeting and meeting.is_over() and time.monotonic() > self.believe_end_at:
            self.channel.send("ended")
        try:
            address, promised_id = locate(self.plan.target)
            await self.hold(self.attempt(address), promised_id)
        except (Unreachable, BadInput) as error:
            # Under `run`, the keys come and go with the first task.
            if isinstance(error, BadInput) and not meeting:
                raise
            self.channel.send("unreachable", cause=str(error))
            raise Unreachable from None

    def attempt(self, address: str) -> Attempt:
        # Short enough to read a corrected file again within T.
        return Attempt(address, min(20, max(0.5, self.patience / 3)), lambda step: None)

    def answered(self, attempt: Attempt, id: str, mismatch: str = "") -> None:
        vouched = attempt.address.startswith(("tls://", "wss://")) or bool(self.plan.target.file)
        self.channel.send(
            "answered", address=attempt.address, id=id, vouched=vouched, mismatch=mismatch
        )

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def until_lost() -> None:
            with reporting(self.channel, "the link to the scheduler failed"), suppress(OSError):
                await work

        self.tasks.add(task := asyncio.create_task(until_lost()))
        task.add_done_callback(self.tasks.discard)


class DaskLink(Link):
    reached: Reached | None = None
    drain: Drain | None = None

    def __init__(self, plan: Plan, channel: Channel) -> None:
        super().__init__(plan, channel)
        self.walltime = Walltime(plan.task)
        self.announced = self.gpu_checked = False

    async def hold(self, attempt: Attempt, promised_id: str | None) -> None:
        reached = await attempt.reach()
        if promised_id not in (None, reached.id) and self.plan.settings.rejoin != "any":
            reached.line.close()
            raise Unreachable(
                f"scheduler file: {self.plan.target.file} is stale, since another scheduler has "
                f"{reached.address} now; have that one write it, or set agent.rejoin to 'any'"
            )
        self.reached, self.announced = reached, False
        self.drain = Drain(reached, self.channel, self.walltime)
        self.spawn(self.drain.run())
        self.answered(attempt, reached.id, mismatch(reached.packages))
        await reached.line.broken
        reached.line.close()
        self.reached = self.drain = None

    def on_probe(self) -> None:
        async def probe(reached: Reached) -> None:
            with suppress(Refused):
                await reached.line.ask("echo")
            self.channel.send("heard")

        if self.reached:
            self.spawn(probe(self.reached))

    def on_joined(self) -> None:
        if not self.reached or self.announced:
            return
        self.announced = True
        if self.plan.meeting:
            self.spawn(self.reached.line.ask("dask_agent_joined", rank=self.plan.task.rank))
        else:
            self.spawn(self.walltime.watch(self.reached.line, self.channel))
        if self.plan.share.found.gpus and not self.gpu_checked:
            self.gpu_checked = True
            self.spawn(warn_about_scheduler_gpu(self.reached, self.plan.settings))

    def on_inquest(self, slot: int, address: str, how: str) -> None:
        async def inquire(reached: Reached) -> None:
            record: dict[str, Any] = {}
            with suppress(Refused):
                await reached.line.ask("unregister", address=address, stimulus_id="dask-agent")
                record = await reached.line.removal_record(address)
            dismissed = how == "scheduler-remove-worker" and "ttl" not in record.get(
                "stimulus_id", ""
            )
            retired = dismissed or bool(record.get("expected"))
            work = ("processing-tasks", "lost-computed-tasks", "lost-scattered-tasks")
            self.channel.send(
                "verdict", slot=slot, retired=retired, had_tasks=any(map(record.get, work))
            )

        if self.reached:
            self.spawn(inquire(self.reached))

    def on_drain(self, workers: dict[str, int], mode: str, seconds: float) -> None:
        if self.drain:
            self.drain.add(workers, mode, seconds)

    def on_progress(self, slot: int, actors: list[str], quiet: bool) -> None:
        if self.drain:
            self.drain.note_progress(slot, actors, quiet)


class PortLink(Link):
    """For a guarded command, whose scheduler may speak another version of the protocol."""

    address = ""

    async def hold(self, attempt: Attempt, promised_id: str | None) -> None:
        reader, writer = await attempt.open_port()
        self.address = attempt.address
        self.answered(attempt, promised_id or uuid.uuid4().hex)
        with suppress(Unreachable, OSError):
            # A scheduler may hang up on a caller that says nothing; only a refusal is a loss.
            while True:
                keep_alive(writer)
                opened = time.monotonic()
                with suppress(ConnectionError):
                    while await reader.read(4096):
                        pass
                writer.close()
                await asyncio.sleep(0.05 if time.monotonic() - opened > 1 else 0.5)
                reader, writer = await attempt.open_port()
        writer.close()

    def on_probe(self) -> None:
        async def probe() -> None:
            with suppress(Unreachable):
                reader, writer = await self.attempt(self.address).open_port()
                if not self.address.startswith("tcp://"):
                    writer.write(b"\r\n" * 8)  # TLS and HTTP wait for the caller, and refuse this
                with suppress(OSError):
                    await reader.read(1)
                writer.close()
                self.channel.send("heard")

        self.spawn(probe())


def keep_alive(writer: asyncio.StreamWriter) -> None:
    """Dask's TCP timeout, so that a cut network shows here when it does to the workers."""
    set_tcp_timeout(SimpleNamespace(closed=lambda: False, socket=writer.get_extra_info("socket")))
