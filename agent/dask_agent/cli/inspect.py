"""The commands that only look: `plan`, `doctor` and `config`. They import Dask in this process."""

import gc
import json
import os
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from dask_agent.config.files import import_dask
from dask_agent.config.settings import read_settings
from dask_agent.exits import BadInput
from dask_agent.log import say, table
from dask_agent.plan.model import Plan, Request
from dask_agent.redact import shown

gc.disable()
import_dask()

from dask_agent.config import layers, sending  # noqa: E402
from dask_agent.plan import report  # noqa: E402


def _plan(request: Request) -> Plan:
    from dask_agent.planner.gather import make_plan

    return make_plan(request)


def print_plan(request: Request, as_json: bool) -> None:
    plan = _plan(request)
    print(json.dumps(report.as_json(plan), indent=2) if as_json else report.as_text(plan))


def examine(request: Request) -> int:
    from dask_agent.forkserver.reexec import install_config

    if request.role != "worker":
        raise BadInput("doctor checks only workers of its own environment; pass just the address")
    plan = _plan(request)
    plan.target.require()
    install_config(plan.config)
    from dask_agent.cli.doctor import examine

    return examine(plan)


def _received(flags: Mapping[str, Any]) -> layers.Config:
    config = layers.receive(os.environ, flags)
    read_settings({}, config.get("agent"))
    return config


def print_packed(
    flags: Mapping[str, Any], include: Collection[str], file: str | None, limit: int | None
) -> None:
    config = _received(flags)
    parcel = sending.choose(config.values, include)
    parcel.left_out |= dict.fromkeys(config.dropped, sending.FOR_CLIENTS)
    for name, value in parcel.environment(file, limit).items():
        print(f"{name}={shlex.quote(value)}")
    if parcel.left_out:
        say(parcel.omissions())


def print_config(flags: Mapping[str, Any], everything: bool, as_json: bool) -> None:
    config = _received(flags)
    rows = [
        [name, shown(name, value), source]
        for key, value in layers.leaves(config.values)
        if (source := config.source(name := ".".join(map(str, key)))) != layers.DEFAULT
        or everything
    ]
    if as_json:
        keys = {name: {"value": value, "source": source} for name, value, source in rows}
        print(json.dumps(keys, indent=2, default=str))
        return
    rows += [
        [name, "(dropped: it is for clients)", source] for name, source in config.dropped.items()
    ]
    heading = ["KEY", "VALUE", "SOURCE"]
    print(table([heading, *rows]) if rows else "all keys have Dask's defaults")
