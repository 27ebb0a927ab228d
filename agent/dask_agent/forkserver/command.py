"""The user's command, under `run` or `guard`."""

import json
import os
import sys
from collections.abc import MutableMapping
from pathlib import Path

import dask.config
import yaml

from dask_agent import compat
from dask_agent.child import Supervisor
from dask_agent.closed.finding import owners_keys
from dask_agent.closed.keys import tls_config
from dask_agent.config.blobs import DASKS, OURS, Tree
from dask_agent.config.layers import (
    DEFAULT,
    WORKER_PAGES,
    dotted,
    key_variable,
    leaves,
    nested,
    receive,
    variable_key,
)
from dask_agent.exits import BadInput
from dask_agent.plan.environment import given_variables
from dask_agent.plan.model import Plan
from dask_agent.processes import add_cpus, exec_command
from dask_agent.protocol import ProcessId
from dask_agent.rendezvous import COMMAND_START, USERS_CONFIG, Rendezvous

_GUEST = Path(compat.__file__).with_name("dask_agent_guest.py")


def main(plan: Plan, process: ProcessId, address: str) -> None:
    request = plan.request
    command = list(request.command)
    with Supervisor(plan.supervisor, process).exit_on_error("the command cannot start"):
        environ = dict(request.environ)
        config = _take_our_config(plan, environ)
        if plan.rendezvous:
            add_cpus(plan.hosting.cpus)
            _add_way_in(plan, plan.rendezvous, address, config, environ)
        elif config:
            _hand_on(config, os.path.join(plan.scratch, "command.yaml"), environ)
        if request.command_is_dask:
            _add_guest(plan, process, command, environ)
            _add_owners_keys(plan, address, command, environ)
        try:
            exec_command(command, environ | given_variables(request.flags.get("env", ())))
        except OSError as error:
            raise BadInput(f"cannot run {command[0]}: {error.strerror}") from None


def _add_guest(plan: Plan, process: ProcessId, command: list[str], environ: dict[str, str]) -> None:
    period = plan.settings.report_period
    environ["_DASK_AGENT_GUEST"] = f"{period} {plan.supervisor} {process}"
    # A --preload flag replaces the configured preloads.
    given = any(word.partition("=")[0] == "--preload" for word in command)
    configured = [] if given else plan.config["distributed"]["worker"]["preload"]
    for preload in (*([configured] if isinstance(configured, str) else configured), _GUEST):
        command += ["--preload", str(preload)]


def _add_owners_keys(plan: Plan, address: str, command: list[str], environ: dict[str, str]) -> None:
    """For a closed scheduler, which a guarded worker joins as our own would."""
    if any(word.startswith("--tls-") for word in command) or not (keys := owners_keys(address)):
        return
    config = tls_config(keys) | {WORKER_PAGES: []}
    environ.update({key_variable(key): str(value) for key, value in config.items()})
    encrypted = address.replace("tcp://", "tls://")
    if (given := plan.request.flags.get("scheduler", "")) and given in command:
        command[command.index(given)] = encrypted
    elif plan.target.address:
        environ["DASK_SCHEDULER_ADDRESS"] = encrypted
    command.append("--no-dashboard")


def _add_way_in(
    plan: Plan, rendezvous: Rendezvous, address: str, config: Tree, environ: dict[str, str]
) -> None:
    """The config with which a plain `Client()` connects."""
    keys = tls_config(rendezvous.keys) if plan.settings.tls else {}
    keys.pop("distributed.comm.require-encryption", None)  # it may use other clusters too
    way_in = keys | rendezvous.dashboard_config() | {"scheduler-address": address}
    if plan.hosting.hooks_the_client:
        way_in["distributed.client.security-loader"] = "dask_agent.client.waiting.wait_for_cluster"
        path = [*plan.script_folders, *sys.path]
        start = {"pid": os.getpid(), "folder": os.getcwd(), "path": path, "address": address}
        environ[COMMAND_START] = json.dumps(start)
    for key, value in way_in.items():
        dask.config.set({key: value}, config=config)
        environ.pop(key_variable(key), None)
    _hand_on(config, rendezvous.command_config, environ)
    if not os.path.exists(environ.get("DASK_ROOT_CONFIG", "/etc/dask")):
        # For a command that goes on to set a DASK_CONFIG of its own.
        environ["DASK_ROOT_CONFIG"] = rendezvous.command_config


def _take_our_config(plan: Plan, environ: MutableMapping[str, str]) -> Tree:
    """The config that only we can read. Variables beat files, so those that it overrules go."""
    flags, changes = plan.request.flags, Tree()
    has_blob = OURS in environ or (plan.rendezvous and DASKS in environ)
    if not (flags.keys() & {"config", "set", "unset"} or has_blob):
        return changes
    config = receive(environ, flags)
    for key, value in leaves(config.values):
        if config.source(dotted(key)) != DEFAULT:
            dask.config.update(changes, nested(key, value))
    for name in list(environ):
        source = config.source(dotted(variable_key(name)))
        if name.startswith("DASK_") and source not in (name, DEFAULT):
            del environ[name]
    environ.pop(DASKS, None)
    return changes


def _hand_on(config: Tree, path: str, environ: dict[str, str]) -> None:
    """In a file that goes when we do. Variables would live on in any job that it submits."""
    if users := environ.get("DASK_CONFIG"):
        config = dask.config.merge(*dask.config.collect_yaml([users]), config)
    Path(path).write_text(yaml.safe_dump(config))
    environ.setdefault(USERS_CONFIG, users or "")
    environ["DASK_CONFIG"] = path
