"""The draining worker's end of a transfer to a peer. The other end is in `peer`."""

import pickle
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import dask.config
from dask.typing import Key
from distributed.protocol.serialize import Serialized, serialize_and_split
from distributed.utils import offload

from dask_agent.compat import peer
from dask_agent.compat.remote import run_call
from dask_agent.compat.worker import HookedWorker

Packed = dict[Key, Any]

_PLAIN = (int, float, bool, type(None), str, bytes)
_SMALL = 1 << 16  # below this, Dask's serializers cost more than copying does


def serve_values(hooked: HookedWorker, values_for: Callable[[int], Awaitable[Packed]]) -> None:
    async def handle(ticket: int) -> dict[str, Packed]:
        return {"values": await values_for(ticket)}

    hooked.worker.handlers["dask_agent_values"] = handle


async def pack(hooked: HookedWorker, sizes: dict[Key, int]) -> tuple[Packed, list[Key]]:
    """The values that are still here, and the keys of those that cannot be serialized."""
    data, values, unreadable = hooked.data, {}, []
    in_memory = getattr(data, "fast", data)
    if on_disk := sum(size for key, size in sizes.items() if key not in in_memory):
        peer.make_room(hooked.worker, on_disk, 2 * on_disk)
    for key in sizes:
        try:
            if key in data:
                values[key] = data[key]
        except Exception:
            unreadable.append(key)
    packed, unpicklable = await offload(_serialize, values, sizes)
    return packed, unreadable + unpicklable


def _serialize(values: dict[Key, Any], sizes: dict[Key, int]) -> tuple[Packed, list[Key]]:
    import cloudpickle

    packed: Packed = {}
    failed = []
    for key, value in values.items():
        try:
            if sizes[key] < _SMALL:
                dumps = pickle.dumps if type(value) in _PLAIN else cloudpickle.dumps
                packed[key] = dumps(value, protocol=5)
                continue
        except Exception:
            pass  # Dask may have a serializer for it
        try:
            packed[key] = Serialized(*serialize_and_split(value, on_error="raise"))
        except Exception:
            failed.append(key)
    return packed, failed


async def ask_to_take(
    hooked: HookedWorker, address: str, ticket: int, sizes: dict[Key, int]
) -> tuple[list[Key], list[Key]] | None:
    """See `peer.take_from_draining_worker`."""
    nbytes = sum(sizes.values())
    peak = nbytes + sum(
        size for key, size in sizes.items() if not _loads_in_place(hooked, key, size)
    )
    arguments = {"source": hooked.address, "ticket": ticket, "nbytes": nbytes, "peak": peak}
    call = run_call(peer, "take_from_draining_worker", arguments)
    reply = await hooked.worker.rpc(address).run(**call)
    result: tuple[list[Key], list[Key]] | None = reply["result"]
    return result


def _loads_in_place(hooked: HookedWorker, key: Key, size: int) -> bool:
    """A large array uses the buffer in which it came. Other values may be copied out of theirs."""
    if size < _SMALL or dask.config.get("distributed.comm.compression"):
        return False
    task, numpy = hooked.worker.state.tasks.get(key), sys.modules.get("numpy")
    return bool(task and numpy and task.type is numpy.ndarray)


async def ask_to_gather(hooked: HookedWorker, address: str, keys: list[Key]) -> list[Key]:
    """For a peer that runs no code of ours. Returns the keys that it now holds."""
    who_has = {key: [hooked.address] for key in keys}
    missing = set((await hooked.worker.rpc(address).gather(who_has=who_has)).get("keys", ()))
    return [key for key in keys if key not in missing]
