"""How many workers of which class, and what each gets."""

import re
from typing import NamedTuple

from dask.utils import format_bytes

from dask_agent.config.settings import checked
from dask_agent.detect.gpus import NVIDIA, Gpu
from dask_agent.detect.host import Sourced
from dask_agent.detect.task import Task
from dask_agent.exits import BadInput, GpuUnusable
from dask_agent.log import count
from dask_agent.plan import sizes
from dask_agent.plan.cards import dask_cuda_flag, names_cuda_class
from dask_agent.plan.facts import Facts
from dask_agent.plan.model import CUDA_CLASS, DEFAULT_CLASS, Flags, Request, Share

_MOST_MEMORY_KEPT = 4 << 30  # on a host


class Layout(NamedTuple):
    cls: Sourced[str]
    workers: Sourced[int]
    nthreads: Sourced[int]
    memory_limit: Sourced[int]
    cpus: int  # of each worker
    cores: int  # what each offers as CORES
    gpus: list[tuple[Gpu, ...]]  # of each worker
    memory_kept: int = 0  # for the scheduler and the command of a `run`


def lay_out(request: Request, facts: Facts, share: Share, notes: list[str]) -> Layout:
    flags, cpus, gpus = request.flags, share.cpus.value, share.found.gpus
    groups = _gpu_groups(gpus, facts.settings.gpus_per_worker)
    cls = _worker_class(flags, facts, gpus, notes)
    workers = _worker_count(request, facts, cpus, len(groups))
    if not flags.get("nanny", True) and (workers.value > 1 or cls.value == CUDA_CLASS):
        other = "--nworkers above 1" if workers.value > 1 else dask_cuda_flag(flags)
        raise BadInput(f"--no-nanny cannot be used with {other}; drop one of them")
    placed = [groups[index % len(groups)] if groups else () for index in range(workers.value)]
    if (used := sum(map(len, set(placed)))) < len(gpus):
        flag = "--nworkers" if workers.value < len(groups) else "--gpus-per-worker"
        notes.append(f"only {used} of {len(gpus)} GPUs get a worker; change {flag}")

    cores = cpus_each = max(1, cpus // workers.value)
    asked = checked("--nthreads", sizes.threads, flags.get("nthreads", 0))
    if asked and flags.get("nworkers") != "auto":
        cores = max(1, int(asked))
        nthreads = Sourced(cores, "--nthreads")
        if nthreads.value != asked:
            notes.append(f"--nthreads {flags['nthreads']} is rounded to {nthreads.value}")
    elif cls.value == CUDA_CLASS:
        nthreads = Sourced(1, "dask-cuda's default")
    else:
        nthreads = Sourced(cpus_each, "the CPUs, divided among the workers")

    part = 1 / workers.value if gpus else min(1 / workers.value, nthreads.value / cpus)
    kept = _memory_kept(request, facts.task, share.memory.value)
    memory_limit = _memory_limit(flags, share.memory.value - kept, workers.value, part, notes)
    return Layout(cls, workers, nthreads, memory_limit, cpus_each, cores, placed, kept)


def _memory_kept(request: Request, task: Task, share: int) -> int:
    """Every task on the first host of a `run` gives its part, unless the user chose the limit."""
    is_on_first_host = task.rank == task.local_rank
    if task.platform == "slurm":  # whose ranks may go round the hosts
        is_on_first_host = request.environ.get("SLURM_NODEID", "0") == "0"
    is_ours_to_choose = request.flags.get("memory_limit", "auto") == "auto"
    if request.role == "run" and is_on_first_host and is_ours_to_choose:
        return min(share // 5, _MOST_MEMORY_KEPT // task.local_size)
    return 0


def _gpu_groups(gpus: tuple[Gpu, ...], size: int) -> list[tuple[Gpu, ...]]:
    """The cards that go to one worker together."""
    if size > 1 and any(gpu.is_slice for gpu in gpus):
        raise GpuUnusable(f"--gpus-per-worker {size} needs whole cards, and these are MIG slices")
    if 0 < len(gpus) < size:
        raise GpuUnusable(
            f"--gpus-per-worker is {size}, but this task has {count(len(gpus), 'GPU')}; "
            "lower it, or give each task more"
        )
    return [gpus[first : first + size] for first in range(0, len(gpus) - size + 1, size)]


def _keeps_dasks_layout(flags: Flags) -> bool:
    """Whether flags ask for the workers of `dask worker`, and not for one a GPU."""
    if "nworkers" in flags or not flags.get("nanny", True):
        return True
    return "worker_class" in flags and not (flags.get("cuda_command") or dask_cuda_flag(flags))


def _worker_count(request: Request, facts: Facts, cpus: int, gpu_groups: int) -> Sourced[int]:
    flags = request.flags
    balanced = Sourced(sizes.workers_for(cpus), f"balanced over {count(cpus, 'CPU')}")
    if flags.get("nworkers") == "auto":
        return balanced
    if "nworkers" in flags:
        number = checked("--nworkers", lambda value: sizes.workers(value, cpus), flags["nworkers"])
        return Sourced(number, "--nworkers")
    if not _keeps_dasks_layout(flags):
        if gpu_groups:
            each = facts.settings.gpus_per_worker
            return Sourced(gpu_groups, "one for each " + ("GPU" if each == 1 else f"{each} GPUs"))
        if request.role == "run" and not facts.task.launched and "nthreads" not in flags:
            return balanced  # as LocalCluster would
    return Sourced(1, "the default")


def _worker_class(
    flags: Flags, facts: Facts, gpus: tuple[Gpu, ...], notes: list[str]
) -> Sourced[str]:
    needs_cuda = dask_cuda_flag(flags)
    is_nvidia = any(gpu.vendor == NVIDIA for gpu in gpus)
    if needs_cuda and not is_nvidia:
        raise GpuUnusable(f"{needs_cuda} needs an NVIDIA GPU, and these are AMD's; drop it")
    if needs_cuda and not facts.has_dask_cuda:
        raise GpuUnusable(f"{needs_cuda} needs dask-cuda; install dask-agent's 'cuda' extra")
    # dask-cuda looks after one card a worker.
    one_each = facts.settings.gpus_per_worker == 1 and not _keeps_dasks_layout(flags)
    if needs_cuda or (is_nvidia and one_each):
        if facts.has_dask_cuda:
            return Sourced(CUDA_CLASS, "there are GPUs, and dask-cuda is installed")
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
