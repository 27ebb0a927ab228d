"""Each worker's own part of a plan: its name, cards, resources and addresses."""

from collections import Counter

from dask_agent.config.layers import RESOURCES
from dask_agent.detect.gpus import MASK, ROCR_MASK, Gpu, pinning
from dask_agent.detect.task import Task
from dask_agent.exits import BadInput
from dask_agent.log import count
from dask_agent.plan import network, resources
from dask_agent.plan.facts import Facts
from dask_agent.plan.layout import Layout
from dask_agent.plan.model import CUDA_CLASS, Flags, Share, WorkerPlan


def plan_workers(
    flags: Flags, facts: Facts, share: Share, layout: Layout, notes: list[str]
) -> list[WorkerPlan]:
    host, number = facts.host, layout.workers.value
    configured = facts.config.entries(RESOURCES)
    erased = {name for name, value in configured.items() if value is None}
    chosen = resources.offered(configured) | resources.parse_resources(flags.get("resources", ""))
    _check_gpu_resource(chosen, len(layout.gpus[0]), share, notes)
    memory = layout.memory_limit.value or share.memory.value // number
    sharers = Counter(layout.gpus)

    workers = []
    names = _names(flags, facts.task, host.name, number)
    networks = network.worker_networks(flags, host, number)
    for name, gpus, keywords in zip(names, layout.gpus, networks, strict=True):
        offers = resources.built_in(layout.cores, memory, gpus, sharers[gpus])
        near = {cpu for gpu in gpus for cpu in gpu.cpus}.intersection(host.affinity)
        worker = WorkerPlan(
            name=name,
            cls=layout.cls.value,
            nthreads=layout.nthreads.value,
            memory_limit=layout.memory_limit.value,
            gpus=gpus,
            affinity=tuple(sorted(near)) or host.affinity,
            resources={key: offers[key] for key in offers if key not in erased} | chosen,
            env=_masks(gpus, share, layout.cls.value),
            network=keywords,
        )
        workers.append(worker)
    return workers


def _check_gpu_resource(
    chosen: dict[str, float], cards: int, share: Share, notes: list[str]
) -> None:
    """A worker whose cards we choose must not offer more than those."""
    offered = chosen.get("GPU", 0)
    if cards and offered > cards:
        raise BadInput(
            f"the resource GPU is {offered:g}, but each worker has {count(cards, 'card')}; pass "
            f"--gpus-per-worker {offered:g} for more, or give the resource another name"
        )
    if offered and not cards and share.found.are_anothers:
        del chosen["GPU"]
        notes.append(f"the resource GPU={offered:g} is not offered, since this task has no card")


def _masks(gpus: tuple[Gpu, ...], share: Share, cls: str) -> dict[str, str]:
    if not gpus:
        return {MASK: "", ROCR_MASK: ""} if share.found.are_anothers else {}
    if cls == CUDA_CLASS and len(gpus) == 1 and not gpus[0].is_slice:
        # As under `dask cuda worker`: NVLink and CUDA IPC reach only cards that are in sight.
        cards = [gpu for gpu in share.found.gpus if not gpu.is_slice]
        own = cards.index(gpus[0])
        return pinning(cards[own:] + cards[:own])
    return pinning(gpus)


def _names(flags: Flags, task: Task, hostname: str, workers: int) -> list[str | None]:
    name = flags.get("name")
    if name and task.element:
        name = f"{name}-{task.element}"
    elif not name and task.launched and (task.job or task.step):
        # Task ids may start again with each blaunch.
        launch = task.step or hostname.split(".")[0]
        name = "-".join(filter(None, (task.platform, task.job, task.element, launch)))
    if not name:
        return [None] * workers
    is_only_task = task.size == 1 and task.knows_size
    if is_only_task and workers == 1:
        return [name]
    if is_only_task or flags.get("nworkers", "").isdigit():  # every task starts as many
        return [f"{name}-{task.rank * workers + index}" for index in range(workers)]
    if workers == 1:
        return [f"{name}-{task.rank}"]
    return [f"{name}-{task.rank}-{index}" for index in range(workers)]
