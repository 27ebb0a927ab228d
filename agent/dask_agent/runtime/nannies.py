"""One process of real Dask nannies, whose workers are forked by the template."""

import asyncio
import json
import os
import pickle
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import dask.config
import distributed
from distributed.comm import CommClosedError
from distributed.core import Status
from distributed.diagnostics import nvml

from dask_agent.channel import Channel
from dask_agent.plan.model import CUDA_CLASS, Plan
from dask_agent.runtime import cuda, internals, worker
from dask_agent.runtime.envoy import ORDERED
from dask_agent.runtime.forking import Inheritance
from dask_agent.runtime.reporting import obey, reporting, survive_signals
from dask_agent.runtime.serving import StrictPreloads, run_loop

_starting: ContextVar["Nanny"] = ContextVar("the nanny that is starting a worker")


class Nanny(distributed.Nanny):
    """Starts a worker only when the supervisor allows: it knows whether the scheduler is there."""

    def __init__(
        self, *args: Any, slot: int, channel: Channel, forker: socket.socket, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.slot, self.forker = slot, forker
        self.preloads = StrictPreloads(list(self.preloads))
        self.planned_env = dict(self.env)
        self.latest: ForkedProcess | None = None
        self.permits = asyncio.Semaphore(1)
        self.one_at_a_time = asyncio.Lock()
        self.errand: asyncio.Task[Any] | None = None
        self.handlers["kill"] = self.kill_and_await_successor
        obey(channel, self)

    async def kill_and_await_successor(self, **kwargs: Any) -> None:
        """`client.restart` looks for the new worker as soon as this returns, then every 0.2 s."""
        await self.kill(**kwargs)
        for _ in range(50):
            if not self.process or self.process.status == Status.running:
                break
            await asyncio.sleep(0.01)

    def on_start(self) -> None:
        async def start_after(predecessor: "ForkedProcess | None") -> None:
            if predecessor:
                await predecessor.join()
            with suppress(Exception):  # the supervisor sees the new worker's exit
                await self.instantiate()

        self.permits.release()
        self.errand = asyncio.create_task(start_after(self.latest))

    def on_close(self) -> None:
        self.errand = asyncio.create_task(self.close(reason=ORDERED))

    async def instantiate(self) -> Status:
        async with self.one_at_a_time:
            if not self.is_alive():
                await self.permits.acquire()
            _starting.set(self)
            return await super().instantiate()


class ForkedProcess:
    """What a nanny needs of `AsyncProcess`, for a child of the template."""

    def __init__(self, target: "partial[None]", **_: object) -> None:
        self.target = target
        self.daemon = False
        self.pid: int | None = None
        self.exitcode: int | None = None

    def set_exit_callback(self, callback: Callable[["ForkedProcess"], None]) -> None:
        self.exit_callback = callback

    async def start(self) -> None:
        nanny = _starting.get()
        target, queues, fds = internals.split_worker_target(self.target)
        added = dict(nanny.env.items() - nanny.planned_env.items())
        pristine = not (nanny.latest or nanny.plugins or nanny.preloads)
        inheritance = Inheritance.of_this_process(
            added, self.daemon, pristine, pickle.dumps(target), queues
        )
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(nanny.forker, [b"%d" % nanny.slot], [theirs.fileno(), *fds])
        reader, writer = await asyncio.open_connection(sock=ours)
        writer.write(pickle.dumps(inheritance))
        self.pid = json.loads(await reader.readline())["pid"]
        self.watching = asyncio.create_task(self._watch(reader, writer))
        nanny.latest = self

    async def _watch(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            self.exitcode = json.loads(await reader.readline())["status"]
        except (OSError, ValueError):
            self.exitcode = 255
        writer.close()
        self.exit_callback(self)

    def is_alive(self) -> bool:
        return self.pid is not None and self.exitcode is None

    def kill(self) -> "asyncio.Future[None]":
        if self.pid and self.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        return asyncio.ensure_future(asyncio.sleep(0))

    terminate = kill  # a nanny means TERM to be fatal, and our workers survive it

    async def join(self, timeout: float | None = None) -> None:
        await asyncio.wait_for(asyncio.shield(self.watching), timeout)

    def close(self) -> None:
        pass


def main(plan: Plan, slots: list[int], address: str, forker: socket.socket) -> None:
    survive_signals()
    internals.replace_nanny_processes(ForkedProcess)
    with dask.config.set({"distributed.diagnostics.nvml": False}):
        nvml.init_once()  # a nanny has no use for a GPU

    async def attend_all() -> None:
        await asyncio.gather(*(_attend(plan, slot, address, forker) for slot in slots))

    run_loop(attend_all())
    os._exit(0)


async def _attend(plan: Plan, slot: int, address: str, forker: socket.socket) -> None:
    channel = Channel.connect(plan.supervisor, f"nanny-{slot}")
    make = partial(Nanny, slot=slot, channel=channel, forker=forker)
    options = worker.options(plan, slot)
    failure = ""
    with reporting(channel, "the worker cannot start"):
        if plan.workers[slot].cls == CUDA_CLASS:
            nanny = cuda.make_nanny(make, plan.workers[slot], address, options)
        else:
            nanny = make(address, env=plan.workers[slot].env, **options)
        try:
            await nanny
        except RuntimeError as error:
            cause = error.__cause__
            cut_off = isinstance(cause, CommClosedError) or "connect to" in str(cause)
            if not (nanny.latest or cut_off):
                raise
            failure = f"could not start ({cause})"
    await nanny.finished()
    asyncio.get_running_loop().remove_reader(channel)
    channel.send("nanny_closed", slot=slot, failure=failure)
    channel.sock.close()
