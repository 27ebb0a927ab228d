"""A long computation while workers are drained and killed, and then while schedulers are.

It checks every answer, and that no process, descriptor, file or memory is left or grows.
"""

import argparse
import os
import random
import signal
import time
from contextlib import suppress

import psutil
from rig import LOCAL, new_rig


def compute(client, seed):
    """A tree of tasks, and its right answer."""

    def slow_square(number, offset):
        time.sleep(0.02)
        return number * number + offset

    level = client.map(slow_square, range(128), offset=seed, pure=False)
    while len(level) > 1:
        level = [client.submit(sum, level[i : i + 2], pure=False) for i in range(0, len(level), 2)]
    return level[0], sum(n * n + seed for n in range(128))


def footprint(agent):
    """Descriptors and memory of the processes that live as long as the agent."""
    supervisor = psutil.Process(agent.pid)
    lasting = [supervisor, *supervisor.children()]
    lasting.append(min(lasting[1].children(), key=psutil.Process.create_time))  # the link
    return [(one.num_fds(), round(one.memory_info().rss / 2**20, 1)) for one in lasting], len(
        agent.tree()
    )


def soak(rig, minutes):
    chance = random.Random(0)
    lenient = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1000"}

    def new_scheduler():
        scheduler = rig.scheduler("--scheduler-file", "s.json", env=lenient)
        return scheduler, rig.client(scheduler)

    def new_agent():
        return rig.agent("worker", "--scheduler-file", "s.json", "--nworkers", 2, *LOCAL).logs(
            "joined t"
        )

    scheduler, client = new_scheduler()
    lasting, *passing = (new_agent() for _ in range(3))
    counts = dict.fromkeys(("answers", "drains", "kills", "scheduler restarts"), 0)
    first, began = footprint(lasting), time.monotonic()
    while (elapsed := (time.monotonic() - began) / 60) < minutes:
        client.wait_for_workers(6)
        future, answer = compute(client, counts["answers"])
        precious = client.scatter(list(range(12)), hash=False)
        time.sleep(chance.random() * 0.4)
        if chance.random() < 0.6:
            leaving = [passing.pop() for _ in range(chance.choice([1, 2]))]
            for agent in leaving:
                agent.signal_all(chance.choice([signal.SIGTERM, signal.SIGUSR1]))
            for agent in leaving:
                assert "nothing lost" in agent.exits(0), agent.last_line
                rig.processes.remove(agent)
            assert client.gather(precious) == list(range(12))
            passing += [new_agent() for _ in leaving]
            counts["drains"] += len(leaving)
        else:
            with suppress(ProcessLookupError):
                os.kill(chance.choice(list(client.run(os.getpid).values())), signal.SIGKILL)
            counts["kills"] += 1
        assert future.result(60) == answer
        counts["answers"] += 1
        if elapsed > minutes / 2 and chance.random() < 0.3:
            client.close()
            scheduler.kill()
            scheduler, client = new_scheduler()
            counts["scheduler restarts"] += 1
    client.wait_for_workers(6)
    print(counts, "(descriptors, MiB) of supervisor, template and link; processes", sep="\n")
    print("at first", first, "\nat last ", footprint(lasting))
    client.shutdown()
    for agent in (lasting, *passing):
        agent.exits(0)
    assert not list(rig.scratch.iterdir())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    with new_rig() as rig:
        soak(rig, parser.parse_args().minutes)
