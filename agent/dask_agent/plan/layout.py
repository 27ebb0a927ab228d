"""How many workers of which class, and what each gets."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

from dask.utils import format_bytes

from dask_agent.config.settings import checked
from dask_agent.detect.gpus import Gpu
from dask_agent.detect.host import Sourced
from dask_agent.detect.task import Task
from dask_agent.exits import BadInput, GpuUnusable, count
from dask_agent.plan import sizes
from dask_agent.plan.model import CUDA_CLASS, CUDA_OPTIONS, DEFAULT_CLASS
from dask_agent.plan.share import Share

Flags = Mapping[str, Any]


class Layout(NamedTuple):
    cls: Sourced[str]
    workers: Sourced[int]
    nthreads: Sourced[int]
    memory_limit: Sourced[int]
    cpus: int  # of each worker
    gpus: list[Gpu | None]


def names_cuda_class(flags: Flags) -> bool:
    return str(flags.get("worker_class")).endswith(".CUDAWorker")


def gpu_only_flag(flags: Flags) -> str | None:
    if names_cuda_class(flags):
        return f"--worker-class {flags['worker_class']}"
    given = (name for name in CUDA_OPTIONS if flags.get(name) not in (None, False))
    return next(("--" + name.replace("_", "-") for name in given), None)


def lay_out(flags: Flags, share: Share, spread: bool, notes: list[str]) -> Layout:
    """With `spread`, CPUs are divided among several workers unless flags say otherwise."""
    cpus, gpus = share.cpus.value, share.found.gpus
    stock_layout = "nworkers" in flags or not flags.get("nanny", True)
    if "worker_class" in flags and not (flags.get("cuda_command") or gpu_only_flag(flags)):
        stock_layout = True
    cls = _worker_class(flags, bool(gpus), stock_layout, notes)
    spread = spread and not gpus and not stock_layout and "nthreads" not in flags

    if flags.get("nworkers") == "auto" or spread:
        workers = Sourced(sizes.workers_for(cpus), f"balanced over {count(cpus, 'CPU')}")
    elif "nworkers" in flags:
        number = checked("--nworkers", lambda value: sizes.workers(value, cpus), flags["nworkers"])
        workers = Sourced(number, "--nworkers")
    elif gpus and not stock_layout:
        workers = Sourced(len(gpus), "one for each GPU")
    else:
        workers = Sourced(1, "the default")
    if not flags.get("nanny", True) and (workers.value > 1 or cls.value == CUDA_CLASS):
        other = "--nworkers above 1" if workers.value > 1 else gpu_only_flag(flags)
        raise BadInput(f"--no-nanny cannot be used with {other}; drop one of them")
    if workers.value < len(gpus):
        notes.append(f"only {workers.value} of {len(gpus)} GPUs get a worker; raise --nworkers")

    cpus_each = max(1, cpus // workers.value)
    asked = checked("--nthreads", sizes.threads, flags.get("nthreads", 0))
    if asked and flags.get("nworkers") != "auto":
        nthreads = Sourced(max(1, int(asked)), "--nthreads")
        if nthreads.value != asked:
            notes.append(f"--nthreads {flags['nthreads']} is rounded to {nthreads.value}")
    elif cls.value == CUDA_CLASS:
        nthreads = Sourced(1, "dask-cuda's default")
    else:
        nthreads = Sourced(cpus_each, "the CPUs, divided among the workers")

    part = 1 / workers.value if gpus else min(1 / workers.value, nthreads.value / cpus)
    memory_limit = _memory_limit(flags, share.memory.value, workers.value, part, notes)
    placed = [gpus[index % len(gpus)] if gpus else None for index in range(workers.value)]
    return Layout(cls, workers, nthreads, memory_limit, cpus_each, placed)


def _worker_class(
    flags: Flags, has_gpus: bool, stock_layout: bool, notes: list[str]
) -> Sourced[str]:
    needs_cuda = gpu_only_flag(flags)
    if has_gpus and (needs_cuda or not stock_layout):
        if find_spec("dask_cuda"):
            return Sourced(CUDA_CLASS, "there are GPUs, and dask-cuda is installed")
        if needs_cuda:
            raise GpuUnusable(f"{needs_cuda} needs dask-cuda; install dask-agent's 'cuda' extra")
        notes.append("dask-cuda is not installed, so each GPU gets an ordinary worker pinned to it")
    if "worker_class" in flags and not names_cuda_class(flags):
        return Sourced(flags["worker_class"], "--worker-class")
    return Sourced(DEFAULT_CLASS, "the default")


def _memory_limit(
    flags: Flags, total: int, workers: int, part: float, notes: list[str]
) -> Sourced[int]:
    asked = flags.get("memory_limit", "auto")
    if asked == "auto":
        return Sourced(int(total * part), "the memory, in proportion")
    limit = checked("--memory-limit", lambda value: sizes.memory(value, total), asked)
    most = total // workers
    # ECS rounds a limit under 1 GiB down to 0GB, which Dask would read as no limit.
    if limit > most or (limit == 0 and re.search("[a-zA-Z]", str(asked))):
        notes.append(
            f"--memory-limit {asked} is brought to {format_bytes(most)}: "
            f"there are {format_bytes(total)} for {count(workers, 'worker')}"
        )
        return Sourced(most, "--memory-limit, capped to fit")
    return Sourced(limit, "--memory-limit")


def worker_names(flags: Flags, task: Task, hostname: str, workers: int) -> list[str | None]:
    name = flags.get("name")
    if name and task.element:
        name = f"{name}-{task.element}"
    elif not name and task.launched and (task.job or task.step):
        # Task ids may start again with each blaunch.
        launch = task.step or hostname.split(".")[0]
        name = "-".join(filter(None, (task.platform, task.job, task.element, launch)))
    if not name:
        return [None] * workers
    if task.size == 1 and workers == 1:
        return [name]
    if task.size == 1 or str(flags.get("nworkers")).isdigit():  # every task starts as many
        return [f"{name}-{task.rank * workers + index}" for index in range(workers)]
    if workers == 1:
        return [f"{name}-{task.rank}"]
    return [f"{name}-{task.rank}-{index}" for index in range(workers)]
