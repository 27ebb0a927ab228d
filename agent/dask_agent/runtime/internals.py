"""Where the runtime reaches into Dask and dask-cuda. The suite runs on the oldest and newest."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection, Pipe
from queue import Empty
from types import SimpleNamespace
from typing import Any

import distributed.nanny
import distributed.system
from distributed import Worker

from dask_agent.detect.gpus import Gpu


class PipeQueue:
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


def replace_nanny_processes(process_class: type) -> None:
    """Have nannies start their workers as `process_class`, in the place of `AsyncProcess`."""
    module: Any = distributed.nanny
    module.AsyncProcess = process_class
    module.get_mp_context = lambda: SimpleNamespace(Queue=PipeQueue)
    module.enable_proctitle_on_children = lambda: None  # the template has, and is their parent
    module.WorkerProcess._init_msg_interval = 0.01
    # Unregistering a dead worker is the link's job, and restarting it the supervisor's decision.
    module.Nanny._on_worker_exit_sync = lambda self, exitcode: None


def split_worker_target(target: "partial[None]") -> tuple["partial[None]", list[str], list[int]]:
    """Take the queues out of what a nanny wants run, since only their descriptors can travel."""
    queues = {name: q for name, q in target.keywords.items() if isinstance(q, PipeQueue)}
    rest = {name: value for name, value in target.keywords.items() if name not in queues}
    fds = [end.fileno() for queue in queues.values() for end in (queue.reader, queue.writer)]
    return partial(target.func, **rest), list(queues), fds


def run_worker_target(target: "partial[None]", names: list[str], fds: list[int]) -> None:
    for fd in fds:
        os.set_inheritable(fd, False)
    ends: Iterator[Any] = map(Connection, fds)
    queues = {name: PipeQueue((next(ends), next(ends))) for name in names}
    # Or a worker that closes by itself waits two seconds for the thread that reads this queue.
    release = partial(queues["child_stop_q"].put, {"op": "stop"})
    target(**queues, worker_factory=partial(target.keywords["worker_factory"], on_closed=release))


class RegistrationHook(Worker):
    async def register(self, attempt: Callable[[], Awaitable[None]]) -> None:
        await attempt()

    async def _register_with_scheduler(self) -> None:
        await self.register(super()._register_with_scheduler)


def allow_memory(limit: int) -> None:
    """Dask caps limits by its own reading of cgroups, which takes `memory.low` for a ceiling."""
    distributed.system.MEMORY_LIMIT = max(distributed.system.MEMORY_LIMIT, limit)


def teach_dask_cuda(gpu: Gpu, affinity: tuple[int, ...], **others: object) -> None:
    """Give dask-cuda our facts about the one GPU that it sees.

    Its own look-ups give a MIG slice its parent's memory, size RMM pools by the host's first
    card, ignore the CPUs that we were given, and crash where a query is not supported.
    """
    answers = {
        "get_device_total_memory": lambda *_, **__: gpu.memory,
        "has_device_memory_resource": lambda *_, **__: gpu.memory is not None,
        "get_cpu_affinity": lambda *_, **__: list(affinity),
        **others,
    }
    for name in ("utils", "worker_common", "cuda_worker", "plugins"):
        if module := sys.modules.get(f"dask_cuda.{name}"):
            vars(module).update({key: answers[key] for key in answers if hasattr(module, key)})
