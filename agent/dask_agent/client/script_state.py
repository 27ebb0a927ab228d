"""What a script changes before its `Client()`, which the workers of a `LocalCluster` would inherit.

Those of a `run` have started by then, so they are told.
"""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client, Security, WorkerPlugin

from dask_agent import variables
from dask_agent.config.layers import CLIENT_ONLY, dotted, leaves, lookup, nested
from dask_agent.log import say
from dask_agent.rendezvous import COMMAND_START

logger = logging.getLogger("distributed.worker")

# Each worker has been given its own cards and thread counts.
_EACH_WORKERS_OWN = ("_VISIBLE_DEVICES", "_THREADS")
_PLAIN = (str, int, float, list, tuple, type(None))
_READ_AT_START = ("distributed.worker.", "distributed.nanny.", "distributed.scheduler.")


class ScriptState(WorkerPlugin):
    name = "dask-agent-script"

    def __init__(self, address: str, first_folder: str, first_path: list[str]) -> None:
        self.address = address
        self.folder = os.getcwd() if os.getcwd() != first_folder else None

        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        first = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        if COMMAND_START not in first:  # a process title has been written over it
            first = dict(os.environ)
        changed = variables.changes(first, os.environ).items()
        self.variables = {k: text for k, text in changed if not k.endswith(_EACH_WORKERS_OWN)}

        path = [os.path.abspath(folder) for folder in sys.path]
        stdlib = path.index(os.path.dirname(os.path.abspath(os.__file__)))
        self.prepended = [folder for folder in path[:stdlib] if folder not in first_path]
        self.appended = [folder for folder in path[stdlib:] if folder not in first_path]

        unchanged: dict[str, Any] = {}
        dask.config.refresh(unchanged, env=first)
        self.config = {
            key: value
            for key, value in leaves(dask.config.config)
            if isinstance(value, _PLAIN)
            and value != lookup(unchanged, key)
            and dotted(key[:1]) not in CLIENT_ONLY
        }

    def has_changed(self) -> bool:
        return any((self.folder, self.variables, self.prepended, self.appended, self.config))

    def setup(self, worker: object = None) -> None:
        variables.apply(self.variables)
        sys.path[:] = dict.fromkeys([*self.prepended, *sys.path, *self.appended])
        for key, value in self.config.items():
            dask.config.update(dask.config.config, nested(key, value))
        if self.folder and os.path.isdir(self.folder):
            os.chdir(self.folder)
        elif self.folder:
            logger.warning("This host has no %s, which is the script's folder", self.folder)


def take_state(address: str | None) -> ScriptState | None:
    """For the command's own first client of this cluster, if the script has changed anything."""
    start = json.loads(os.environ.get(COMMAND_START, "{}"))
    if start.get("pid") != os.getpid() or start["address"] != address:
        return None
    try:
        state = ScriptState(start["address"], start["folder"], start["path"])
    except FileNotFoundError:  # its folder has been removed, where no LocalCluster could start
        return None
    is_first = os.environ.pop(COMMAND_START, None)
    return state if is_first and state.has_changed() else None


def hand_on(state: ScriptState) -> None:
    if late := [key for key in map(dotted, state.config) if key.startswith(_READ_AT_START)]:
        say(f"the cluster started before the script set {', '.join(late)}; pass --set to run")
    with dask.config.set({"distributed.client.preload": []}):  # which are for the script's own
        client = Client(state.address, security=Security(), set_as_default=False)
    with client:
        client.run_on_scheduler(state.setup)
        client.register_plugin(state)
