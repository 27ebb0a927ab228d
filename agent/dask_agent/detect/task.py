"""One task's place in a job, and what the job holds on this host."""

from typing import NamedTuple

from dask_agent.detect.host import Host, Sourced


class Task(NamedTuple):
    platform: str = "local"
    evidence: str = "no batch system's variables are set"
    batch_system: str | None = None
    is_contained: bool = False  # so that it shares no home folder, and no keys, with its cluster
    job: str = ""
    element: str = ""  # the index in an array job
    step: str = ""  # tells the launches within one job apart
    hosts: int = 1
    host_index: int = 0

    launched: bool = False  # by srun, blaunch, mpirun or the like
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # Where the launcher does not tell, the two sizes above are only the least that they can be.
    knows_size: bool = True
    knows_local_size: bool = True

    host_cpus: Sourced[int] | None = None
    holds_host: bool = False  # the job has every CPU, so no other job is here
    task_cpus: Sourced[int] | None = None
    host_memory: Sourced[int] | None = None
    rss_limit_is_per_task: bool = False

    # What the batch system says of the job's GPUs here, for when it sets no mask.
    gpu_mask: str | None = None
    host_gpus: int | None = None
    gpus_are_confined: bool = False  # whichever cards CUDA can use are the job's
    gpus_are_split: bool = False  # the batch system shows no two tasks the same card
    has_own_mask: bool = False  # something between the launcher and us changed the mask

    scratch: Sourced[str] | None = None
    grace: float = 25.0
    ends: float | None = None
    ignored_signals: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()


def counted(host: Host, variable: str, unit: int = 1) -> Sourced[int] | None:
    number = host.number(variable)
    return Sourced(number * unit, variable) if number else None


def place_in_slots(task: Task, host: Host, slots: list[str], rank: int) -> Task:
    """Place a task that was started once per slot, in the order of `slots`, by its rank."""
    mine = [index for index, name in enumerate(slots) if host.is_called(name)] or [rank]
    # Host lists can disagree on order; neighbouring ranks differ in their remainder regardless.
    in_blocks = mine[-1] - mine[0] == len(mine) - 1
    local_rank = rank % len(mine) if in_blocks or rank not in mine else mine.index(rank)
    size = max(len(slots), rank + 1)
    return task._replace(
        launched=True, rank=rank, size=size, local_rank=local_rank, local_size=len(mine)
    )
