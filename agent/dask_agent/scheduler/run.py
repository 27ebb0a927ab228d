"""The private scheduler of a `run`."""

import asyncio
import html
import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import SchedulerPlugin

from dask_agent.child import Supervisor
from dask_agent.closed.dashboard import dashboard_link
from dask_agent.compat.server import start_report
from dask_agent.plan.model import Plan
from dask_agent.private_files import write_privately
from dask_agent.processes import add_cpus
from dask_agent.protocol import ASSEMBLY_EVENTS, SCHEDULER_EVENTS, SCHEDULER_ORDERS
from dask_agent.redact import redact
from dask_agent.scheduler.build import OwnScheduler
from dask_agent.scheduler.usage import JobUsage


class Host(SchedulerPlugin):
    """Serves one `run`, counts its tasks in, and sums it up."""

    name = "dask-agent-run"

    def __init__(self, plan: Plan, supervisor: Supervisor) -> None:
        assert plan.rendezvous
        self.plan, self.supervisor, self.rendezvous = plan, supervisor, plan.rendezvous
        self.events = supervisor.events(ASSEMBLY_EVENTS)
        if plan.settings.tls:
            keys: str | None = self.rendezvous.keys
        else:  # at an address of the user's choosing, the dashboard is then as open as the port
            keys = None if "dashboard_address" in plan.request.flags else ""
        self.own = OwnScheduler(plan, supervisor, keys)
        self.folder = Path.cwd()  # the report's, since we may follow the script to another
        self._summing_up: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        hosting, flags = self.plan.hosting, self.plan.request.flags
        add_cpus(hosting.cpus)
        scheduler = self.scheduler = self.own.build(
            host=hosting.host,
            port=hosting.reserved_port,
            protocol=hosting.protocol,
            dashboard=flags.get("dashboard", True),
            dashboard_address=flags.get("dashboard_address", f"{hosting.host}:0"),
        )
        scheduler.handlers["dask_agent_joined"] = self.count_in
        await scheduler
        scheduler.add_plugin(self)
        self.usage = JobUsage(scheduler)
        self.report = start_report(scheduler) if "report" in flags else None
        self.supervisor.dispatch_orders(SCHEDULER_ORDERS.handled_by(_Orders(self)))
        identity = {
            "address": scheduler.address,
            "id": scheduler.id,
            "dashboard": dashboard_link(scheduler),
        }
        write_privately(self.rendezvous.scheduler_file, json.dumps(identity).encode())
        self.supervisor.events(SCHEDULER_EVENTS).serving(scheduler.address)
        await scheduler.finished()
        self.own.forget()
        os._exit(0)

    def count_in(self, rank: int, host: str) -> None:
        self.events.task_joined(rank, host)

    def add_client(self, scheduler: Any, client: str) -> None:
        self.events.client_connected()

    async def before_close(self, reason: str = "") -> None:
        """The command may end the cluster itself, with `client.shutdown()`."""
        await self.sum_up()

    def sum_up(self) -> "asyncio.Task[None]":
        self._summing_up = self._summing_up or asyncio.create_task(self._sum_up())
        return self._summing_up

    async def _sum_up(self) -> None:
        lines = self.usage.lines()
        if self.report:
            path = Path(self.plan.request.flags["report"])
            try:
                page = await self.report(html.escape(redact(shlex.join(self.plan.request.command))))
                (self.folder / path).write_text(page, encoding="utf-8")
                lines.append(f"the performance report is in {path}")
            except Exception as error:
                self.supervisor.notice(f"could not write --report {path}: {error!r}")
        self.events.summed_up(lines)


class _Orders:
    """Apart from the plugin, whose `close` is Dask's to call."""

    def __init__(self, host: Host) -> None:
        self.host = host

    def open(self) -> None:
        host = self.host
        host.usage.begin()
        # A lone task with no workers is waiting for some that we know nothing of.
        host.own.unrunnable.is_final = bool(host.plan.workers) or host.plan.task.size > 1
        with suppress(FileNotFoundError):
            os.unlink(host.rendezvous.starting)

    def sum_up(self) -> None:
        self.host.sum_up()

    def close(self) -> None:
        self.closing = asyncio.create_task(self.host.scheduler.close())
