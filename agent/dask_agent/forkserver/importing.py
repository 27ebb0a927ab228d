"""Importing distributed and the user's libraries, in the workers' environment and config."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from dask_agent import variables
from dask_agent.channel import Channel
from dask_agent.child import exit_on_error
from dask_agent.config.files import fast_yaml
from dask_agent.detect.gpus import AMD, Found
from dask_agent.exits import Failure, GpuUnusable
from dask_agent.forkserver import jobs, reexec
from dask_agent.forkserver.exiting import exit_child
from dask_agent.forkserver.fallback import choose_fallback
from dask_agent.forkserver.hazards import fork_hazard, harmless_descriptors
from dask_agent.forkserver.libraries import SHAREABLE
from dask_agent.forkserver.server import ForkServer
from dask_agent.forkserver.warm import warm_up
from dask_agent.plan.model import Plan
from dask_agent.processes import die_with_parent, fork
from dask_agent.protocol import BOOT_EVENTS, EARLY_COMMAND, TaskId
from dask_agent.task.sharing import is_per_task

# Known not to start CUDA. Beside GPUs, any other --pre-import waits until after the fork.
_CPU_ONLY = ("numpy", "pandas", "pyarrow", "scipy", "sklearn", "dask", "distributed", "zarr")
_ROOM_FOR_LIBRARIES = 512 << 20  # a worker's limit counts what it shares, used or not


class EarlyCommand(NamedTuple):
    task: TaskId
    pid: int


def prepare_to_import(task: TaskId, plan: Plan, fd: int) -> reexec.Job:
    """Returns what is left to do, or does it in a new interpreter. `fd` leads to the supervisor."""
    early = EarlyCommand(task, _start_command(plan, fd)) if plan.hosting.reserved_port else None
    if plan.request.role == "run":
        sys.path[:0] = plan.script_folders
        if os.getcwd() not in sys.path:  # for whatever a wrapper may start there
            sys.path.append(os.getcwd())
    rest = partial(_import_and_serve, plan, fd, early, _asked(plan), _unasked(plan), [])
    if not all(map(is_per_task, variables.changes(os.environ, plan.environ))):
        reexec.re_exec(rest, plan.config, plan.environ, plan.request.role)
    variables.replace_with(plan.environ)
    reexec.install_config(plan.config)
    return rest


def _start_command(plan: Plan, fd: int) -> int:
    """So that it does its own importing while we do ours. Its `Client` waits for the cluster."""
    assert plan.rendezvous
    Path(plan.rendezvous.starting).touch()
    hosting, parent = plan.hosting, os.getpid()
    if not (pid := fork()):
        die_with_parent(parent)
        os.close(fd)
        address = f"{hosting.protocol}://{hosting.host}:{hosting.reserved_port}"
        jobs.command(plan, EARLY_COMMAND, address)
    return pid


def _asked(plan: Plan) -> list[str]:
    """Those of --pre-import that can be imported before the fork."""
    names = plan.settings.pre_import if plan.settings.prefork else ()
    has_gpus = plan.share.found.gpus
    return [name for name in names if not has_gpus or name.partition(".")[0] in _CPU_ONLY]


def _unasked(plan: Plan) -> list[str]:
    """The user's libraries, unless a worker might have imported them otherwise, or not at all."""
    has_preloads = plan.options.get("preload") or plan.has_nanny_preloads  # which come first
    is_tight = any(0 < worker.memory_limit < _ROOM_FOR_LIBRARIES for worker in plan.workers)
    # dask.array imports CuPy, and whether that has started ROCm cannot be told.
    has_amd = any(gpu.vendor == AMD for gpu in plan.share.found.gpus)
    if not plan.settings.prefork or has_preloads or is_tight or has_amd:
        return []
    return list(plan.libraries)


def _import_and_serve(
    plan: Plan,
    fd: int,
    early: EarlyCommand | None,
    asked: list[str],
    unasked: list[str],
    notices: list[str],
) -> None:
    channel = Channel(socket.socket(fileno=fd))
    events = BOOT_EVENTS.sender(channel.send)
    with exit_on_error(events.import_failed, "Dask could not be imported"):
        harmless = harmless_descriptors()
        if plan.share.found.gpus:
            os.environ["RAPIDS_NO_INITIALIZE"] = "True"
        _import_distributed(plan.share.found)
        if plan.uses_dask_cuda:
            with _blamed(
                GpuUnusable, "dask-cuda is installed but", "repair it, or pass --gpus off"
            ):
                import_module("dask_cuda")

        fallback = choose_fallback(plan, notices)
        warm_up(plan, has_own_workers=bool(plan.workers) and not fallback)
        hazard = fork_hazard(harmless)
        for name in [] if hazard or fallback else asked:
            with _blamed(Failure, f"--pre-import {name}", "install it, or drop the flag"):
                import_module(name)
        for name in [] if hazard or fallback else unasked:
            with suppress(Exception):  # a task that needs it will say what is wrong
                import_module(name)
        if hazard and plan.settings.prefork and plan.workers:
            notices.append(f"a site hook or the logging config {hazard}, so workers are spawned")
        elif (asked or unasked) and not hazard and (cause := fork_hazard(harmless)):
            what = "--pre-import" if asked else f"one of {', '.join(unasked)}"
            notices.append(f"{what} {cause}, so each worker imports it for itself")
            reexec.re_exec(
                partial(_import_and_serve, plan, fd, early, [], [], notices),
                plan.config,
                plan.environ,
                plan.request.role,
            )
        channel.sock.set_inheritable(False)
        server = ForkServer(plan, channel, fallback, has_hazard=bool(hazard))
        if early:
            server.adopt_command(*early)
    events.imported(fallback, notices)
    job = server.serve()
    job()  # only a forked child gets here
    if set(asked) - set(SHAREABLE):  # whose exit handlers we know nothing of
        sys.exit()
    exit_child()


def _import_distributed(found: Found) -> None:
    """Without NVML's bindings where no task has a card. They are a twentieth of the import."""
    spares_nvml = not (
        found.gpus or found.all_hidden or found.are_anothers or "pynvml" in sys.modules
    )
    if spares_nvml:
        sys.modules["pynvml"] = None  # type: ignore[assignment]
    with fast_yaml():
        import_module("distributed")
    if spares_nvml:
        del sys.modules["pynvml"]


@contextmanager
def _blamed(kind: type[Failure], what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise kind(f"{what} cannot be imported ({error!r}); {advice}") from error
