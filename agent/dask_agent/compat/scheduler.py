"""The questions that the agent puts to a scheduler, and what their answers mean."""

import pickle
from collections.abc import Collection
from types import ModuleType
from typing import Any

from dask.typing import Key

from dask_agent.compat.remote import run_call
from dask_agent.protocol import Removal

_STIMULUS = "dask-agent"
# Scheduler metadata: until when each worker that is not staying may still be there; 0 once gone.
WARNED = ["dask-agent", "warned"]
_RECORD_FIELDS = ("expected", "stimulus_id", "processing-tasks")
_LOSS_FIELDS = ("lost-computed-tasks", "lost-scattered-tasks")


def client_warning(text: str) -> dict[str, bytes]:
    """The event that, under the topic "warn", each client gives as a warning."""
    return {"message": pickle.dumps(f"dask-agent: {text}")}


class SchedulerCalls:
    """Each raises OSError if the scheduler cannot be reached, and another error if it refuses."""

    def __init__(self, rpc: Any) -> None:
        self.rpc = rpc

    async def running_workers(self) -> set[str]:
        """Those that take tasks: not paused for want of memory, and not leaving."""
        return set(await self.rpc.ncores_running())

    async def resource_names(self) -> dict[str, set[str]]:
        workers = (await self.rpc.identity())["workers"]
        return {address: set(worker["resources"]) for address, worker in workers.items()}

    async def tasks_of(self, address: str) -> Collection[Key]:
        tasks: Collection[Key] = (await self.rpc.processing(workers=[address]))[address]
        return tasks

    async def who_has(self, keys: list[Key]) -> dict[Key, Collection[str]]:
        return await self.rpc.who_has(keys=keys) if keys else {}

    async def add_keys(self, address: str, keys: list[Key]) -> bool:
        """False if it no longer knows that worker."""
        return bool(await self.rpc.add_keys(worker=address, keys=keys) == "OK")

    async def get_metadata(self, keys: list[str], default: Any) -> Any:
        return await self.rpc.get_metadata(keys=keys, default=default)

    async def set_metadata(self, keys: list[str], value: Any) -> None:
        await self.rpc.set_metadata(keys=keys, value=value)

    async def warned_workers(self, now: float) -> set[str]:
        warned = await self.get_metadata(WARNED, {})
        return {address for address, until in warned.items() if until > now}

    async def set_warned(self, address: str, until: float) -> None:
        await self.set_metadata([*WARNED, address], until)

    async def clear_warning(self, address: str) -> None:
        """The next worker at this address is another matter."""
        if await self.get_metadata([*WARNED, address], 0):
            await self.set_warned(address, 0)

    async def retire(self, address: str) -> None:
        """Dask's own way, which stops the scheduler from counting on this worker."""
        await self.rpc.retire_workers(workers=[address], remove=False, stimulus_id=_STIMULUS)

    async def remove_worker(self, address: str, expected: bool) -> Removal | None:
        """Remove it, unless that has happened, and read the record of it. None if there is none.

        `expected` keeps its unfinished tasks from being counted as suspicious.
        """
        await self.rpc.unregister(address=address, expected=expected, stimulus_id=_STIMULUS)
        record: dict[str, Any] = {}
        for _, event in await self.rpc.events(topic=address):
            action = event.get("action") if isinstance(event, dict) else None
            if action in ("add-worker", "remove-worker"):
                record = event if action == "remove-worker" else {}
        await self.clear_warning(address)
        if not record.keys() >= {*_RECORD_FIELDS, *_LOSS_FIELDS}:
            return None
        tasks = sorted(map(str, record["processing-tasks"]))
        return Removal(
            expected=bool(record["expected"]),
            evicted="ttl" in record["stimulus_id"],
            running=[key[:80] for key in tasks[:3]],
            tasks=len(tasks),
            results=len(record["lost-computed-tasks"]),
            scattered=len(record["lost-scattered-tasks"]),
        )

    async def warn_clients(self, text: str) -> None:
        await self.rpc.log_event(topic="warn", msg=client_warning(text))

    async def run(self, module: ModuleType, function: str, **kwargs: Any) -> Any:
        return (await self.rpc.run_function(**run_call(module, function, kwargs)))["result"]

    async def reaches(self, address: str) -> None:
        await self.rpc.proxy(msg={"op": "identity"}, worker=address)

    async def task_joined(self, rank: int, host: str) -> None:
        """Only the scheduler of a `run` knows this one."""
        await self.rpc.dask_agent_joined(rank=rank, host=host)
