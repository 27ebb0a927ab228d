"""Dask's nanny, made to start a worker only when told to, and to have it forked elsewhere."""

import asyncio
import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from copy import copy
from functools import partial
from multiprocessing.connection import Connection, Pipe
from queue import Empty
from types import SimpleNamespace
from typing import Any, Protocol

import dask.config
import distributed
import distributed.nanny
import distributed.system
from distributed.comm import CommClosedError
from distributed.core import Status
from distributed.diagnostics import nvml
from distributed.proctitle import enable_proctitle_on_children

from dask_agent.compat.serving import ORDERED, StrictPreloads
from dask_agent.config.files import checked_yaml
from dask_agent.processes import send_signal
from dask_agent.protocol import ProcessId

_QUEUES = ("init_result_q", "child_stop_q")
_starting: ContextVar["Nanny"] = ContextVar("the nanny that is starting a worker")


class WorkerProcess(Protocol):
    pid: int | None

    async def wait(self) -> int: ...


class NannyListener(Protocol):
    def preloads_have_run(self, scheduler: str, new_security: dict[str, Any] | None) -> None: ...
    def is_closing(self) -> None: ...
    def is_killing(self, worker: ProcessId, over_memory: bool) -> None: ...
    async def fork(
        self, worker: ProcessId, target: bytes, queues: list[int], added: dict[str, str]
    ) -> WorkerProcess: ...


def prepare_parent(memory: int) -> None:
    """In the process from which nannies and workers are forked."""
    allow_memory(memory)
    enable_proctitle_on_children()


def allow_memory(limit: int) -> None:
    """Dask caps limits by its own reading of cgroups, which takes `memory.low` for a ceiling."""
    distributed.system.MEMORY_LIMIT = max(distributed.system.MEMORY_LIMIT, limit)


def take_over_nannies() -> None:
    module: Any = distributed.nanny
    module.AsyncProcess = _ForkedProcess
    module.get_mp_context = lambda: SimpleNamespace(Queue=_PipeQueue)
    module.enable_proctitle_on_children = lambda: None  # the fork server is their parent, and has
    module.WorkerProcess._init_msg_interval = 0.01
    with dask.config.set({"distributed.diagnostics.nvml": False}):
        nvml.init_once()  # a nanny has no use for a GPU


def is_cut_off(error: BaseException) -> bool:
    """Whether a nanny's start failed for want of the scheduler."""
    cause = error.__cause__
    return isinstance(cause, CommClosedError) or "connect to" in str(cause)


class Nanny(distributed.Nanny):
    def __init__(self, *args: Any, listener: NannyListener, **kwargs: Any) -> None:
        allow_memory(kwargs.get("memory_limit") or 0)
        super().__init__(*args, **kwargs)
        if server_name := kwargs.get("scheduler_sni"):  # which Dask gives only to the worker
            self.connection_args["server_hostname"] = server_name
        self.control = listener
        self.preloads = StrictPreloads(list(self.preloads), then=self._after_preloads)
        self.planned_env = dict(self.env)
        self.planned_security = self._security_keywords()
        self.latest: _ForkedProcess | None = None
        self.next_worker: ProcessId = ""
        self._permitted = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()
        self._errand: asyncio.Task[Any] | None = None
        self.handlers["kill"] = self._kill_and_await_successor

    @property
    def is_pristine(self) -> bool:
        return not (self.latest or self.plugins or self.preloads)

    async def serve(self) -> None:
        """Until it has closed, which it may be told to do while it is still starting."""

        async def start() -> None:
            try:
                await self
            except SystemExit as error:  # which would end the event loop, and the other nannies
                raise RuntimeError from error

        starting, closed = asyncio.ensure_future(start()), asyncio.ensure_future(self.finished())
        await asyncio.wait([starting, closed], return_when=asyncio.FIRST_COMPLETED)
        if not starting.done():
            await asyncio.wait([starting], timeout=0.05)  # a failed start closes before it raises
        if starting.done():
            starting.result()
        starting.cancel()
        await closed

    async def start_unsafe(self) -> Any:
        try:
            await super().start_unsafe()  # type: ignore[no-untyped-call]
        except CommClosedError:
            # Its own connection is idle while the worker starts, and a proxy may have dropped it.
            if not self.is_alive():
                raise
            self.start_periodic_callbacks()
        return self

    def _security_keywords(self) -> dict[str, Any]:
        return {name: copy(getattr(self.security, name)) for name in distributed.Security.__slots__}

    async def _after_preloads(self) -> None:
        security = self._security_keywords()
        is_new = security != self.planned_security
        self.control.preloads_have_run(self.scheduler_addr, security if is_new else None)
        await self._permitted.wait()  # which says that the scheduler answers

    def permit(self, worker: ProcessId) -> None:
        async def start_after(predecessor: _ForkedProcess) -> None:
            await predecessor.join()
            with suppress(Exception):  # the supervisor sees the new worker's exit
                await self.instantiate()

        self.next_worker = worker
        self._permitted.set()
        if self.latest:
            self._errand = asyncio.create_task(start_after(self.latest))

    async def instantiate(self) -> Status:
        async with self._one_at_a_time:
            if not self.is_alive():
                await self._permitted.wait()
                self._permitted.clear()
            _starting.set(self)
            return await super().instantiate()

    def _on_worker_exit_sync(self, exitcode: int) -> None:
        """Unregistering a dead worker is the link's job, and restarting it the supervisor's."""

    async def _kill_and_await_successor(self, **kwargs: Any) -> None:
        """`client.restart` looks for the new worker as soon as this returns, then every 0.2 s."""
        await self.kill(**kwargs)
        for _ in range(50):
            if not self.process or self.process.status == Status.running:
                break
            await asyncio.sleep(0.01)

    async def close_on_order(self) -> None:
        await self.close(reason=ORDERED)

    async def close(self, timeout: float = 5, reason: str = "nanny-close") -> Any:  # type: ignore[override]
        is_failing = self.status != Status.running or reason == "nanny-instantiate-failed"
        if reason == ORDERED or not is_failing:
            self.control.is_closing()
        return await super().close(timeout=timeout, reason=reason)


class _PipeQueue:
    """The part of `multiprocessing.Queue` that a nanny uses, with no semaphore and no thread."""

    def __init__(self, ends: tuple[Any, Any] | None = None) -> None:
        ends = ends or Pipe(duplex=False)
        self.reader: Any = ends[0]
        self.writer: Any = ends[1]

    def put(self, message: object) -> None:
        self.writer.send(message)

    def get(self) -> Any:
        return self.reader.recv()

    def get_nowait(self) -> Any:
        if not self.reader.poll():
            raise Empty
        return self.get()

    def close(self) -> None:
        """The ends close when collected; Dask goes on using a queue that it has closed."""

    join_thread = close


class _ForkedProcess:
    """What a nanny needs of `AsyncProcess`, for a child of the fork server."""

    def __init__(self, target: "partial[None]", name: str, **_: object) -> None:
        self.target, self.name = target, name
        self.nanny = _starting.get()
        self.worker = self.nanny.next_worker
        self.daemon = False
        self.pid: int | None = None
        self.exitcode: int | None = None

    def set_exit_callback(self, callback: Callable[["_ForkedProcess"], None]) -> None:
        self.exit_callback = callback

    async def start(self) -> None:
        nanny, keywords = self.nanny, dict(self.target.keywords)
        queues = [keywords.pop(name) for name in _QUEUES]  # only their descriptors can travel
        fds = [end.fileno() for queue in queues for end in (queue.reader, queue.writer)]
        target = pickle.dumps((self.target.func, keywords, self.name, self.daemon))
        added = dict(nanny.env.items() - nanny.planned_env.items())
        process = await nanny.control.fork(self.worker, target, fds, added)
        self.pid, nanny.latest = process.pid, self
        self.watching = asyncio.create_task(self._watch(process))

    async def _watch(self, process: WorkerProcess) -> None:
        self.exitcode = await process.wait()
        self.exit_callback(self)

    def is_alive(self) -> bool:
        return self.pid is not None and self.exitcode is None

    def kill(self, over_memory: bool = False) -> "asyncio.Future[None]":
        if self.pid and self.is_alive():
            self.nanny.control.is_killing(self.worker, over_memory)
            send_signal(self.pid, signal.SIGKILL)
        return asyncio.ensure_future(asyncio.sleep(0))

    def terminate(self) -> "asyncio.Future[None]":
        """A nanny means TERM to be fatal, and our workers survive it."""
        return self.kill(over_memory=self.nanny.status == Status.running)

    async def join(self, timeout: float | None = None) -> None:
        await asyncio.wait_for(asyncio.shield(self.watching), timeout)

    def close(self) -> None:
        pass


def run_worker_target(target: bytes, fds: list[int], worker: ProcessId) -> None:
    """In the worker's process: what `AsyncProcess` would have run there."""
    function, keywords, name, daemon = pickle.loads(target)
    multiprocessing.set_start_method("spawn", force=True)
    process = multiprocessing.current_process()
    process.name, process.daemon = name, daemon
    for fd in fds:
        os.set_inheritable(fd, False)
    ends: Iterator[Any] = map(Connection, fds)
    queues = {name: _PipeQueue((next(ends), next(ends))) for name in _QUEUES}
    # Or a worker that closes by itself waits two seconds for the thread that reads this queue.
    release = partial(queues["child_stop_q"].put, {"op": "stop"})
    make_worker = keywords.pop("worker_factory")

    # Dask reads the node's config files once more, before it makes the worker.
    with ExitStack() as reading_config:
        reading_config.enter_context(checked_yaml())

        def factory() -> Any:
            reading_config.close()
            return make_worker(process=worker, on_closed=release)

        function(**keywords, **queues, worker_factory=factory)
