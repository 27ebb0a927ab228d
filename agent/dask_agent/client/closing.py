"""Turning the keywords of a jobqueue cluster into those of a closed one."""

import os
from functools import partial
from typing import Any

import dask.config
from distributed import Scheduler, Security

from dask_agent.closed.dashboard import closed_scheduler
from dask_agent.closed.keys import tls_security
from dask_agent.closed.records import Registration
from dask_agent.plan.encryption import check_closable


def closed_options(options: dict[str, Any], section: str, owner: Registration) -> dict[str, Any]:
    """`section` is that of the cluster's config, under `jobqueue`."""

    def setting(key: str) -> Any:
        if options.get(key) is not None:
            return options[key]
        return dask.config.get(f"jobqueue.{section}.{key}", None)

    scheduler = dict(setting("scheduler_options") or {})
    if "dashboard_address" in scheduler and not scheduler["dashboard_address"]:
        scheduler["dashboard"] = bool(scheduler.get("dashboard"))  # as in Dask
    options = options | {
        "closed": True,
        "scheduler_options": scheduler,
        "scheduler_cls": partial(closed_scheduler, options.get("scheduler_cls", Scheduler)),
    }
    given = options.get("security")
    if given not in (None, True) or scheduler.get("security"):
        return options

    protocols = [options.get("protocol"), scheduler.get("protocol")]
    contact = scheduler.get("contact_address")
    check_closable(protocols, [scheduler.get("host"), contact], "security=False")
    if contact and "://" not in contact:
        scheduler["contact_address"] = f"tls://{contact}"
    if given is None and dask.config.get("distributed.comm.tls.scheduler.cert"):
        return options | {"security": Security()}
    shared = setting("shared_temp_directory")
    keys = owner.make_keys(shared and os.path.expanduser(os.path.expandvars(shared)))
    return options | {"security": tls_security(keys), "keys": keys}
