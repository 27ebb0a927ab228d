"""Choosing what of a config travels to workers, and packing it."""

import json
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field

import dask.config

from dask_agent.config.blobs import OURS, Tree, pack
from dask_agent.config.layers import (
    CARRIERS,
    CLIENT_ONLY,
    NAMED_MAPS,
    Key,
    all_defaults,
    dotted,
    leaves,
    lookup,
    nested,
    split_key,
)
from dask_agent.exits import BadInput
from dask_agent.private_files import write_privately
from dask_agent.redact import is_secret

# Linux allows 131,072 bytes for NAME=value and its terminator.
LINUX_LIMIT = 131_072 - len(OURS) - 2
FOR_CLIENTS = "only for clients"
_HOST_ONLY = ("temporary-directory", "scheduler-address", "scheduler-file")
_ABSENT = object()


@dataclass
class Parcel:
    """What differs from the defaults, sorted into what is sent and what is not."""

    sent: dict[Key, object] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)

    def environment(self, file: str | os.PathLike[str] | None, limit: int | None) -> dict[str, str]:
        tree: Tree = {}
        for key, value in self.sent.items():
            dask.config.update(tree, nested(key, value))
        blob = pack(tree, self.replaced)
        if file is not None:
            path = os.path.abspath(file)
            try:
                write_privately(path, f"{blob}\n".encode())
            except OSError as error:
                raise BadInput(f"cannot write {path}: {error.strerror}") from None
            return {OURS: path}
        advice = "name a file for it (file= or --file), and only its path is passed"
        if self.secrets:
            raise BadInput(f"{self.secrets[0]} is a secret and travels only in a file: {advice}")
        if len(blob) > (limit := LINUX_LIMIT if limit is None else limit):
            raise BadInput(
                f"the packed config takes {len(blob)} characters, over the limit of {limit}. "
                f"Largest keys: {self._largest()}. Drop some, or {advice}"
            )
        return {OURS: blob}

    def omissions(self) -> str:
        return "left out of the packed config: " + ", ".join(
            f"{name} ({why})" for name, why in self.left_out.items()
        )

    def _largest(self) -> str:
        sizes = {
            ".".join(key): len(zlib.compress(json.dumps(value).encode()))
            for key, value in self.sent.items()
        }
        return ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])


def choose(values: Tree, include: Collection[str] = ()) -> Parcel:
    defaults = all_defaults()
    parcel = Parcel()
    for name in NAMED_MAPS:
        entries = lookup(values, split_key(name), _ABSENT)
        if entries is not _ABSENT and set(lookup(defaults, split_key(name))) - set(entries or ()):
            parcel.replaced.append(name)
    asked = {dotted((name,)) for name in include}
    for key, value in leaves(values):
        name = ".".join(map(str, key))
        if not all(isinstance(part, str) for part in key):
            raise BadInput(f"config key {name} cannot be sent: its name is not text")
        if dotted(key[:1]) in CARRIERS:
            continue
        if _same(lookup(defaults, key, _ABSENT), value) and dotted(key[:-1]) not in parcel.replaced:
            continue
        secret = is_secret(name, value)
        wanted = any(dotted(key[:length]) in asked for length in range(1, len(key) + 1))
        if dotted(key[:1]) in CLIENT_ONLY:
            parcel.left_out[name] = FOR_CLIENTS
        elif secret and not wanted:
            parcel.left_out[name] = "a secret"
        elif dotted(key) in _HOST_ONLY and not wanted:
            parcel.left_out[name] = "true only on this host"
        else:
            _check_sendable(name, value)
            parcel.sent[key] = value
            if secret:
                parcel.secrets.append(name)
    return parcel


def _same(default: object, value: object) -> bool:
    return type(default) is type(value) and default == value


def _check_sendable(name: str, value: object) -> None:
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_sendable(name, item)
    elif not isinstance(value, str | int | float | None):
        raise BadInput(
            f"config key {name} holds a {type(value).__name__}, which cannot be sent; "
            "use text, numbers, lists, or maps with text keys"
        )
