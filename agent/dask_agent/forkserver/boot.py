"""The fork server's first steps: get a plan, reach the workers' environment, and import Dask."""

import gc
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from dask_agent.channel import Channel
from dask_agent.child import exit_on_error
from dask_agent.config.files import fast_yaml, import_dask
from dask_agent.dispatcher import dispatch
from dask_agent.exits import Failure, GpuUnusable
from dask_agent.forkserver import reexec
from dask_agent.forkserver.libraries import SHAREABLE
from dask_agent.plan.model import Plan, Request
from dask_agent.processes import die_with_parent
from dask_agent.protocol import BOOT_EVENTS, BOOT_ORDERS, EARLY_COMMAND, TaskId
from dask_agent.rendezvous import forget_ended_run

# Known not to touch CUDA. Beside GPUs, any other --pre-import waits until after the fork.
_CPU_ONLY = ("numpy", "pandas", "pyarrow", "scipy", "sklearn", "dask", "distributed", "zarr")
_ROOM_FOR_LIBRARIES = 512 << 20  # a worker's limit counts what it shares, used or not


class EarlyCommand(NamedTuple):
    task: TaskId
    pid: int


def main(fd: int, supervisor: int) -> None:
    die_with_parent(supervisor)
    gc.disable()  # imports make little garbage, and looking for it is a tenth of their time
    boot = Boot(Channel(socket.socket(fileno=fd)))
    with exit_on_error(boot.events.import_failed, "dask-agent could not start"):
        forget_ended_run(os.environ)
        import_dask()
        import_module("dask_agent.planner.main")
        while not boot.plan:
            for order in boot.channel.receive():
                dispatch(order, BOOT_ORDERS.handled_by(boot))
        plan = boot.plan
        shared = [
            name
            for name in plan.settings.pre_import
            if plan.settings.prefork
            and (not plan.share.found.gpus or name.partition(".")[0] in _CPU_ONLY)
        ]
        early = _start_command(plan, boot) if plan.hosting.reserved_port else None
        if plan.request.role == "run":
            sys.path[:0] = plan.script_folders
            if os.getcwd() not in sys.path:  # for whatever a wrapper may start there
                sys.path.append(os.getcwd())
        resume = partial(_import_and_serve, plan, fd, early, shared, _unasked(plan), [])
        if not _suits(plan.environ):
            reexec.re_exec(resume, plan.config, plan.environ, plan.request.role)
        reexec.install_config(plan.config)
    boot.channel.sock.detach()
    resume()


def _start_command(plan: Plan, boot: "Boot") -> EarlyCommand:
    """So that it does its own importing while we do ours. Its `Client` waits for the cluster."""
    assert plan.rendezvous
    Path(plan.rendezvous.starting).touch()
    hosting, parent = plan.hosting, os.getpid()
    if not (pid := os.fork()):
        from dask_agent.forkserver.command import main

        die_with_parent(parent)
        boot.channel.sock.close()
        main(plan, EARLY_COMMAND, f"{hosting.protocol}://{hosting.host}:{hosting.reserved_port}")
    return EarlyCommand(boot.task, pid)


def _unasked(plan: Plan) -> list[str]:
    """The user's libraries, unless a worker might have imported them otherwise, or not at all."""
    from dask_agent.planner.main import has_nanny_preloads

    has_preloads = plan.options.get("preload") or has_nanny_preloads(plan)  # which come first
    is_tight = any(0 < worker.memory_limit < _ROOM_FOR_LIBRARIES for worker in plan.workers)
    # Beside GPUs, dask.array imports CuPy.
    if not plan.settings.prefork or has_preloads or is_tight or plan.share.found.gpus:
        return []
    return list(plan.libraries)


def _suits(environ: dict[str, str]) -> bool:
    """Whether this interpreter began with what it needs. If so, it takes on the rest."""
    from dask_agent.task.sharing import is_per_task

    changed = {name for name, _ in environ.items() ^ os.environ.items()}
    if not all(map(is_per_task, changed)):
        return False
    os.environ.clear()
    os.environ.update(environ)
    return True


class Boot:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.events = BOOT_EVENTS.sender(channel.send)
        self.plan: Plan | None = None
        self.task: TaskId = 0  # if it starts alone

    def plan_and_import(self, task: TaskId, request: dict[str, Any], supervisor: str) -> None:
        from dask_agent.planner.main import plan_task

        self.task = task
        self.plan = plan_task(self.events, task, Request(**request), supervisor, is_alone=True)

    def start_planner(self, supervisor: str) -> None:
        from dask_agent.planner.main import Planner

        parent = os.getpid()
        if not os.fork():
            die_with_parent(parent)
            self.channel.sock.close()
            Planner(supervisor).serve()

    def import_for(self, packed_plan: str) -> None:
        from dask_agent.planner.main import unpack_plan

        self.plan = unpack_plan(packed_plan)


def _import_and_serve(
    plan: Plan,
    fd: int,
    early: EarlyCommand | None,
    shared: list[str],
    unasked: list[str],
    notices: list[str],
) -> None:
    channel = Channel(socket.socket(fileno=fd))
    events = BOOT_EVENTS.sender(channel.send)
    with exit_on_error(events.import_failed, "Dask could not be imported"):
        from dask_agent.forkserver.hazards import fork_hazard, harmless_descriptors

        harmless = harmless_descriptors()
        if plan.share.found.gpus:
            os.environ["RAPIDS_NO_INITIALIZE"] = "True"
        with fast_yaml():
            import_module("distributed")
        if plan.uses_dask_cuda:
            with _blamed(
                GpuUnusable, "dask-cuda is installed but", "repair it, or pass --gpus off"
            ):
                import_module("dask_cuda")
        from dask_agent.forkserver.exiting import exit_child
        from dask_agent.forkserver.fallback import choose_fallback
        from dask_agent.forkserver.server import ForkServer
        from dask_agent.forkserver.warm import warm_up

        fallback = choose_fallback(plan, notices)
        warm_up(plan, has_own_workers=bool(plan.workers) and not fallback)
        hazard = fork_hazard(harmless)
        for name in [] if hazard or fallback else shared:
            with _blamed(Failure, f"--pre-import {name}", "install it, or drop the flag"):
                import_module(name)
        for name in [] if hazard or fallback else unasked:
            with suppress(Exception):  # a task that needs it will say what is wrong
                import_module(name)
        if hazard and plan.settings.prefork and plan.workers:
            notices.append(f"a site hook or the logging config {hazard}, so workers are spawned")
        elif (shared or unasked) and not hazard and (cause := fork_hazard(harmless)):
            what = "--pre-import" if shared else f"one of {', '.join(unasked)}"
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
    if set(shared) - set(SHAREABLE):  # whose exit handlers we know nothing of
        sys.exit()
    exit_child()


@contextmanager
def _blamed(kind: type[Failure], what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise kind(f"{what} cannot be imported ({error!r}); {advice}") from error
