"""Rebuilding a worker's config from its sources, lowest first."""

import copy
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import dask.config

from dask_agent.config import limits
from dask_agent.config.blobs import DASKS, OURS, Tree, unpack
from dask_agent.config.files import distributed_defaults, hooked_config, read_yaml
from dask_agent.exits import BadInput

Key = tuple[str, ...]

DEFAULT = "Dask's default"
PRE_SPAWN = "distributed.nanny.pre-spawn-environ"
ENVIRON = "distributed.nanny.environ"
RESOURCES = "distributed.worker.resources"
# Maps whose keys are the user's own names, so case matters and entries can be erased.
NAMED_MAPS = (PRE_SPAWN, ENVIRON, RESOURCES)
# Emptied in a closed cluster: they would be open to all, and the scheduler's show the same.
WORKER_PAGES = "distributed.worker.http.routes"
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# On a worker these would send the work of nested `compute` calls to the client's scheduler.
CLIENT_ONLY = ("scheduler", "shuffle", "pool")
# Dask turns every DASK_* variable into a key, even those that only say where config is.
CARRIERS = ("internal-inherit-config", "agent-config", "config", "root-config")

_SUFFIXES = (".json", ".yaml", ".yml")
_KNOWN_CASE = {name.lower(): name for name in (*THREAD_VARIABLES, "MALLOC_TRIM_THRESHOLD_")}


def dotted(key: Key) -> str:
    """One spelling for a key: Dask treats - and _ alike."""
    return ".".join(map(str, key)).replace("_", "-")


def leaves(tree: Mapping[str, Any], parent: Key = ()) -> Iterator[tuple[Key, Any]]:
    if len(parent) > limits.MAX_DEPTH:
        limits.check(f"config key {dotted(parent[:3])}", depth=len(parent))
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, (*parent, name))
        else:
            yield (*parent, name), value


def nested(key: Key, value: Any) -> Tree:
    if len(key) > limits.MAX_DEPTH:
        limits.check(f"config key {dotted(key[:3])}", depth=len(key))
    for name in reversed(key[1:]):
        value = {name: value}
    return {key[0]: value}


def lookup(tree: Tree, key: Key, default: Any = None) -> Any:
    node: Any = tree
    for name in key:
        if not isinstance(node, dict):
            return default
        if (name := dask.config.canonical_name(name, node)) not in node:
            return default
        node = node[name]
    return node


def split_key(text: str) -> Key:
    """Split at dots, except within the user's name in a named map."""
    key = tuple(text.split("."))
    if len(key) > 3 and dotted(key[:3]) in NAMED_MAPS:
        return (*key[:3], ".".join(key[3:]))
    return key


def variable_key(variable: str) -> Key:
    """The config key of a DASK_* variable: lower case, but for a name in a named map."""
    parts = variable.removeprefix("DASK_").split("__")
    key = tuple(part.lower() for part in parts)
    if len(key) > 3 and dotted(key[:3]) in NAMED_MAPS:
        return (*key[:3], "__".join(parts[3:]))
    return key


def key_variable(key: str) -> str:
    """The variable that sets this key."""
    return "DASK_" + key.upper().replace(".", "__").replace("-", "_")


def all_defaults() -> Tree:
    return copy.deepcopy(dask.config.merge(*dask.config.defaults, distributed_defaults()))


class Config:
    """A config tree that remembers where each value came from."""

    def __init__(self) -> None:
        self.defaults = all_defaults()
        self.values: Tree = copy.deepcopy(self.defaults)
        self.dropped: dict[str, str] = {}
        self._sources: dict[str, str] = {}

    def get(self, key: str, default: Any = None) -> Any:
        return lookup(self.values, split_key(key), default)

    def source(self, key: str) -> str:
        return self._sources.get(dotted((key,)), DEFAULT)

    def put(self, key: Key, value: Any, source: str) -> None:
        """Replace what is at `key`. None erases."""
        if not all(isinstance(name, str) for name in key):
            key = tuple(map(str, key))
        name = dotted(key)
        if name in CARRIERS:
            return
        if dotted(key[:1]) in CLIENT_ONLY:
            self.dropped[name] = source
        elif name in NAMED_MAPS:
            if not isinstance(value, dict | None):
                raise BadInput(f"{name} (from {source}) must map names to values")
            for entry in list(lookup(self.values, key) or ()):
                self.put((*key, entry), None, source)
            for entry, item in (value or {}).items():
                self.put((*key, entry), item, source)
        elif isinstance(value, dict) and value:
            self.merge(nested(key, value), source)
        elif not isinstance(default := lookup(self.defaults, key), dict):
            if dotted(key[:-1]) in (PRE_SPAWN, ENVIRON):
                key = (*key[:-1], _KNOWN_CASE.get(key[-1], key[-1]))
            elif isinstance(default, int | float) and isinstance(value, str):
                value = _interpret(key, value)  # a quoted "0.5" or "false"
            dask.config.update(self.values, nested(key, value))
            self._sources[dotted(key)] = source
        elif value not in (None, {}):
            example = f"{name}.{next(iter(default), 'NAME')}"
            raise BadInput(f"{name} (from {source}) is a section; set a key such as {example}")

    def merge(self, tree: Tree, source: str) -> None:
        limits.check_tree(tree, source)
        for key, value in leaves(tree):
            if value != {} or dotted(key) not in NAMED_MAPS:
                self.put(key, value, source)

    def merge_dotted(self, tree: Tree, source: str) -> None:
        limits.check_tree(tree, source)
        self.merge({name: value for name, value in tree.items() if "." not in str(name)}, source)
        for name in (name for name in tree if "." in str(name)):
            self.merge(nested(split_key(str(name)), tree[name]), source)

    def entries(self, named_map: str) -> dict[str, Any]:
        """A named map, with None for what was erased."""
        return dict(self.get(named_map) or {})


def receive(environ: Mapping[str, str], flags: Mapping[str, Any]) -> Config:
    config = Config()
    for path in _node_files():
        config.merge(read_yaml(path), str(path))
    if DASKS in environ:
        _inherit_dasks(config, dask.config.deserialize(environ[DASKS]))
    if environ.get(OURS, "").strip("'\" "):
        changes, replaced = unpack(environ[OURS])
        for name in NAMED_MAPS:
            if name in replaced:
                config.put(split_key(name), None, OURS)
        config.merge(changes, OURS)
    for variable, text in sorted(environ.items()):
        if variable.startswith("DASK_"):
            key = variable_key(variable)
            config.merge(nested(key, _interpret(key, text)), variable)
    if hooked_config:
        unhooked: Tree = {}
        dask.config.refresh(unhooked)
        for key, value in leaves(hooked_config):
            if value != lookup(unhooked, key):
                config.put(key, value, "a site hook")
    for file in flags.get("config", ()):
        config.merge_dotted(read_yaml(file), file)
    for assignment in flags.get("set", ()):
        name, equals, text = assignment.partition("=")
        if not equals or not all(key := split_key(name.strip())):
            raise BadInput(
                f"--set {name!r} is not KEY=VALUE, such as distributed.worker.daemon=false"
            )
        config.put(key, _interpret(key, text), "--set")
    for name in flags.get("unset", ()):
        section = config.get(name)
        if isinstance(section, dict) and dotted((name,)) not in NAMED_MAPS:
            for key, _ in list(leaves(section, split_key(name))):
                config.put(key, copy.deepcopy(lookup(config.defaults, key)), "--unset")
        else:
            config.put(split_key(name), None, "--unset")
    return config


def _node_files() -> Iterator[Path]:
    """The files that Dask reads, one by one so that each value can name its own."""
    for path in map(Path, filter(None, dask.config.paths)):
        if os.path.isdir(path):
            files = sorted(one for one in path.glob("*") if one.suffix.lower() in _SUFFIXES)
        else:
            files = [path]
        for file in files:
            if os.path.isfile(file) and os.access(file, os.R_OK):
                yield file


def _inherit_dasks(config: Config, tree: Tree) -> None:
    config.merge_dotted(tree, DASKS)
    # Only from a whole config, not one pruned of defaults, can a missing entry mean an erasure.
    sent = lookup(tree, split_key(PRE_SPAWN))
    if lookup(tree, ("distributed", "version")) and isinstance(sent, dict):
        config.put(split_key(PRE_SPAWN), dict(sorted(sent.items())), DASKS)


def _interpret(key: Key, text: str) -> Any:
    try:
        value = dask.config.interpret_value(text)
    except (TypeError, MemoryError, RecursionError):
        return text
    # A variable's value is text: 1.10 must not become 1.1.
    if dotted(key[:-1]) in (PRE_SPAWN, ENVIRON) and not isinstance(value, str | None):
        return text
    return value
