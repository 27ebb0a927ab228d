"""Doing once, in the fork server, what every worker would otherwise do for itself."""

import sys
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from importlib import import_module

import dask.config

from dask_agent.compat import tls
from dask_agent.config.layers import NAMED_MAPS, WORKER_PAGES
from dask_agent.dask_logs import set_up_dask_logs
from dask_agent.plan.model import Plan

_FOR_EVERY_LOOP = ("encodings.idna", "tornado.platform.asyncio")
_FOR_WORKERS = ("dask.multiprocessing", "distributed.counter")


def warm_up(plan: Plan, has_own_workers: bool) -> None:
    # Importing distributed has brought back the defaults that were erased.
    dask.config.set({name: dask.config.get(name, config=plan.config) for name in NAMED_MAPS})
    set_up_dask_logs(plan)
    _import(*_FOR_EVERY_LOOP)
    tls.mend_tls()
    if plan.rendezvous:  # whose scheduler needs them too
        import_module("distributed.versions").get_versions()
    if has_own_workers:
        import_module("dask_agent.link.dask_link")
        import_module("dask_agent.compat.nanny").prepare_parent(plan.share.memory.value)


def warm_up_for_nannies() -> None:
    """What the link should not wait for."""
    import_module("dask_agent.nanny.main")
    import_module("distributed.versions").get_versions()  # which Dask remembers


def warm_up_for_workers() -> None:
    """What neither the link nor the nannies should wait for."""
    routes = dask.config.get(WORKER_PAGES)
    _import(*_FOR_WORKERS, *(name for name in routes if name.startswith("distributed.")))
    if "numpy" in sys.modules:
        _import("numpy.random")
    # A first answer visits every subclass, and so copies its page. Imports forget the answers.
    for kind in (type(None), bool, int, float, str, bytes, tuple, list, set, dict):
        for abstract in (Awaitable, Mapping):
            issubclass(kind, abstract)


def _import(*names: str) -> None:
    for name in names:
        with suppress(ImportError):
            import_module(name)
