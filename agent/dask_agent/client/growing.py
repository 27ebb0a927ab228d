"""Trying a task again with more memory."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from dask.utils import format_bytes, funcname, parse_bytes
from distributed import Client, KilledWorker

T = TypeVar("T")


def submit_with_growing_memory(
    client: Client, fn: Callable[..., T], *args: Any, memory: str | float = "100MB", **kwargs: Any
) -> Future[T]:
    """Submit `fn` as `client.submit` does, doubling its MEMORY each time that it runs out.

    Running out means a MemoryError, or a KilledWorker, which Dask reports only after
    `distributed.scheduler.allowed-failures` deaths. Each try is a task of its own, so what is
    returned is a `concurrent.futures.Future`. It raises MemoryError if no worker is large enough.
    """
    if (first := parse_bytes(memory)) <= 0:
        raise ValueError(f"memory is {memory!r}; it must be above 0")
    resources = kwargs.pop("resources", {})

    async def grow() -> Any:
        asked, failure = float(first), None
        largest = await _largest_worker(client, resources)
        while asked <= largest:
            needs = {**resources, "MEMORY": asked}
            try:
                return await client.submit(fn, *args, resources=needs, pure=False, **kwargs)
            except (MemoryError, KilledWorker) as error:
                failure = error
            # A worker that this task has just killed is not back yet.
            largest = max(largest, await _largest_worker(client, resources))
            if asked == largest:
                break
            asked = min(2 * asked, largest)
        raise MemoryError(
            f"no worker is large enough for {funcname(fn)}: "
            f"the largest offers MEMORY={format_bytes(int(largest))}"
        ) from failure

    assert client.loop is not None
    return asyncio.run_coroutine_threadsafe(grow(), client.loop.asyncio_loop)  # type: ignore[attr-defined]


async def _largest_worker(client: Client, resources: dict[str, float]) -> float:
    """The most MEMORY on a worker that has `resources`, once there is such a worker."""
    while True:
        assert client.scheduler is not None
        workers = (await client.scheduler.identity())["workers"].values()
        offers = [
            worker["resources"].get("MEMORY", 0)
            for worker in workers
            if all(worker["resources"].get(name, 0) >= need for name, need in resources.items())
        ]
        if offers:
            return float(max(offers))
        await asyncio.sleep(0.2)
