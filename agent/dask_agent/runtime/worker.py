"""Building a worker in its own process."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import dask.config
from dask.multiprocessing import default_initializer
from distributed import Worker
from distributed.utils import import_term

from dask_agent.channel import Channel
from dask_agent.config.layers import CARRIERS, CLIENT_ONLY, dotted
from dask_agent.exits import Failure
from dask_agent.plan.model import CUDA_CLASS, DEFAULT_CLASS, Plan
from dask_agent.runtime import cuda, internals
from dask_agent.runtime.envoy import Duties
from dask_agent.runtime.managed import Managed
from dask_agent.runtime.reporting import reporting
from dask_agent.runtime.serving import hide_secrets_in_logs, run_loop


def options(plan: Plan, slot: int) -> dict[str, Any]:
    """The keywords of this slot's Nanny."""
    planned, shared = plan.workers[slot], dict(plan.options)
    duties = Duties(slot, plan.supervisor, plan.settings, planned)
    name = planned.name
    return shared | {
        "worker_class": partial(make_worker, shared.pop("worker_class", DEFAULT_CLASS), duties),
        "name": int(name) if name and name.isascii() and name.isdigit() else name,
        "nthreads": planned.nthreads,
        "memory_limit": planned.memory_limit,
        "resources": planned.resources,
        "local_directory": plan.scratch,
        **planned.network,
    }


def make_worker(
    class_name: str, duties: Duties, on_closed: Callable[[], None] = lambda: None, **kwargs: Any
) -> Worker:
    channel = Channel.connect(duties.supervisor, f"worker-{duties.slot}")
    with reporting(channel, "the worker cannot start"):
        hide_secrets_in_logs()
        # The nanny's start-up code has read the node's files and variables again.
        for key in list(dask.config.config):
            if dotted((key,)) in (*CLIENT_ONLY, *CARRIERS):
                del dask.config.config[key]
        internals.allow_memory(duties.planned.memory_limit)
        if gpu := duties.planned.gpu:
            os.sched_setaffinity(0, duties.planned.affinity)
            if duties.planned.cls == CUDA_CLASS:
                cuda.enter_gpu(gpu, duties.planned.affinity)
        for name in duties.settings.pre_import:
            import_module(name)
        base = _worker_class(class_name)
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        managed: Callable[..., Worker] = type(base.__name__, (Managed, base), names)
        return managed(duties=duties, channel=channel, on_closed=on_closed, **kwargs)


def _worker_class(name: str) -> type[Worker]:
    try:
        found = import_term(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise Failure(
            f"--worker-class {name} cannot be imported ({error}); check its name"
        ) from None
    if not (isinstance(found, type) and issubclass(found, Worker)):
        raise Failure(f"--worker-class {name} is not a subclass of distributed.Worker")
    return found


def run_without_nanny(plan: Plan, slot: int, address: str) -> None:
    os.environ.update(plan.workers[slot].env)
    default_initializer()
    kwargs = options(plan, slot)
    kwargs.pop("preload_nanny", None)
    kwargs["port"] = kwargs.pop("worker_port", None)

    async def serve() -> None:
        async with kwargs.pop("worker_class")(scheduler_ip=address, **kwargs) as worker:
            await worker.finished()

    run_loop(serve())
