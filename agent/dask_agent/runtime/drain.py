"""Handing workers' data to their peers, and taking the workers off the scheduler.

Dask's `retire_workers` does the copying. It cannot be left to decide when that is done: it
counts a copy on another leaving worker as safe, and does not wait for running tasks.
"""

import asyncio
import math
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dask_agent.channel import Channel
from dask_agent.runtime.envoy import DRAIN_STIMULUS
from dask_agent.runtime.line import Refused
from dask_agent.runtime.reach import Reached
from dask_agent.runtime.walltime import Walltime

_WARNED = ["dask-agent", "warned"]  # scheduler metadata: workers that will not be staying
_FOR_OTHERS_TO_BE_WARNED = 0.25
_FOR_CLIENTS_TO_FETCH = 0.5
_BETWEEN_LOOKS_FOR_A_PEER = (1.0, 3.0)


@dataclass
class Leaver:
    """The mode says what happens when there is no peer to take over.

    stop: leave at once. lifetime: finish the running tasks, then leave. warning: work on, and
    look again. idle: stay, unless nothing would be lost.
    """

    slot: int
    mode: str
    seconds: float
    look_at: float = 0.0
    deadline: float | None = None  # None while it still takes tasks
    quiet_since: float | None = None
    actors: set[str] = field(default_factory=set)
    was_at_risk: set[Any] = field(default_factory=set)
    announced: bool = False


class Drain:
    def __init__(self, reached: Reached, channel: Channel, walltime: Walltime) -> None:
        self.reached, self.channel, self.walltime = reached, channel, walltime
        self.ask = reached.line.ask
        self.leavers: dict[str, Leaver] = {}
        self.wake = asyncio.Event()
        self.copying: asyncio.Future[Any] | None = None
        self.copying_between: tuple[set[str], set[str]] = set(), set()

    def add(self, workers: dict[str, int], mode: str, seconds: float) -> None:
        for address, slot in workers.items():
            leaver = self.leavers.setdefault(address, Leaver(slot, mode, seconds))
            leaver.mode, leaver.seconds = mode, seconds
            if mode in ("stop", "lifetime"):
                self._pause(leaver)
        self.wake.set()

    def note_progress(self, slot: int, actors: list[str], quiet: bool) -> None:
        for leaver in self.leavers.values():
            if leaver.slot == slot:
                leaver.actors = set(actors)
                leaver.quiet_since = time.monotonic() if quiet else None
        self.wake.set()

    def _pause(self, leaver: Leaver) -> None:
        seconds = leaver.seconds
        if leaver.mode == "warning":
            seconds = min(seconds, self.walltime.seconds_left())
        leaver.deadline, leaver.quiet_since = time.monotonic() + seconds, None
        self.channel.send("leave", to=f"worker-{leaver.slot}")

    def _resume(self, address: str, leaver: Leaver) -> None:
        self.channel.send("stay", to=f"worker-{leaver.slot}")
        leaver.deadline = None
        leaver.look_at = time.monotonic() + random.uniform(*_BETWEEN_LOOKS_FOR_A_PEER)
        if leaver.mode == "idle":
            del self.leavers[address]
            self.channel.send("stayed", slot=leaver.slot)

    async def run(self) -> None:
        while True:
            self.wake.clear()
            began = time.monotonic()
            if self.leavers:
                with suppress(Refused):  # a worker went away between two questions
                    await self._step()
            # With many keys each look is work for the scheduler, so leave it most of the time.
            now = time.monotonic()
            soonest = now + max(0.05, 10 * (now - began))
            times = [
                max(soonest, one.look_at) if one.deadline is None else min(soonest, one.deadline)
                for one in self.leavers.values()
            ]
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    self.wake.wait(), max(0.01, min(times) - now) if times else None
                )

    async def _step(self) -> None:
        leavers = dict(self.leavers)  # more may be added while we wait for answers
        present = await self.ask("ncores", workers=list(leavers))
        for address in leavers.keys() - present.keys():
            del self.leavers[address]
            self.channel.send("drained", slot=leavers.pop(address).slot, tally={"cut_off": 1})
        taking_tasks = set(await self.ask("ncores_running"))
        running = taking_tasks - self._going()
        peers = running or await self._short_of_room()
        staying = await self._staying(peers)
        at_risk: dict[str, set[Any]] = {}
        for address, leaver in leavers.items():
            if leaver.deadline is None and leaver.look_at > time.monotonic():
                continue
            if leaver.mode == "warning" and not staying:
                self._resume(address, leaver)
                continue
            # Once the scheduler knows that it is leaving, no other agent will count on its copies.
            settled = leaver.quiet_since is not None and address not in taking_tasks
            keys = await self._keys_at_risk(address, peers)
            leaver.was_at_risk |= keys
            movable = {key for key in keys if str(key) not in leaver.actors}
            cannot_hand_over = not staying or leaver.actors or _overdue(leaver)
            if leaver.mode == "idle" and keys and cannot_hand_over:
                self._resume(address, leaver)
            elif leaver.deadline is None:
                self._pause(leaver)
                self.wake.set()
            elif (settled and not movable) or _overdue(leaver) or (not peers and _gives_up(leaver)):
                await self._remove(address, leaver, keys, recheck=bool(running and not settled))
            else:
                at_risk[address] = movable
        if at_risk and running:
            self._copy(at_risk, running)

    def _going(self) -> set[str]:
        return {a for a, one in self.leavers.items() if one.deadline or one.mode == "idle"}

    async def _short_of_room(self) -> set[str]:
        """Peers that have paused, and may take data once they have spilled."""
        if not set(await self.ask("ncores")) - self._going():
            return set()
        workers = (await self.ask("identity"))["workers"]
        usable = {a for a, worker in workers.items() if worker["status"] in ("paused", "running")}
        return usable - self._going()

    async def _staying(self, peers: set[str]) -> set[str]:
        """A warning reaches all tasks of a job, which must not take each other for staying."""
        warned = {a: one for a, one in self.leavers.items() if one.mode == "warning"}
        if not warned:
            return peers
        for address, leaver in warned.items():
            if not leaver.announced:
                leaver.announced = True
                leaver.look_at = time.monotonic() + _FOR_OTHERS_TO_BE_WARNED
                until = time.time() + min(leaver.seconds, self.walltime.seconds_left() + 60)
                await self.ask("set_metadata", keys=[*_WARNED, address], value=until)
        others = await self.ask("get_metadata", keys=_WARNED, default={})
        return {a for a in peers if others.get(a, 0) < time.time()} - warned.keys()

    async def _keys_at_risk(self, address: str, peers: set[str]) -> set[Any]:
        keys = (await self.ask("has_what", workers=[address]))[address]
        holders = await self.ask("who_has", keys=keys) if keys else {}
        safe = peers - self._going() - {address}
        return {key for key, who in holders.items() if who and safe.isdisjoint(who)}

    def _copy(self, at_risk: dict[str, set[Any]], running: set[str]) -> None:
        """Start a round of copying, unless one is under way between the same workers."""
        sources, destinations = self.copying_between
        unchanged = at_risk.keys() <= sources and destinations <= running
        if unchanged and self.copying and not (self.copying.done() and any(at_risk.values())):
            return
        # This also stops the scheduler from counting on a worker too stuck to say it is leaving.
        calls = [self._call("retire_workers", workers=list(at_risk), remove=False)]
        for address, keys in at_risk.items():
            if keys and self.leavers[address].actors:  # Dask retires nothing from beside an actor
                calls.append(self._call("replicate", keys=list(keys), n=1, delete=False))
        self.copying, self.copying_between = asyncio.gather(*calls), (set(at_risk), running)

    async def _call(self, op: str, **fields: Any) -> None:
        """Errors are ignored, since what a request achieved is looked up afterwards."""
        with suppress(Exception):
            async with self.reached.own_connection() as call:
                await getattr(call, op)(stimulus_id=DRAIN_STIMULUS, **fields)
        await asyncio.sleep(0.01)
        self.wake.set()

    async def _remove(self, address: str, leaver: Leaver, at_risk: set[Any], recheck: bool) -> None:
        if recheck and not at_risk:
            # The scheduler may drop a peer's copy of a running task's input at any moment.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._call("retire_workers", workers=[address]), 0.1)
        # `expected` keeps unfinished tasks from being counted as suspicious.
        await self.ask("unregister", address=address, expected=True, stimulus_id=DRAIN_STIMULUS)
        record = await self.reached.line.removal_record(address)
        lost = set(map(str, record.get("lost-computed-tasks", at_risk)))
        tally = {
            "moved": len(leaver.was_at_risk - at_risk),
            "results": len(lost - leaver.actors),
            "scattered": len(record.get("lost-scattered-tasks", ())),
            "actors": len(leaver.actors),
            "tasks": len(record.get("processing-tasks", ())),
        }
        del self.leavers[address]
        self.channel.send("drained", slot=leaver.slot, tally=tally)


def _overdue(leaver: Leaver) -> bool:
    return time.monotonic() >= (leaver.deadline or math.inf)


def _gives_up(leaver: Leaver) -> bool:
    """With nowhere to put results, is there still a reason to wait?"""
    waited = time.monotonic() - (leaver.quiet_since or math.inf)
    return leaver.mode == "stop" or (leaver.mode == "lifetime" and waited > _FOR_CLIENTS_TO_FETCH)
