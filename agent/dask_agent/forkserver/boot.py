"""The fork server's first steps: import Dask, have a plan made, and go on importing meanwhile."""

import gc
import os
import socket
from importlib import import_module

from dask_agent.channel import Channel
from dask_agent.child import exit_on_error
from dask_agent.config.files import import_dask
from dask_agent.dispatcher import dispatch
from dask_agent.plan.model import Plan
from dask_agent.plan.packing import unpack_plan
from dask_agent.processes import die_with_parent, fork
from dask_agent.protocol import BOOT_EVENTS, BOOT_ORDERS, PLANNER, TaskId
from dask_agent.rendezvous import forget_ended_run

_FAILED = "dask-agent could not start"
# distributed must wait for the plan, since it reads config as it is imported. These need not.
_MEANWHILE = ("dask_agent.forkserver.importing", "tornado.web", "click")


def main(fd: int, supervisor: int) -> None:
    die_with_parent(supervisor)
    gc.disable()  # imports make little garbage, and looking for it is a tenth of their time
    boot = Boot(Channel(socket.socket(fileno=fd)))
    with exit_on_error(boot.events.import_failed, _FAILED):
        forget_ended_run(os.environ)
        import_dask()
        while not boot.planned:
            dispatch(boot.channel.wait(), BOOT_ORDERS.handled_by(boot))

        from dask_agent.forkserver.importing import prepare_to_import

        import_and_serve = prepare_to_import(*boot.planned, fd)
    boot.channel.sock.detach()
    import_and_serve()


class Boot:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.events = BOOT_EVENTS.sender(channel.send)
        self.planned: tuple[TaskId, Plan] | None = None

    def start_planner(self, supervisor: str) -> None:
        parent = os.getpid()
        if not fork():
            die_with_parent(parent)
            self.channel.sock.close()
            _become_planner(supervisor)
        for name in _MEANWHILE:
            import_module(name)

    def import_for(self, task: TaskId, packed_plan: str) -> None:
        self.planned = task, unpack_plan(packed_plan)


def _become_planner(supervisor: str) -> None:
    channel = Channel.connect(supervisor, PLANNER)
    with exit_on_error(BOOT_EVENTS.sender(channel.send).import_failed, _FAILED):
        from dask_agent.planner.main import Planner

        Planner(supervisor, channel).serve()
