"""Dask's scheduler, and its command, as the agent starts them."""

import asyncio
import pickle
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, NamedTuple

import click
import distributed

from dask_agent.compat.serving import StrictPreloads
from dask_agent.exits import BadInput


def hook_start(
    scheduler: Any, around: Callable[[], AbstractContextManager[None]], then: Callable[[], None]
) -> None:
    scheduler.preloads = StrictPreloads(list(scheduler.preloads))
    dasks_start = scheduler.start_unsafe

    async def start() -> Any:
        with around():  # inside Dask's own handling, which would log a traceback first
            await dasks_start()
            then()
        return scheduler

    scheduler.start_unsafe = start


async def serve_until_signalled(make: Callable[[], Any]) -> None:
    """As `dask spec` does."""
    scheduler = await make()
    closing: list[asyncio.Future[Any]] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: closing.append(asyncio.ensure_future(scheduler.close()))
        )
    await scheduler.finished()


def on_worker_added(scheduler: Any, note: Callable[[dict[str, float]], None]) -> None:
    """Pass each new worker's resources to `note`."""

    class Plugin(distributed.SchedulerPlugin):
        def add_worker(self, scheduler: Any, worker: str) -> None:
            note(scheduler.workers[worker].resources)

    scheduler.add_plugin(Plugin(), name="dask-agent")


class Heartbeat(NamedTuple):
    worker: str
    nthreads: int
    tasks: int  # that the scheduler has given it
    cpus: float  # in use
    memory: int
    memory_limit: int
    spilled: int


def last_heartbeat(scheduler: Any, address: str) -> Heartbeat:
    """A worker's registration counts as its first."""
    worker = scheduler.workers[address]
    return Heartbeat(
        worker=address,
        nthreads=worker.nthreads,
        tasks=len(worker.processing),
        cpus=worker.metrics.get("cpu", 0) / 100,
        memory=worker.metrics.get("memory", 0),
        memory_limit=worker.memory_limit or 0,
        spilled=worker.metrics.get("spilled_bytes", {}).get("disk", 0),
    )


def on_heartbeat(scheduler: Any, note: Callable[[Heartbeat], None]) -> None:
    """Call it before any worker has joined, since Dask keeps a handler from its first use."""
    dasks_handler = scheduler.handlers["heartbeat_worker"]

    @wraps(dasks_handler)
    def handle(*args: Any, **message: Any) -> Any:
        answer = dasks_handler(*args, **message)
        if message.get("address") in scheduler.workers:
            note(last_heartbeat(scheduler, message["address"]))
        return answer

    scheduler.handlers["heartbeat_worker"] = handle


def is_closing_event(event: object) -> bool:
    """Whether a worker has logged this, under its address, as it began to close."""
    return isinstance(event, dict) and event.get("action") == "closing-worker"


def is_unexpected_removal(event: object) -> bool:
    if isinstance(event, dict) and event.get("action") == "remove-worker":
        return not event.get("expected")
    return False


def start_report(scheduler: Any) -> Callable[[str], Awaitable[str]]:
    """As `performance_report` does. The result makes the page, given the HTML of its "code"."""
    start, samples = time.time(), scheduler.monitor.count
    scheduler.get_task_stream(start=0, stop=0)  # which starts the recording
    # With its scripts inline, since clusters' users often read it where there is no internet.
    return lambda code: scheduler.performance_report(start, samples, code, mode="inline")


def offers(scheduler: Any) -> list[dict[str, float]]:
    return [worker.resources for worker in scheduler.workers.values()]


def waiting_for_resources(scheduler: Any) -> dict[frozenset[tuple[str, float]], list[Any]]:
    """The keys of the tasks that have no worker, by the resources that they ask for."""
    waiting: dict[frozenset[tuple[str, float]], list[Any]] = {}
    for task in scheduler.unrunnable:
        if task.resource_restrictions and not task.loose_restrictions:
            waiting.setdefault(frozenset(task.resource_restrictions.items()), []).append(task.key)
    return waiting


def fail_for_want_of_a_worker(scheduler: Any, keys: list[Any], why: str) -> None:
    """As Dask's `no-workers-timeout` does, which also fails tasks whose worker restarts."""
    error = pickle.dumps(RuntimeError(why))
    for key in keys:
        if key in scheduler.tasks and scheduler.tasks[key].state == "no-worker":
            consequences = scheduler.transition(
                key, "erred", exception=error, cause=key, stimulus_id="dask-agent"
            )
            scheduler.transitions(consequences, stimulus_id="dask-agent")


def run_dasks_command(args: list[str], make: Callable[..., Any]) -> None:
    """`dask scheduler ARGS`, with `make` in the place of the class."""
    from distributed.cli import dask_scheduler

    vars(dask_scheduler)["Scheduler"] = make
    try:
        dask_scheduler.main(args, "dask-agent scheduler", standalone_mode=False)
    except click.UsageError as error:
        raise BadInput(f"{error.format_message()} See 'dask scheduler --help'.") from None
    except ValueError as error:
        raise BadInput(f"the scheduler refuses its flags: {error}") from None
