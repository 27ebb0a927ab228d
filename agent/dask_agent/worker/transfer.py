"""Copying values to peers in batches. A bad key or a bad peer costs only itself."""

import asyncio
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dask.typing import Key

from dask_agent.compat import values
from dask_agent.compat.worker import HookedWorker

Batch = dict[Key, int]  # each key's size

_BATCH_KEYS = 5000
_BATCH_BYTES = 32 << 20
_AT_ONCE = 3  # batches, so that packing, sending and loading overlap
_TO_ANSWER = 1.5  # seconds for a peer; doubled each time that it is too slow
_SLOWEST_NETWORK = 20e6  # bytes a second


def batches(described: list[tuple[Key, int, bool]], most_bytes: int) -> Iterator[Batch]:
    """What cannot be computed again goes first, and then the smallest, in case we are killed."""
    batch: Batch = {}
    total = 0
    for key, size, _ in sorted(described, key=lambda one: (one[2], one[1])):
        if batch and (len(batch) == _BATCH_KEYS or total + size > most_bytes):
            yield batch
            batch, total = {}, 0
        batch[key] = size
        total += size
    if batch:
        yield batch


class _Offer:
    """A batch that a peer has been asked to pull. It is read only once the peer has room."""

    def __init__(self) -> None:
        self.is_pulled: asyncio.Future[None] = asyncio.Future()
        self.packed: asyncio.Future[values.Packed] = asyncio.Future()


class Transfer:
    def __init__(self, hooked: HookedWorker) -> None:
        self.hooked = hooked
        self.copied: set[Key] = set()
        self.unserializable: set[Key] = set()
        self._unloadable: defaultdict[str, set[Key]] = defaultdict(set)
        self._patience: defaultdict[str, float] = defaultdict(lambda: _TO_ANSWER)
        self._resources: dict[str, set[str]] = {}
        self._offers: dict[int, _Offer] = {}
        self._tickets = itertools.count(random.getrandbits(40))
        # Reading back what was spilled must not take this worker past its limit.
        self._budget = min(_AT_ONCE * _BATCH_BYTES, (hooked.memory_limit or 1 << 40) // 10)
        self._in_flight = 0
        values.serve_values(hooked, self._values_for)

    def can_offer(self, keys: list[Key], peers: set[str]) -> bool:
        return any(not self._unloadable[peer].issuperset(keys) for peer in peers)

    async def copy(self, keys: list[Key], peers: set[str], warned: set[str]) -> bool:
        """Offer each key to each peer until one takes it. Returns whether that changed anything."""
        if len(peers) > 1 and not peers <= self._resources.keys():
            self._resources = await self.hooked.scheduler.resource_names()
        described = self.hooked.describe(key for key in keys if key not in self.unserializable)
        queue = batches(described, self._budget // _AT_ONCE)
        candidates, room = set(peers), asyncio.Condition()

        async def send_batches() -> bool:
            changed = False
            for batch in queue:
                nbytes = sum(batch.values())
                async with room:
                    await room.wait_for(lambda n=nbytes: self._has_room_for(n))  # type: ignore[misc]
                    self._in_flight += nbytes
                try:
                    changed |= await self._place(batch, candidates, warned)
                finally:
                    self._in_flight -= nbytes
                async with room:
                    room.notify_all()
            return changed

        lanes = [asyncio.create_task(send_batches()) for _ in range(_AT_ONCE)]
        try:
            return any(await asyncio.gather(*lanes))
        finally:
            for lane in lanes:
                lane.cancel()

    def _has_room_for(self, nbytes: int) -> bool:
        return not self._in_flight or self._in_flight + nbytes <= self._budget

    def _preference(self, peer: str, warned: set[str]) -> tuple[bool, bool, float, float]:
        is_unlike_us = not self.hooked.resources <= self._resources.get(peer, set())
        return peer in warned, is_unlike_us, self._patience[peer], random.random()

    async def _place(self, batch: Batch, candidates: set[str], warned: set[str]) -> bool:
        changed = False
        for peer in sorted(candidates, key=lambda peer: self._preference(peer, warned)):
            offered = {
                key: size for key, size in batch.items() if key not in self._unloadable[peer]
            }
            if not offered or peer not in candidates:
                continue
            try:
                taken, unloadable = await self._offer(offered, peer)
            except (OSError, asyncio.TimeoutError):
                if peer in candidates:
                    candidates.remove(peer)  # for this round
                    self._patience[peer] *= 2
                continue
            self._unloadable[peer].update(unloadable)
            if taken and not await self.hooked.scheduler.add_keys(peer, taken):
                taken = []
            self.copied.update(taken)
            before, gone = len(batch), self.unserializable.union(taken)
            batch = {key: size for key, size in batch.items() if key not in gone}
            changed = changed or bool(unloadable) or len(batch) < before
            if not batch:
                break
        return changed

    async def _offer(self, batch: Batch, peer: str) -> tuple[list[Key], list[Key]]:
        """The keys that the peer took, and those that it cannot load."""
        nbytes, patience = sum(batch.values()), self._patience[peer]
        to_send = 2 * patience + patience / _TO_ANSWER * nbytes / _SLOWEST_NETWORK
        ticket = next(self._tickets)
        offer = self._offers[ticket] = _Offer()
        asking = asyncio.create_task(values.ask_to_take(self.hooked, peer, ticket, batch))
        try:
            either: list[asyncio.Future[Any]] = [asking, offer.is_pulled]
            await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if offer.is_pulled.done():
                packed, unserializable = await values.pack(self.hooked, batch)
                self.unserializable.update(unserializable)
                offer.packed.set_result(packed)
                del packed
            return await asyncio.wait_for(asking, to_send if offer.packed.done() else 0) or ([], [])
        except (OSError, asyncio.TimeoutError):
            raise
        except Exception:  # it has blocked `run`, or its Dask is too unlike ours
            gathering = values.ask_to_gather(self.hooked, peer, list(batch))
            taken = await asyncio.wait_for(gathering, to_send)
            return taken, list(batch.keys() - set(taken))
        finally:
            asking.cancel()
            if not offer.packed.done():
                offer.packed.set_result({})
            del self._offers[ticket]

    async def _values_for(self, ticket: int) -> values.Packed:
        if not (offer := self._offers.get(ticket)):
            return {}  # it came too late, and the batch has gone elsewhere
        offer.is_pulled.set_result(None)
        return await offer.packed
