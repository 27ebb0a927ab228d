"""Putting a plan together."""

from dataclasses import replace

from dask.utils import format_bytes

from dask_agent.config.from_flags import REQUIRE_ENCRYPTION
from dask_agent.config.layers import NAMED_MAPS, PRE_SPAWN, Config, split_key
from dask_agent.detect.gpus import NVIDIA
from dask_agent.detect.host import Sourced
from dask_agent.detect.task import Task
from dask_agent.exits import BadInput, GpuUnusable
from dask_agent.plan import environment
from dask_agent.plan.cards import reason_to_need_gpu
from dask_agent.plan.encryption import check_plain
from dask_agent.plan.facts import Facts
from dask_agent.plan.layout import lay_out
from dask_agent.plan.model import Flags, Hosting, Plan, Request, Share, WorkerPlan
from dask_agent.plan.network import worker_networks
from dask_agent.plan.notes import for_run, for_workers
from dask_agent.plan.options import worker_options
from dask_agent.plan.share import take_share
from dask_agent.plan.workers import plan_workers
from dask_agent.processes import HASH_SEED


def build_plan(request: Request, facts: Facts) -> Plan:
    flags, role = request.flags, request.role
    config, task, target = facts.config, facts.task, facts.target.value
    starts_workers = role in ("worker", "run")
    if role == "worker" and target.address:
        check_plain(target.address, config.get(REQUIRE_ENCRYPTION))
    options = worker_options(request, config) if starts_workers else {}
    if starts_workers:
        _check_place(request, facts)
    share = take_share(request, facts)
    if role == "scheduler":
        _check_scheduler_gpu(flags, facts)

    notes = [*task.notes, *share.found.warnings]
    notes += [f"dropped {key} (from {s}): it is for clients" for key, s in config.dropped.items()]
    values: dict[str, Sourced[object]] = {
        "platform": Sourced(_place(task), task.evidence),
        "scheduler": Sourced(str(target), facts.target.source),
        "CPUs": share.cpus,
        "memory": Sourced(format_bytes(share.memory.value), share.memory.source),
        "GPUs": Sourced(len(share.found.gpus), share.found.source),
    }
    workers: list[WorkerPlan] = []
    hosting = Hosting()
    # One line starts every task of a `run`, so this speaks of the first alone.
    spares_first_task = role == "run" and flags.get("nworkers") == "0"
    if spares_first_task:
        flags = flags.copy()
        del flags["nworkers"]
    if spares_first_task and task.rank == 0:
        hosting = Hosting(worker_networks(flags, facts.host, 1)[0]["host"])
        values["workers"] = Sourced(0, "--nworkers")
        if task.size == 1:
            notes.append("--nworkers 0 leaves this run with no worker, as it has no other task")
    elif starts_workers:
        layout = lay_out(request._replace(flags=flags), facts, share, notes)
        workers = plan_workers(flags, facts, share, layout, notes)
        hosting = Hosting(workers[0].network["host"])
        variables = environment.fit_threads(
            facts.variables, layout.cpus, layout.nthreads.value, notes
        )
        limit = layout.memory_limit
        values |= {
            "workers": layout.workers,
            "class": layout.cls,
            "threads each": layout.nthreads,
            "memory each": Sourced(
                format_bytes(limit.value) if limit.value else "none", limit.source
            ),
        }
        if layout.memory_kept:
            kept = format_bytes(layout.memory_kept)
            values["memory kept"] = Sourced(kept, "for the scheduler and the command")
        notes += for_workers(flags, facts)
    if not workers:
        variables = environment.fit_threads(facts.variables, share.cpus.value, 1, notes)
    if role == "run" and task.rank == 0:
        notes += for_run(facts)

    grace = task.grace if facts.settings.grace is None else facts.settings.grace
    values |= {"scratch": facts.scratch.folder, **_timeouts(flags, facts, grace)}
    _settle(config, variables, share)
    return Plan(
        request=request,
        task=task,
        settings=replace(facts.settings, grace=grace),
        nanny=flags.get("nanny", True),
        target=target,
        config=config.values,
        workers=workers,
        options=options,
        variables=variables,
        share=share,
        scratch_parent=facts.scratch.folder.value,
        values=values,
        notes=notes,
        hosting=hosting,
    )


def _check_place(request: Request, facts: Facts) -> None:
    """Refuse to guess what the launcher has not told."""
    flags, task = request.flags, facts.task
    is_sized_by_flags = "nthreads" in flags and "memory_limit" in flags and not facts.found.gpus
    missing = {}
    if not task.knows_local_size and (request.role == "run" or not is_sized_by_flags):
        missing["--tasks-per-host N"] = "on each host"
    # Only the first host's tasks decide whom the command waits for, and where to listen.
    if not task.knows_size and request.role == "run" and task.host_index == 0:
        missing["--tasks N"] = "in all"
    if missing:
        raise BadInput(
            f"the launcher that set {task.evidence} does not say how many tasks it started "
            f"{' or '.join(missing.values())}; pass {' and '.join(missing)}, "
            "or --platform local if this task is alone"
        )


def _check_scheduler_gpu(flags: Flags, facts: Facts) -> None:
    best = max((gpu.capability or 0 for gpu in facts.found.gpus), default=0)
    minimum = facts.settings.min_compute_capability
    if reason_to_need_gpu(flags, facts.settings) and 0 < best < minimum:
        raise GpuUnusable(
            f"the best GPU has compute capability {best}, below "
            f"--min-compute-capability {minimum}; use a newer one"
        )


def _place(task: Task) -> str:
    place = task.platform
    if task.batch_system not in (None, task.platform):
        place += f" in {task.batch_system}"
    if task.job:
        place += f", job {task.job}"
    if task.launched:
        place += f", task {task.rank + 1}"
        if task.knows_size:
            place += f" of {task.size}"
    return place


def _timeouts(flags: Flags, facts: Facts, grace: float) -> dict[str, Sourced[object]]:
    config, settings, task = facts.config, facts.settings, facts.task

    def shown(name: str, seconds: float, source: str = "the default") -> Sourced[object]:
        if name.replace("-", "_") in flags:
            source = f"--{name}"
        elif config.get(f"agent.{name}") is not None:
            source = config.source(f"agent.{name}")
        return Sourced(f"{seconds:g} s", source)

    return {
        "death timeout": shown("death-timeout", settings.scheduler_wait),
        "stall timeout": shown("stall-timeout", settings.stall),
        "grace": shown("grace", grace, f"the default for {task.batch_system or task.platform}"),
    }


def _settle(config: Config, variables: dict[str, Sourced[str | None]], share: Share) -> None:
    """Leave the config as the nannies and workers should see it."""
    for named_map in NAMED_MAPS:
        entries = config.get(named_map)
        for name, value in list(entries.items()):
            if value is None:
                del entries[name]
            elif value == "auto" and name in variables:
                entries[name] = variables[name].value
    if (seed := variables["PYTHONHASHSEED"].value) != HASH_SEED:
        config.get(PRE_SPAWN)["PYTHONHASHSEED"] = seed
    # The scratch folder is ours alone, so it needs no locks, which NFS may not have.
    config.put(split_key("distributed.worker.use-file-locking"), False, "dask-agent")
    has_nvidia_gpu = any(gpu.vendor == NVIDIA for gpu in share.found.gpus)
    if not has_nvidia_gpu or not share.found.all_cards_answer:
        # Dask's own NVML calls crash on a mask that hides all, a lost card or a refused query.
        config.put(split_key("distributed.diagnostics.nvml"), False, "dask-agent")
