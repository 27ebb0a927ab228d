"""What the benchmarks share: a scheduler, launching and timing workers, and the report."""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

from distributed import Client

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests/support"))

from harness import LOCAL, Lab, build_driver  # noqa: E402

OURS, STOCK = ["dask-agent", "worker"], ["dask", "worker"]


def arguments(description, measures):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(measures))
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


class Rig(Lab):
    def __init__(self, folder):
        super().__init__(folder)
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
            self.env.pop(name, None)
        self.head = self.scheduler()
        self.dask = Client(self.head.address)
        self.cleanups.append(self.dask.close)

    def gpus(self, count):
        return {
            "LD_LIBRARY_PATH": str(build_driver(self.folder)),
            "STANDIN_GPUS": ";".join(["gpu"] * count),
        }

    def wait_for(self, count, but=(), registered=False):
        """The time at which `count` workers are running, or registered at all."""

        async def watch(dask_scheduler):
            import asyncio

            known = dask_scheduler.workers.values() if registered else dask_scheduler.running
            while sum(one.pid not in but for one in known) != count:
                await asyncio.sleep(0.002)
            return time.monotonic()

        return self.dask.run_on_scheduler(watch)

    @contextmanager
    def workers(self, program, *flags, count=1, env=None):
        """Yields the process, with `joined`: the seconds from launch until all had joined."""
        before = self.dask.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.workers))
        process = self.start(*program, self.head.address, *LOCAL, *flags, env=env)
        try:
            process.joined = self.wait_for(before + count) - process.began
            yield process
        finally:
            process.kill()
            self.processes.remove(process)
            self.wait_for(sum(one.alive for one in self.processes) - 1, registered=True)

    def timed(self, *command, env=None, status=0):
        process = self.start(*command, env=env)
        assert process.popen.wait() == status, process.log
        seconds = time.monotonic() - process.began
        process.kill()  # the daemons of a slow file system outlive it
        self.processes.remove(process)
        return seconds


@contextmanager
def new_rig():
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder))
        try:
            yield rig
        finally:
            with redirect_stdout(None):  # the logs
                rig.close()


def medians(rounds, *contestants):
    """Run them in turn, round after round. Each returns a figure, or a dict of named figures."""
    results = [[] for _ in contestants]
    for _ in range(rounds):
        for found, contestant in zip(results, contestants, strict=True):
            figures = contestant()
            found.append(figures if isinstance(figures, dict) else {"": figures})
    return [
        {name: statistics.median(one[name] for one in found) for name in found[0]}
        for found in results
    ]


def row(*cells):
    print(
        "| "
        + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
        + " |",
        flush=True,
    )


def cpu_seconds(processes):
    """From the scheduler's statistics, which are finer than clock ticks."""
    total = 0
    for process in processes:
        for task in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
            with suppress(OSError):
                total += int(task.read_text().split()[0]) / 1e9
    return total
