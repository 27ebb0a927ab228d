"""This task's share of the host: the tasks on it split what the job holds, once."""

import math
from typing import NamedTuple

from dask_agent.config.settings import Settings
from dask_agent.detect import cgroups
from dask_agent.detect.gpus import MASK, Found, find_gpus
from dask_agent.detect.host import Host, Sourced
from dask_agent.detect.task import Task
from dask_agent.exits import GpuUnusable

_SYSTEM_RESERVE = 512 << 20
_NVML_TIMEOUT = 60.0
_HOW_TO_ASK = {
    "slurm": "submit with --gres=gpu:1",
    "lsf": "submit with -gpu num=1",
    "ecs": "add a GPU to the container's resourceRequirements",
    "kubernetes": "add nvidia.com/gpu to the container's limits",
    "container": "start the container with --gpus all",
}


class Share(NamedTuple):
    cpus: Sourced[int]
    memory: Sourced[int]
    found: Found
    hides_gpus: bool = False  # the host may have some, but they are not ours


def cpu_share(host: Host, task: Task) -> Sourced[int]:
    bounds = [Sourced(len(host.affinity), "CPU affinity")]
    if task.host_cpus or (task.local_size > 1 and not task.task_cpus):
        bounds.insert(0, _split(task.host_cpus or bounds[0], task))
    if task.task_cpus:
        bounds.insert(0, task.task_cpus)
    if quota := cgroups.cpu_quota(host):
        bounds.append(_split(quota, task))
    return min(bounds, key=lambda bound: bound.value)


def memory_share(host: Host, task: Task) -> Sourced[int]:
    # Dask stops a worker at 95%, which on a small machine leaves the system too little.
    usable = max(int((host.memory - _SYSTEM_RESERVE) / 0.95), host.memory * 3 // 4)
    machine = Sourced(host.memory, "the machine's memory")
    if usable < host.memory:
        machine = Sourced(usable, f"{machine.source}, less room for the system")
    rss = Sourced(host.rss_limit, "RLIMIT_RSS") if host.rss_limit else None
    bounds = (task.host_memory, cgroups.memory_limit(host), rss, machine)
    return min((_split(bound, task) for bound in bounds if bound), key=lambda bound: bound.value)


def _split(whole: Sourced[int], task: Task) -> Sourced[int]:
    if task.local_size == 1 or "/task_" in whole.source:  # a cgroup of this task alone
        return whole
    each, spare = divmod(whole.value, task.local_size)
    mine = max(1, each + (task.local_rank < spare))
    return Sourced(mine, f"{whole.source}, split among {task.local_size} tasks")


def gpu_share(
    host: Host, task: Task, settings: Settings, required: str | None
) -> tuple[Found, bool]:
    """Our GPUs, and whether to hide the rest. `required` names the flag that needs one."""
    if settings.gpus == "off":
        return Found(source="--gpus off"), False
    mask = host.environ.get(MASK, task.gpu_mask)
    given_none = mask is None and task.batch_system is not None
    if given_none:
        found = Found(source=f"the job was given no GPU ({MASK} is not set)")
    else:
        found = find_gpus(mask, min(settings.death_timeout or _NVML_TIMEOUT, settings.stall))
    if not found.gpus:
        if required:
            how = _HOW_TO_ASK.get(task.batch_system or task.platform, "ask for a host that has one")
            raise GpuUnusable(
                f"{required} needs a GPU, but {found.source}; {how}, or start a CPU worker"
            )
        return found, given_none
    # A task that sees only some of the host's GPUs shares them with as few tasks as that implies.
    visible = len(found.gpus)
    sharers = math.ceil(task.local_size * visible / max(task.host_gpus or 0, visible))
    if task.gpus_are_split or sharers == 1:
        return found, False
    mine = found.gpus[task.local_rank % sharers :: sharers]
    return found._replace(gpus=mine, source=f"{found.source}, split among {sharers} tasks"), True


def take_share(host: Host, task: Task, settings: Settings, required: str | None) -> Share:
    found, hides = gpu_share(host, task, settings, required)
    return Share(cpu_share(host, task), memory_share(host, task), found, hides)
