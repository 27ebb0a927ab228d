"""Where users really start: a real script, a cold node, a task a core. Interleaved with Dask's own.

Run it alone, from an environment that has xarray, pandas, pyarrow and bokeh, and dask-agent not as
an editable install. The cold rows need root, gcc and libfuse 3; the task rows need Open MPI.
"""

import argparse
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from rig import OURS, STOCK, medians, new_rig, row

HERE = Path(__file__).parent
MPIRUN = [
    *("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"),
    *("--mca", "oob_tcp_if_include", "lo"),
]


def pss_mib(processes):
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def short_job(program, *flags):
    command = ["python", HERE / "short_job.py"]
    if program is STOCK:
        return [*command, "--local"]
    return ["dask-agent", "run", "--nworkers", 8, "--nthreads", 1, *flags, "--", *command]


def script(rig, program, options):
    command = short_job(program)
    seconds = rig.timed(*command)
    # Reading memory slows the job, so it has a run of its own.
    process, peak = rig.start(*command), 0
    while process.alive:
        peak = max(peak, pss_mib(process.tree()))
        time.sleep(0.05)
    assert process.popen.returncode == 0, process.log
    rig.processes.remove(process)
    return {"launch to exit (s)": seconds, "peak PSS (MiB)": peak}


def script_without_tls(rig, program, options):
    """As a LocalCluster has none."""
    return {"launch to exit (s)": rig.timed(*short_job(program, "--no-tls"))}


def on_a_cold_node(rig, latency_ms, *more_folders):
    """A command prefix that puts Python and its packages on a new mount of the slow file system."""
    slow_fs, log = rig.folder / "slow_fs", rig.folder / "requests"
    if not slow_fs.exists():
        build = ["gcc", "-O2", "-I/usr/include/fuse3", HERE / "slow_fs.c", "-lfuse3"]
        subprocess.run([*build, "-o", slow_fs], check=True)
    log.write_text("")
    mounts = [
        shlex.join(map(str, [slow_fs, folder, round(latency_ms * 1000), log]))
        for folder in {sys.prefix, sys.base_prefix, *more_folders}
    ]
    return ["unshare", "--mount", "sh", "-ec", "; ".join([*mounts, 'exec "$@"']), "sh"], log


def cold(count, first=False):
    """The agent's record is on the slow file system too. A `first` start has no record."""

    def measure(rig, program, options):
        cache = rig.folder / f"cache-{time.monotonic() if first else 'kept'}"
        flags = ["--nworkers", count, "--nthreads", 1]
        workers = partial(rig.workers, count=count, env={"XDG_CACHE_HOME": str(cache)})
        if program is OURS and not first and not cache.exists():
            node, _ = on_a_cold_node(rig, options.latency)
            with workers([*node, *program], *flags):
                time.sleep(5)  # the record is written once the start is over
        node, log = on_a_cold_node(rig, options.latency, *([cache] if cache.exists() else []))
        with workers([*node, *program], *flags) as process:
            requests = log.read_text()
        if options.keep_requests and program is OURS:
            Path(options.keep_requests).write_text(requests)
        return {"joined (s)": process.joined, "requests": requests.count("\n")}

    return measure


def cold_script(rig, program, options):
    cache = rig.folder / ".cache"
    if program is OURS and not cache.exists():
        node, _ = on_a_cold_node(rig, options.latency)
        rig.timed(*node, *short_job(program))
    node, log = on_a_cold_node(rig, options.latency, *([cache] if cache.exists() else []))
    seconds = rig.timed(*node, *short_job(program))
    return {"launch to exit (s)": seconds, "requests": log.read_text().count("\n")}


def tasks(*flags):
    def measure(rig, program, options):
        launch = [*MPIRUN, "-n", options.tasks, *program]
        with rig.workers(launch, "--nthreads", 1, *flags, count=options.tasks) as process:
            return {"joined (s)": process.joined, "PSS (MiB)": pss_mib(process.tree())}

    return measure


def warm(count):
    def measure(rig, program, options):
        with rig.workers(program, "--nworkers", count, "--nthreads", 1, count=count) as process:
            return {"joined (s)": process.joined}

    return measure


MEASURES = {
    "script": script,
    "script-no-tls": script_without_tls,
    "cold-1": cold(1),
    "cold-8": cold(8),
    "cold-1-first": cold(1, first=True),
    "cold-script": cold_script,
    "tasks": tasks(),
    "tasks-bare": tasks("--no-nanny", "--no-dashboard"),
    "warm-1": warm(1),
    "warm-8": warm(8),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--latency", type=float, default=1.0, help="ms a request, on a cold node")
    parser.add_argument("--tasks", type=int, default=8, help="how many mpirun starts")
    parser.add_argument("--keep-requests", metavar="FILE", help="list a cold agent's requests")
    options = parser.parse_args()
    row("Measure", "Dask", "dask-agent", "Ratio")
    row(*["---"] * 4)
    for name in options.measures or MEASURES:
        with new_rig() as rig:
            contestants = (partial(MEASURES[name], rig, one, options) for one in (STOCK, OURS))
            theirs, ours = medians(options.rounds, *contestants)
        for figure in ours:
            pair = (theirs[figure], ours[figure])
            shown = [round(value) if value >= 100 else value for value in pair]
            row(f"{name}: {figure}", *shown, f"{pair[0] / pair[1]:.2f}")


if __name__ == "__main__":
    main()
