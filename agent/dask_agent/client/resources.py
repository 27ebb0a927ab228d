"""Asking for workers by what they have."""

from dask.utils import parse_bytes

from dask_agent.plan import labels


def requires(
    *,
    gpu: bool | str = False,
    gpu_memory: str | float | None = None,
    compute_capability: str | float | None = None,
    memory: str | float | None = None,
    cores: float | None = None,
    **others: str | float,
) -> dict[str, float]:
    """Return the resources for `Client.submit(resources=...)` or `dask.annotate(resources=...)`.

    >>> requires(gpu="A100", memory="8GB", site="lab-2")
    {'GPU': 1, 'GPU_A100': 1, 'MEMORY': 8000000000, 'SITE_LAB_2': 1}

    Asking for anything about a GPU takes the worker's GPU for the length of the task.
    `compute_capability` is a minimum. Other keywords match `--resources`, as numbers or text.
    """
    needs: dict[str, float] = {}
    if gpu or gpu_memory is not None or compute_capability is not None:
        needs["GPU"] = 1
    if isinstance(gpu, str):
        needs[labels.gpu_model(gpu)] = 1
    if gpu_memory is not None:
        needs["GPU_MEMORY"] = parse_bytes(gpu_memory)
    if compute_capability is not None:
        needs[labels.capability_needed(float(compute_capability))] = 1
    if memory is not None:
        needs["MEMORY"] = parse_bytes(memory)
    if cores is not None:
        needs["CORES"] = cores
    for name, value in others.items():
        amount = labels.amount(value)
        needs.update({labels.label(name, str(value)): 1} if amount is None else {name: amount})
    return needs
