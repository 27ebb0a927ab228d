"""This task's share of the host: the tasks on it split what the job holds, once."""

from dask_agent.detect.cgroups import Limit
from dask_agent.detect.host import Sourced
from dask_agent.detect.task import Task
from dask_agent.plan.cards import own_gpus
from dask_agent.plan.facts import Facts
from dask_agent.plan.model import Request, Share

_SYSTEM_RESERVE = 512 << 20


def take_share(request: Request, facts: Facts) -> Share:
    return Share(_cpus(facts), _memory(facts), own_gpus(request, facts))


def _cpus(facts: Facts) -> Sourced[int]:
    task = facts.task
    affinity = Sourced(len(facts.host.affinity), "CPU affinity")
    limits = []
    if task.task_cpus:
        limits.append(Limit(task.task_cpus, shared=False))
    if task.host_cpus:
        limits.append(Limit(task.host_cpus, shared=True))
    # Where the job's CPUs are counted, the affinity may be this task's part of them already.
    limits.append(Limit(affinity, shared=not limits))
    return _tightest([*limits, *facts.cpu_limits], task)


def _memory(facts: Facts) -> Sourced[int]:
    host, task = facts.host, facts.task
    limits = [Limit(task.host_memory, shared=True)] if task.host_memory else []
    limits += facts.memory_limits
    if host.rss_limit:
        rss_limit = Sourced(host.rss_limit, "RLIMIT_RSS")
        limits.append(Limit(rss_limit, shared=not task.rss_limit_is_per_task))
    # Dask stops a worker at 95%, which on a small machine leaves the system too little.
    usable = max(int((host.memory - _SYSTEM_RESERVE) / 0.95), host.memory * 3 // 4)
    machine = Sourced(host.memory, "the machine's memory")
    if usable < host.memory:
        machine = Sourced(usable, "the machine's memory, less room for the system")
    return _tightest([*limits, Limit(machine, shared=True)], task)


def _tightest(limits: list[Limit], task: Task) -> Sourced[int]:
    return min((_our_part(limit, task) for limit in limits), key=lambda part: part.value)


def _our_part(limit: Limit, task: Task) -> Sourced[int]:
    if task.local_size == 1 or not limit.shared:
        return limit.amount
    ours, spare = divmod(limit.amount.value, task.local_size)
    if task.local_rank < spare:
        ours += 1
    return Sourced(max(1, ours), f"{limit.amount.source}, split among {task.local_size} tasks")
