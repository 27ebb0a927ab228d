"""Doing once, in the template, what every worker would otherwise do for itself."""

import logging
import sys
from contextlib import suppress
from importlib import import_module

import dask.config
from distributed.proctitle import enable_proctitle_on_children

from dask_agent.config.layers import NAMED_MAPS
from dask_agent.plan.model import Plan
from dask_agent.runtime import internals
from dask_agent.runtime.serving import hide_secrets_in_logs

_FOR_EVERY_LOOP = ("encodings.idna", "tornado.platform.asyncio")
_FOR_WORKERS = ("dask.multiprocessing", "distributed.counter")


def warm_up(plan: Plan) -> None:
    # Importing distributed has brought back the defaults that were erased.
    dask.config.set({name: dask.config.get(name, config=plan.config) for name in NAMED_MAPS})
    internals.allow_memory(plan.share.memory.value)
    enable_proctitle_on_children()
    hide_secrets_in_logs()
    _import(*_FOR_EVERY_LOOP)
    if plan.request.role == "run" and "logging" not in plan.config | plan.config["distributed"]:
        # The command's output is what the user came for. `client.get_worker_logs` still has all.
        for handler in logging.getLogger("distributed").handlers:
            handler.setLevel(logging.WARNING)


def warm_up_for_workers() -> None:
    """The rest, which neither the link nor the nannies should wait for."""
    routes = dask.config.get("distributed.worker.http.routes")
    _import(*_FOR_WORKERS, *(name for name in routes if name.startswith("distributed.")))
    if "numpy" in sys.modules:
        _import("numpy.random")


def _import(*names: str) -> None:
    for name in names:
        with suppress(ImportError):
            import_module(name)
