"""One process of real Dask nannies, whose workers are forked by the fork server."""

import asyncio
import json
import os
import pickle
import socket
from functools import partial
from pathlib import Path
from typing import Any

from dask_agent.child import Supervisor, describe_fault, survive_signals
from dask_agent.compat import cuda
from dask_agent.compat.nanny import Nanny, is_cut_off, take_over_nannies
from dask_agent.compat.serving import run_loop
from dask_agent.config.blobs import Tree
from dask_agent.dask_logs import set_up_dask_logs
from dask_agent.dispatcher import dispatch
from dask_agent.forkserver.jobs import PRELOADS_SECURITY, NannyOrder
from dask_agent.forkserver.warm import warm_up
from dask_agent.nanny.inheritance import Origin
from dask_agent.plan.model import CUDA_CLASS, Plan
from dask_agent.private_files import write_privately
from dask_agent.processes import exit_now
from dask_agent.protocol import (
    FORK_REPLIES,
    FORK_REQUESTS,
    NANNY_ORDERS,
    POOL_EVENTS,
    PROCESS_EVENTS,
    WATCH_EVENTS,
    ProcessId,
)
from dask_agent.worker.main import worker_options


def main(orders: list[NannyOrder], fork_server_fd: int, imported_for: Plan) -> None:
    survive_signals()
    os.set_inheritable(fork_server_fd, False)
    warm_up(imported_for, has_own_workers=False)  # in case that this is a new interpreter
    set_up_dask_logs(orders[0].plan)
    take_over_nannies()
    fork_server, origin = socket.socket(fileno=fork_server_fd), Origin()

    async def serve_all() -> None:
        nannies = [NannyControl(one, fork_server, origin) for one in orders]
        await asyncio.gather(*(nanny.serve(imported_for.config) for nanny in nannies))

    run_loop(serve_all())
    exit_now()


class NannyControl:
    """One nanny's end of the supervisor's and the fork server's channels."""

    nanny: Nanny

    def __init__(self, order: NannyOrder, fork_server: socket.socket, origin: Origin) -> None:
        self.order, self.fork_server, self.origin = order, fork_server, origin
        self.supervisor = Supervisor(order.plan.supervisor, order.nanny)
        self.events = self.supervisor.events(POOL_EVENTS)
        self.closing: asyncio.Task[Any] | None = None

    async def serve(self, config_in_force: Tree) -> None:
        failure = ""
        try:
            self.nanny = self._make_nanny(config_in_force)
            self.supervisor.dispatch_orders(NANNY_ORDERS.handled_by(self))
            await self.nanny.serve()
        except (Exception, SystemExit) as error:
            failure = f"could not start ({error.__cause__ or error})"
            had_worker = hasattr(self, "nanny") and self.nanny.latest  # whose fault has been told
            if not (had_worker or is_cut_off(error)):
                fault = describe_fault(error, "the worker cannot start")
                self.supervisor.events(PROCESS_EVENTS).failed(self.order.nanny, fault)
        asyncio.get_running_loop().remove_reader(self.supervisor.channel)
        self.events.nanny_closed(self.order.nanny, failure)
        self.supervisor.channel.sock.close()

    def _make_nanny(self, config_in_force: Tree) -> Nanny:
        plan, address = self.order.plan, self.order.address
        planned = plan.workers[self.order.slot]
        # The process's own config also has what imports, preloads and plugins set.
        config = None if plan.config == config_in_force else plan.config
        make = partial(Nanny, listener=self, config=config)
        options = worker_options(plan, self.order.slot, address)
        if planned.cls == CUDA_CLASS:
            return cuda.make_nanny(make, planned, address, options)
        variables = {
            name: one.value
            for name, one in plan.variables.items()
            if one.value not in (None, self.origin.environ.get(name))  # this process is shared
        }
        return make(address, env=variables | planned.env, **options)

    # The supervisor's orders

    def start_worker(self, worker: ProcessId) -> None:
        self.nanny.permit(worker)

    def close(self) -> None:
        self.closing = asyncio.create_task(self.nanny.close_on_order())

    # What the nanny tells and asks

    def preloads_have_run(self, scheduler: str, new_security: dict[str, Any] | None) -> None:
        if new_security:
            path = Path(self.order.plan.scratch, PRELOADS_SECURITY)
            write_privately(path, pickle.dumps(new_security))
        if scheduler != self.order.address:
            self.supervisor.events(WATCH_EVENTS).redirected(scheduler)

    def is_closing(self) -> None:
        self.events.nanny_closing(self.order.nanny)

    def is_killing(self, worker: ProcessId, over_memory: bool) -> None:
        self.events.killed_by_nanny(worker, over_memory)

    async def fork(
        self, worker: ProcessId, target: bytes, queues: list[int], added: dict[str, str]
    ) -> "ForkedWorker":
        ours, theirs = socket.socketpair()
        with theirs:
            FORK_REQUESTS.sender(
                lambda request: _send(self.fork_server, request, [theirs.fileno(), 1, 2, *queues])
            ).fork_worker(self.order.task, worker)
        reader, writer = await asyncio.open_connection(sock=ours)
        writer.write(pickle.dumps(self.origin.inheritance(added, self.nanny.is_pristine, target)))
        process = ForkedWorker(reader, writer)
        await process.read_reply()
        return process


def _send(sock: socket.socket, message: object, fds: list[int]) -> None:
    socket.send_fds(sock, [json.dumps(message).encode()], fds)


class ForkedWorker:
    """The fork server's two replies. A worker that was called off has neither."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.pid: int | None = None
        self.status = 255

    async def read_reply(self) -> None:
        try:
            dispatch(json.loads(await self.reader.readline()), FORK_REPLIES.handled_by(self))
        except (OSError, ValueError):
            self.writer.close()

    def forked(self, pid: int) -> None:
        self.pid = pid

    def ended(self, status: int) -> None:
        self.status = status
        self.writer.close()

    async def wait(self) -> int:
        await self.read_reply()
        return self.status
