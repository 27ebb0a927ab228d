"""Each thing that `compat` believes of Dask, tried on stock servers in this process."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from distributed import Client, Event, Scheduler, Worker, wait
from distributed.core import rpc

from dask_agent.compat import comm, values
from dask_agent.compat.scheduler import SchedulerCalls
from dask_agent.compat.worker import HookedWorker, is_name_taken

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


class Listener:
    def __init__(self):
        self.heard = []

    async def start(self, attempt):
        await attempt()
        self.heard.append("started")

    async def register(self, attempt):
        await attempt()
        self.heard.append("registered")

    async def heartbeat(self, attempt):
        self.interval = await attempt()

    def first_used(self):
        self.heard.append("used")

    async def is_blameless(self):
        self.heard.append("failed")
        return self.heard.count("failed") == 1

    def lifetime_is_over(self, restart):
        self.heard.append("expired")

    async def closing(self, cause, dasks_reason):
        self.heard.append(cause)

    def closed(self, tasks_still_run):
        pass


def cluster(test):
    """Run an async test with a scheduler, a hooked worker and a client."""

    @asynccontextmanager
    async def running(tmp_path):
        async with Scheduler(dashboard=False, local_directory=tmp_path, **LOOPBACK) as scheduler:
            hooked = HookedWorker(Worker, Listener())
            worker = hooked.build(
                scheduler_ip=scheduler.address,
                name="w",
                nthreads=1,
                local_directory=tmp_path,
                **LOOPBACK,
            )
            async with worker, Client(scheduler.address, asynchronous=True) as client:
                yield scheduler, hooked, client

    def run(tmp_path):
        async def main():
            async with running(tmp_path) as servers:
                await asyncio.wait_for(test(*servers), 60)

        asyncio.run(main())

    return run


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.01)


@cluster
async def test_the_hooks_are_called(scheduler, hooked, client):
    heard = hooked.listener.heard
    assert type(hooked.worker) is Worker and heard == ["registered", "started"]
    await hooked.worker.heartbeat()
    assert hooked.listener.interval == 0.5
    with pytest.raises(ZeroDivisionError):
        await client.submit(divmod, 1, 0, key="bad")
    assert heard[2:] == ["used", "failed", "failed"]  # it was run again, once
    assert hooked.usage()["tasks"] == hooked.tasks_run > 0 and hooked.usage()["memory"] > 1 << 20
    with pytest.raises(RuntimeError) as refusal:
        await Worker(scheduler.address, name="w", **LOOPBACK)
    assert is_name_taken(refusal.value.__cause__)


def closes_as(cause, how):
    @cluster
    async def test(scheduler, hooked, client):
        await how(scheduler, hooked, client)
        await hooked.worker.finished()
        assert hooked.listener.heard[2] == cause

    return test


test_shutdown = closes_as("shutdown", lambda s, w, c: s.close())
test_retirement = closes_as("asked", lambda s, w, c: c.retire_workers([w.address]))
test_removal = closes_as("removed", lambda s, w, c: s.remove_worker(w.address, stimulus_id="x"))
test_order = closes_as("ordered", lambda s, w, c: w.close_on_order())
test_broken_stream = closes_as("cut off", lambda s, w, c: w.worker.batched_stream.comm.close())


@cluster
async def test_pausing_and_giving_back(scheduler, hooked, client):
    gate, calls = Event(), hooked.scheduler
    task = client.submit(lambda gate: gate.wait(), gate, key="task")
    await eventually(lambda: hooked.running_keys() == {"task"})
    assert hooked.has_tasks() and list(await calls.tasks_of(hooked.address)) == ["task"]
    hooked.pause()
    hooked.give_back("task")
    await eventually(lambda: scheduler.tasks["task"].state != "processing")
    assert not await calls.running_workers() and not scheduler.tasks["task"].suspicious
    hooked.resume()
    await gate.set()
    await task
    assert await calls.running_workers() == {hooked.address}


@cluster
async def test_the_record_of_a_removal(scheduler, hooked, client):
    held = [await client.scatter(1), client.submit(abs, 2, key="result")]
    await wait(held)
    assert sorted(was_computed for *_, was_computed in hooked.describe(hooked.data)) == [
        False,
        True,
    ]
    held.append(client.submit(time.sleep, 0.5, key="running"))
    await eventually(hooked.running_keys)
    async with rpc(scheduler.address) as remote:
        calls = SchedulerCalls(remote)
        await calls.set_warned(hooked.address, 5)
        assert await calls.warned_workers(4) == {hooked.address}
        assert await calls.resource_names() == {hooked.address: set()}
        assert await calls.remove_worker(hooked.address, expected=True) == {
            "expected": True,
            "evicted": False,
            "running": ["running"],
            "tasks": 1,
            "results": 1,
            "scattered": 1,
        }
        assert not await calls.warned_workers(4)


@cluster
async def test_an_eviction_is_told_from_a_removal(scheduler, hooked, client):
    scheduler.worker_ttl = scheduler.workers[hooked.address].last_seen = 0.001
    await scheduler.check_worker_ttl()
    async with rpc(scheduler.address) as remote:
        assert (await SchedulerCalls(remote).remove_worker(hooked.address, False))["evicted"]


@cluster
async def test_a_peer_takes_small_and_large_values(scheduler, hooked, client):
    import numpy

    sent = {"small": [1, 2], ("large", 0): numpy.arange(100_000), "bytes": b"x" * 100_000}
    _held = await client.scatter(sent)
    sizes = {key: size for key, size, _ in hooked.describe(sent)}
    packed, failed = await values.pack(hooked, sizes)
    values.serve_values(hooked, lambda ticket: asyncio.sleep(0, packed))
    async with Worker(scheduler.address, memory_limit="100GB", **LOOPBACK) as peer:
        assert await values.ask_to_take(hooked, peer.address, 0, {"small": 1 << 50}) is None
        taken, unloadable = await values.ask_to_take(hooked, peer.address, 0, sizes)
        assert set(taken) == set(sent) and not unloadable and not failed
        assert all(numpy.array_equal(peer.data[key], sent[key]) for key in sent)
        assert peer.data["large", 0].flags.writeable
        assert await hooked.scheduler.add_keys(peer.address, taken)
        assert peer.address in (await hooked.scheduler.who_has(["small"]))["small"]


@pytest.mark.parametrize("blocked", [[], ["versions"], ["versions", "identity"]])
def test_a_scheduler_introduces_itself_as_far_as_it_is_allowed(tmp_path, blocked):
    async def main():
        options = {"blocked_handlers": blocked, "local_directory": tmp_path, **LOOPBACK}
        async with Scheduler(dashboard=False, **options) as scheduler:
            connection = await comm.open_comm(scheduler.address, {})
            await comm.shake_hands(connection)
            packages, identity = await comm.introduce(connection)
            await connection.close()
        assert ("distributed" in packages) == (not blocked)
        assert identity.get("id") == (None if "identity" in blocked else scheduler.id)

    asyncio.run(asyncio.wait_for(main(), 60))


@cluster
async def test_clients_are_warned(scheduler, hooked, client):
    with pytest.warns(UserWarning, match="dask-agent: take care") as caught:
        await hooked.scheduler.warn_clients("take care")
        await eventually(lambda: any("take care" in str(one.message) for one in caught))
