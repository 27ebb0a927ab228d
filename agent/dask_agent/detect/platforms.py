"""Which batch system, launcher or container this task runs under."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

from dask_agent.detect import flux, gridengine, htcondor, lsf, pbs, slurm
from dask_agent.detect.gpus import MASKS
from dask_agent.detect.host import Ancestor, Host, Sourced
from dask_agent.detect.launchers import BATCH_LAUNCHERS, LAUNCHERS, Launcher
from dask_agent.detect.task import Task, counted
from dask_agent.exits import BadInput


class BatchSystem(NamedTuple):
    markers: tuple[str, ...]  # any of these is set in a job
    daemons: tuple[str, ...]
    refine: Callable[[Task, Host], Task]
    grace: float  # a little under the system's default delay between TERM and KILL
    job: str = ""
    elements: tuple[str, ...] = ()
    host_cpus: str = ""
    scratch: tuple[str, ...] = ()


BATCH_SYSTEMS = {
    # First, since it usually runs inside another.
    "flux": BatchSystem(
        markers=("FLUX_JOB_ID", "FLUX_ENCLOSING_ID"),
        daemons=BATCH_LAUNCHERS["flux"].daemons,
        refine=flux.refine,
        grace=4,
        scratch=("FLUX_JOB_TMPDIR",),
    ),
    "slurm": BatchSystem(
        markers=("SLURM_JOB_ID",),
        daemons=BATCH_LAUNCHERS["slurm"].daemons,
        refine=slurm.refine,
        grace=25,
        job="SLURM_JOB_ID",
        elements=("SLURM_ARRAY_TASK_ID",),
        host_cpus="SLURM_CPUS_ON_NODE",
        scratch=("SLURM_TMPDIR",),
    ),
    "lsf": BatchSystem(
        markers=("LSB_JOBID",),
        daemons=BATCH_LAUNCHERS["lsf"].daemons,
        refine=lsf.refine,
        grace=18,
        job="LSB_JOBID",
        elements=("LSB_JOBINDEX",),
        scratch=("LSF_JOB_TMPDIR", "__LSF_JOB_TMPDIR__"),
    ),
    "pbs": BatchSystem(
        markers=("PBS_JOBID",),
        daemons=BATCH_LAUNCHERS["pbs"].daemons,
        refine=pbs.refine,
        grace=8,
        job="PBS_JOBID",
        elements=("PBS_ARRAY_INDEX", "PBS_ARRAYID"),
        scratch=("PBS_JOBFS",),
    ),
    "sge": BatchSystem(
        markers=("NSLOTS",),
        daemons=("sge_shepherd",),
        refine=gridengine.refine,
        grace=25,
        job="JOB_ID",
        elements=("SGE_TASK_ID",),
        scratch=("TMPDIR", "TMP"),
    ),
    "htcondor": BatchSystem(
        markers=("_CONDOR_SLOT", "_CONDOR_JOB_AD", "_CONDOR_MACHINE_AD"),
        daemons=("condor_starter",),
        refine=htcondor.refine,
        grace=25,
        scratch=("_CONDOR_SCRATCH_DIR",),
    ),
}
_KNOWN: dict[str, BatchSystem | Launcher] = {**LAUNCHERS, **BATCH_SYSTEMS}
# Variable, platform, grace. Docker sets no variable and waits only 10 s.
_ORCHESTRATORS = (
    ("KUBERNETES_SERVICE_HOST", "kubernetes", 25),
    ("ECS_CONTAINER_METADATA_URI_V4", "ecs", 25),
)
CONTAINERS = ("kubernetes", "ecs", "container")


def detect_task(
    host: Host, forced: str = "auto", tasks_per_host: int | None = None, tasks: int | None = None
) -> Task:
    system, launcher = _choose(host, forced)
    task = _in_batch(host, system) if system else _outside_batch(host)
    if launcher and not (launcher == "pmi" and _pmi_is_the_batch_systems(task, host)):
        task = _under_launcher(task, host, launcher)
        if system == "pbs" and "NCPUS" in host.environ:
            task = pbs.under_launcher(task, host)
    task = task._replace(is_contained=task.platform in CONTAINERS and forced != "local")
    if forced != "auto":
        task = task._replace(evidence="agent.platform")
    if tasks_per_host:
        task = _with_tasks_per_host(task, host, tasks_per_host)
    if tasks and task.launched:
        if tasks <= task.rank and task.knows_local_size:
            raise BadInput(f"--tasks is {tasks}, but this is task {task.rank + 1}; raise it")
        task = task._replace(size=tasks, knows_size=True)
    return task


def _choose(host: Host, forced: str) -> tuple[str | None, str | None]:
    """Variables leak in from outer jobs, so those that were set nearest above us count."""
    present = [name for name, one in _KNOWN.items() if host.environ.keys() & set(one.markers)]
    if forced == "local":
        return None, None
    if forced != "auto" and forced not in present:
        marker = _KNOWN[forced].markers[0]
        raise BadInput(f"the platform is set to {forced}, but {marker} is not set; try 'auto'")

    ranks = {name: host.first_number(LAUNCHERS[name].rank) for name in present if name in LAUNCHERS}
    if forced != "pmi" and "pmi" in ranks and ranks.pop("pmi") in ranks.values():
        present.remove("pmi")  # a launcher that we know has set them

    def nearness(name: str) -> tuple[bool, float, bool]:
        daemon = _daemon(host, _KNOWN[name])
        if daemon is None:
            return name != forced, math.inf, False
        is_only_inferred = not daemon.is_named(_KNOWN[name].daemons)
        return name != forced, host.ancestors.index(daemon), is_only_inferred

    order = sorted(present, key=nearness)
    system = next((name for name in order if name in BATCH_SYSTEMS), None)
    return system, order[0] if order and order[0] in LAUNCHERS else None


def _daemon(host: Host, platform: BatchSystem | Launcher) -> Ancestor | None:
    """The process that set a platform's variables.

    A launcher's daemon need not have its usual name, since it is also the nearest that lacks them.
    That is no evidence for a batch system, whose variables job scripts often imitate.
    """
    marker = next(name for name in platform.markers if name in host.environ)
    for ancestor in host.ancestors:
        if ancestor.is_named(platform.daemons):
            return ancestor
        lacks_them = ancestor.environ and ancestor.environ.get(marker) != host.environ[marker]
        if lacks_them and isinstance(platform, Launcher):
            return ancestor
    return None


def _in_batch(host: Host, name: str) -> Task:
    system = BATCH_SYSTEMS[name]
    element = host.first_set(system.elements)
    task = Task(
        platform=name,
        evidence=next(marker for marker in system.markers if marker in host.environ),
        batch_system=name,
        job=host.environ.get(system.job, ""),
        element=element.value if element else "",
        host_cpus=counted(host, system.host_cpus),
        scratch=host.first_set(system.scratch),
        grace=system.grace,
    )
    task = system.refine(task, host)
    return task._replace(holds_host=bool(task.host_cpus and task.host_cpus.value >= host.cpus > 0))


def _outside_batch(host: Host) -> Task:
    for variable, platform, grace in _ORCHESTRATORS:
        if variable in host.environ:
            return Task(platform=platform, evidence=variable, grace=grace)
    for marker in (".dockerenv", "run/.containerenv"):
        if os.path.exists(host.root / marker):
            return Task(platform="container", evidence=f"/{marker}", grace=8)
    return Task()


def _pmi_is_the_batch_systems(task: Task, host: Host) -> bool:
    """srun and Flux serve PMI too, and say more in variables of their own."""
    rank, size = (host.first_number(one) for one in (LAUNCHERS["pmi"].rank, LAUNCHERS["pmi"].size))
    return task.launched and rank == task.rank and size in (None, task.size)


def _under_launcher(task: Task, host: Host, name: str) -> Task:
    launcher = LAUNCHERS[name]
    daemon = _daemon(host, launcher) or Ancestor("")
    launch = host.first_set(launcher.launch_id)
    # MPICH sets no variable that names the launch, but its daemons all call the same port.
    port = daemon.command.partition("--control-port ")[2].replace(":", ".")
    # Our own affinity may be one rank's part already; the daemon's is that of all ranks.
    launchers_cpus = Sourced(daemon.cpus or len(host.affinity), "the launcher's CPUs")
    return _with_ranks(task, host, name)._replace(
        platform=name,
        evidence=next(marker for marker in launcher.markers if marker in host.environ),
        launched=True,
        step=launch.value if launch else port,
        host_cpus=task.host_cpus or launchers_cpus,
        task_cpus=None,
        gpus_are_split=False,
        has_own_mask=bool(daemon.environ)
        and any(daemon.environ.get(mask) != host.environ.get(mask) for mask in MASKS),
        grace=min(task.grace, launcher.grace or math.inf),
        notes=() if task.launched else task.notes,  # those were of another launch
    )


def _with_ranks(task: Task, host: Host, name: str) -> Task:
    def number(variables: tuple[str, ...]) -> int | None:
        found = host.first_set(variables)
        if found and host.number(found.source) is None:
            raise BadInput(f"{found.source} is not a number under {name}; try --platform local")
        return host.first_number(variables)

    launcher = LAUNCHERS[name]
    rank, size = number(launcher.rank), number(launcher.size)
    local_rank, local_size = number(launcher.local_rank), number(launcher.local_size)
    host_index = number(launcher.host_index) or 0
    if rank is None:
        raise BadInput(f"{launcher.rank[0]} is not set under {name}; try --platform local")
    if size == 1:
        local_size = 1
    if not local_size:
        local_rank = 0
    elif local_rank is None:
        local_rank = rank % local_size
    elif local_rank >= local_size:
        raise BadInput(f"{launcher.local_rank[0]} is not below {launcher.local_size[0]}")
    if not size and local_size and name == "pals":
        size = local_size * len(set(pbs.node_file(host)))  # by default it fills the job's hosts
    return task._replace(
        host_index=host_index,
        rank=rank,
        size=max(size or (host_index + 1) * (local_size or 1), rank + 1),
        local_rank=local_rank,
        local_size=local_size or 1,
        knows_size=bool(size),
        knows_local_size=bool(local_size),
    )


def _with_tasks_per_host(task: Task, host: Host, tasks: int) -> Task:
    if task.platform == "lsf":
        return lsf.per_host(task, tasks)
    if task.platform == "pbs" and not task.knows_local_size:
        return pbs.per_host(task, host, tasks)
    position = task.local_rank if task.knows_local_size else task.rank
    return task._replace(local_rank=position % tasks, local_size=tasks, knows_local_size=True)
