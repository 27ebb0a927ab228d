"""The summary of a `run`, from what a stock scheduler hears of stock workers."""

import asyncio

from distributed import Client, Scheduler, Worker

from dask_agent.scheduler.usage import JobUsage

LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}


def test_tasks_deaths_and_hints(tmp_path):
    async def main():
        async with Scheduler(**LOCAL) as scheduler:
            usage = JobUsage(scheduler)
            options = LOCAL | {"nthreads": 500, "memory_limit": "8GiB", "local_directory": tmp_path}
            async with (
                Client(scheduler.address, asynchronous=True) as client,
                Worker(scheduler.address, **options) as closing,
                Worker(scheduler.address, **options) as dying,
            ):
                await client.gather(client.map(abs, range(5)))
                for worker in (closing, dying) * 2:
                    await worker.heartbeat()
                [line] = usage.lines()
                assert "5 tasks run" in line and "of 8.0 GiB, 0 MiB spilled" in line
                assert "CPU time" not in line  # of which a moment's heartbeats know nothing
                assert usage.peak_memory > 1 << 20
                usage.began -= 60
                assert "CPU time" in usage.lines()[0]
                assert "ask for fewer CPUs" in usage.lines()[1]

                held = await client.scatter(b"x" * 5000, workers=[dying.address])
                dying.data.evict()
                await dying.heartbeat()
                assert "short of memory" in usage.lines()[1]
                del held

                await closing.close()
                dying.batched_stream.comm.abort()
                while scheduler.workers:
                    await asyncio.sleep(0.01)
                assert usage.lines()[0].endswith(", 1 death")

    asyncio.run(main())
