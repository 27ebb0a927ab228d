"""Doing once, in the template, what every worker would otherwise do for itself."""

import logging
import sys
from contextlib import suppress
from importlib import import_module

import dask.config
from distributed.proctitle import enable_proctitle_on_children
from distributed.versions import get_versions

from dask_agent.config.layers import NAMED_MAPS
from dask_agent.plan.model import Plan
from dask_agent.runtime import internals
from dask_agent.runtime.serving import hide_secrets_in_logs

_IMPORTED_LATE = ("dask.multiprocessing", "distributed.counter", "encodings.idna")


def warm_up(plan: Plan) -> None:
    # Importing distributed has brought back the defaults that were erased.
    dask.config.set({name: dask.config.get(name, config=plan.config) for name in NAMED_MAPS})
    internals.allow_memory(plan.share.memory.value)
    enable_proctitle_on_children()
    hide_secrets_in_logs()
    get_versions()
    routes = dask.config.get("distributed.worker.http.routes")
    late = [*_IMPORTED_LATE, *(name for name in routes if name.startswith("distributed."))]
    for name in late + ["numpy.random"] * ("numpy" in sys.modules):
        with suppress(ImportError):
            import_module(name)
    if plan.request.role == "run" and "logging" not in plan.config | plan.config["distributed"]:
        # The command's output is what the user came for. `client.get_worker_logs` still has all.
        for handler in logging.getLogger("distributed").handlers:
            handler.setLevel(logging.WARNING)
