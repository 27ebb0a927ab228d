"""Carrying this process's Dask config to workers."""

import logging
import os
from collections.abc import Collection, Mapping
from typing import Any

import dask.config

from dask_agent.config.blobs import Tree
from dask_agent.config.layers import NAMED_MAPS, all_defaults, dotted, lookup, variable_key
from dask_agent.config.sending import FOR_CLIENTS, choose

logger = logging.getLogger("dask_agent")


def config_env(
    overrides: Mapping[str, Any] | None = None,
    *,
    include: Collection[str] = (),
    file: str | os.PathLike[str] | None = None,
    limit: int | None = None,
) -> dict[str, str]:
    """Return the environment entries that give a worker this process's config.

    Only what differs from the defaults is sent. What is left out is logged.

    Parameters
    ----------
    overrides
        Config for the workers alone, as `dask.config.set` takes it.
    include
        Keys or sections to send although they are secret or true only on this host.
    file
        Write the config to this private file and pass only its path. Secrets need it.
    limit
        The most characters that the value may take. By default, what Linux allows.
    """
    values = current_config()
    dask.config.set(_copied(overrides or {}), config=values)
    parcel = choose(values, [include] if isinstance(include, str) else include)
    if parcel.left_out:
        routine = set(parcel.left_out.values()) == {FOR_CLIENTS}  # every Client sets one
        logger.log(logging.INFO if routine else logging.WARNING, parcel.omissions())
    return parcel.environment(file, limit)


def current_config() -> Tree:
    """This process's config, with the names that Dask took from variables back in their case."""
    values = _copied(dask.config.config)
    if not any("distributed" in defaults for defaults in dask.config.defaults):
        dask.config.update(values, all_defaults(), priority="old")
    for variable in os.environ:
        *parent, name = variable_key(variable)
        if variable.startswith("DASK_") and dotted(tuple(parent)) in NAMED_MAPS:
            entries = lookup(values, tuple(parent)) or {}
            if name.lower() in entries:
                entries[name] = entries.pop(name.lower())
    return values


def _copied(tree: Mapping[str, Any]) -> Tree:
    """Not `deepcopy`: a client's config can hold a live pool."""
    return {key: _copied(item) if isinstance(item, dict) else item for key, item in tree.items()}
