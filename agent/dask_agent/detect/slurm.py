"""Slurm: a step's task, or the batch script itself."""

from dask_agent.detect.host import Host, Sourced, whole_number
from dask_agent.detect.task import Task, counted


def refine(task: Task, host: Host) -> Task:
    env = host.environ
    task = task._replace(
        hosts=host.number("SLURM_JOB_NUM_NODES") or 1,
        host_memory=_memory(task, host),
        host_gpus=host.number("SLURM_GPUS_ON_NODE"),
        ends=host.number("SLURM_JOB_END_TIME"),
    )
    if not _in_step(host):
        return task
    local_rank = host.number("SLURM_LOCALID") or 0
    requeued = host.number("SLURM_RESTART_COUNT")
    per_task = env.get("SLURM_TRES_PER_TASK", "")
    return task._replace(
        launched=True,
        step=env["SLURM_STEP_ID"] + (f"r{requeued}" if requeued else ""),
        rank=host.number("SLURM_PROCID") or 0,
        size=host.number("SLURM_STEP_NUM_TASKS") or host.number("SLURM_NTASKS") or 1,
        local_rank=local_rank,
        local_size=max(_tasks_on_node(host), local_rank + 1),
        task_cpus=counted(host, "SLURM_CPUS_PER_TASK"),
        gpus_are_split="SLURM_GPUS_PER_TASK" in env or "gpu" in per_task,
    )


def _in_step(host: Host) -> bool:
    """A job submitted from within a step inherits that step's variables."""
    step = host.number("SLURM_STEP_ID")
    if step is None or step >= 0xFFFFFFF0:  # the batch, extern and interactive pseudo-steps
        return False
    for ancestor in host.ancestors:
        if ancestor.name == "slurmstepd":
            return ".batch]" not in ancestor.command
    ranks, listed = host.environ.get("SLURM_GTIDS"), _listed_on_node(host)
    if ranks and listed and len(ranks.split(",")) != listed:
        return False
    sizes = {host.number("SLURM_STEP_NUM_TASKS"), host.number("SLURM_NTASKS")}
    return len(sizes - {None}) < 2


def _tasks_on_node(host: Host) -> int:
    ranks = host.environ.get("SLURM_GTIDS")
    return len(ranks.split(",")) if ranks else _listed_on_node(host) or 1


def _listed_on_node(host: Host) -> int | None:
    """This node's entry in a list such as `2(x3),1`."""
    node = host.number("SLURM_NODEID") or 0
    for entry in host.environ.get("SLURM_STEP_TASKS_PER_NODE", "").split(","):
        tasks, _, repeats = entry.removesuffix(")").partition("(x")
        node -= whole_number(repeats) or 1
        if node < 0:
            return whole_number(tasks)
    return None


def _memory(task: Task, host: Host) -> Sourced[int] | None:
    if host.rss_limit:
        return None  # Slurm sets it for this very job; the variables may be an outer job's
    per_cpu = counted(host, "SLURM_MEM_PER_CPU", (task.host_cpus or Sourced(1, "")).value << 20)
    return counted(host, "SLURM_MEM_PER_NODE", 1 << 20) or per_cpu
