"""A plan for people and for programs to read."""

from typing import Any

from dask_agent.log import count, one_line, table
from dask_agent.plan import labels
from dask_agent.plan.model import Plan
from dask_agent.redact import shown


def summary(plan: Plan) -> list[str]:
    """The start-up log: what was chosen, and why."""
    values = plan.values
    given = ", ".join(
        f"{name} {values[name].value} ({values[name].source})"
        for name in ("CPUs", "memory", "GPUs")
    )
    lines = [f"{values['platform'].value}: {given}"]
    if plan.workers:
        first = plan.workers[0]
        lines.append(
            f"{count(len(plan.workers), 'worker')} ({first.cls}), each with "
            f"{count(first.nthreads, 'thread')} and a memory limit of {values['memory each'].value}"
        )
    if kept := values.get("memory kept"):
        lines[-1] += f"; {kept.value} is kept {kept.source}"
    return lines + plan.notes


def as_json(plan: Plan) -> dict[str, Any]:
    variables = {name: one.value for name, one in plan.variables.items() if one.value is not None}
    return {
        "platform": plan.task.platform,
        "batch_system": plan.task.batch_system,
        "role": plan.request.role,
        "workers": [
            {
                "name": worker.name,
                "class": worker.cls,
                "nthreads": worker.nthreads,
                "memory_limit": worker.memory_limit,
                "gpu": worker.gpu.uuid if worker.gpu else None,
                "gpus": [gpu.uuid for gpu in worker.gpus],
                "resources": worker.resources,
                "env": {
                    name: shown(name, value) for name, value in (variables | worker.env).items()
                },
                "affinity": worker.affinity,
                "host": worker.network["host"],
            }
            for worker in plan.workers
        ],
        "values": {
            name: {"value": shown(name, one.value), "source": one.source}
            for name, one in (plan.values | plan.variables).items()
        },
        "notes": list(map(one_line, plan.notes)),
    }


def as_text(plan: Plan) -> str:
    rows = [[name, one.value, one.source] for name, one in plan.values.items()]
    rows += [
        [name, "(erased)" if one.value is None else shown(name, one.value), one.source]
        for name, one in plan.variables.items()
    ]
    parts = [table([["", "VALUE", "SOURCE"], *rows])]
    if plan.workers:
        workers = [
            [
                worker.name or "(left to Dask)",
                ", ".join(f"{gpu.name} {gpu.uuid}" for gpu in worker.gpus) or "none",
                labels.describe(worker.resources.items()),
            ]
            for worker in plan.workers
        ]
        parts.append(table([["WORKER", "GPU", "RESOURCES"], *workers]))
    if plan.notes:
        parts.append("\n".join(f"note: {one_line(note)}" for note in plan.notes))
    return "\n\n".join(parts)
