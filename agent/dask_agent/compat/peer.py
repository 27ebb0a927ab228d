"""What a peer runs to take a batch of a draining worker's values. It imports nothing of ours.

The peer pulls, since only it knows at that moment whether it has room, however many workers are
leaving. Dask's `gather` would do, but gives up on a whole batch for one bad value, takes no heed of
memory, and is slower by half.
"""

import pickle
from typing import Any

from distributed.core import rpc
from distributed.protocol.serialize import merge_and_deserialize
from distributed.utils import offload

_PAUSE, _TERMINATE = 0.8, 0.93  # of the memory limit: Dask's usual thresholds, or just under


def make_room(worker: Any, nbytes: int, peak: int) -> bool:
    """Spill until `nbytes` more fit, and `peak` for the moment in which they are loaded."""
    limit = worker.memory_manager.memory_limit
    while limit:
        used = worker.monitor.get_process_memory()
        if used + nbytes <= _PAUSE * limit and used + peak <= _TERMINATE * limit:
            break
        if peak > limit or not getattr(worker.data, "fast", None) or worker.data.evict() < 0:
            return False
    return True


def _load(packed: dict[Any, Any]) -> tuple[dict[Any, Any], list[Any]]:
    values, unloadable = {}, []
    for key, value in packed.items():
        try:
            if isinstance(value, bytes):
                values[key] = pickle.loads(value)
            else:
                values[key] = merge_and_deserialize(value.header, value.frames)
        except Exception:
            unloadable.append(key)
    return values, unloadable


async def take_from_draining_worker(
    dask_worker: Any, source: str, ticket: int, nbytes: int, peak: int
) -> tuple[list[Any], list[Any]] | None:
    """Returns the keys that it now holds, and those that it cannot load. None if it has no room."""
    worker = dask_worker
    incoming = vars(worker).setdefault("dask_agent_incoming", [])
    others = sum(incoming)
    if worker.status.name != "running" or not make_room(worker, others + nbytes, others + peak):
        return None
    incoming.append(peak)
    try:
        async with rpc(source, deserialize=False, connection_args=worker.connection_args) as call:
            packed = (await call.dask_agent_values(ticket=ticket))["values"]
        values, unloadable = await offload(_load, packed)
        del packed
        if worker.status.name not in ("running", "paused"):
            return None
        # A key that it is fetching or computing is left to arrive that way.
        tasks = worker.state.tasks
        new = {k: v for k, v in values.items() if k not in tasks or tasks[k].state == "released"}
        worker.update_data(new)
        return [key for key in values if key in worker.data], unloadable
    except OSError:
        return None
    finally:
        incoming.remove(peak)
