"""The tasks that one supervisor serves, each with a role. There is no I/O here."""

import math
from collections.abc import Iterable

from dask_agent.config.settings import read_settings
from dask_agent.dispatcher import Message, UnknownMessage, dispatch
from dask_agent.exits import CANNOT_START
from dask_agent.plan.model import Request
from dask_agent.protocol import (
    BOOT_EVENTS,
    BOOT_ORDERS,
    FORK_SERVER,
    PLANNER,
    PLANNER_ORDERS,
    Fallback,
    Fault,
    Leftovers,
    ProcessId,
    Status,
    SupervisorConfig,
    TaskId,
)
from dask_agent.supervisor.boot import Boot
from dask_agent.supervisor.context import Context, task_process
from dask_agent.supervisor.guard import CommandGuard, WorkerGuard
from dask_agent.supervisor.role import Role
from dask_agent.supervisor.run import FirstTask, OtherTask
from dask_agent.supervisor.scheduler import Scheduler
from dask_agent.supervisor.workers import Workers

Order = tuple[ProcessId, Message]

_CARRY_SECRETS = ("plan", "import_for", "add_task")  # in the environment and the config


class Agent:
    """An event from a task goes to its role. Any other goes to all, and each knows its own."""

    def __init__(self, request: Request, supervisor: str, shares: bool) -> None:
        self.request, self.supervisor, self.shares = request, supervisor, shares
        self.roles: dict[TaskId, Role] = {}
        self.leftovers: dict[TaskId, Leftovers] = {}
        self.is_imported = False
        self.fallback: Fallback | None = None
        self.is_full = False  # every task that the launch has on this host has come
        self._admitted = 0
        self._notices: list[str] = []
        self._is_importing = False
        self._orders: list[Order] = []

    @property
    def next_deadline(self) -> float:
        return min((role.context.next_deadline for role in self.roles.values()), default=math.inf)

    def add_task(self, now: float, task: TaskId, environ: dict[str, str]) -> None:
        context, settings = Context(task, now), read_settings(self.request.flags)
        self.leftovers[task] = context.leftovers
        self.roles[task] = Boot(context, self.request.role, settings)
        context.task_process.admit()
        context.task_process.set_up_log(settings.log_format, None)
        request = self.request._replace(environ=environ)._asdict()
        if not self._admitted:
            context.orders_for(FORK_SERVER, BOOT_ORDERS).start_planner(self.supervisor)
        context.orders_for(PLANNER, PLANNER_ORDERS).plan(task, request, is_alone=not self.shares)
        self._admitted += 1

    def drop_task(self, task: TaskId) -> None:
        """It has its outcome, or was killed."""
        if role := self.roles.pop(task, None):
            if not isinstance(role, Boot):
                role.context.fork_server.remove_task(task)
            self._collect(role)

    def step(self, now: float, events: Iterable[tuple[ProcessId, Message]]) -> list[Order]:
        for role in self.roles.values():
            role.context.now = now
        for sender, message in events:
            self._handle(sender, message)
        for task in list(self.roles):
            self._settle(task)
        orders, self._orders = self._orders, []
        return orders

    def _handle(self, sender: ProcessId, message: Message) -> None:
        if message[0] == BOOT_EVENTS.name:
            dispatch(message, BOOT_EVENTS.handled_by(self))
            self._end_boots()  # at once, since the next event may be an early command's exit
            return
        for task, role in self.roles.items():
            if role.outcome or (sender.startswith("task-") and sender != task_process(task)):
                continue
            if role.settings.verbose:
                role.context.log("event", f"from {sender}: {_describe(message)}", "DEBUG")
            try:
                dispatch(message, *role.handlers)
            except UnknownMessage as unknown:
                if not isinstance(role, Boot):  # to which the other tasks' news means nothing yet
                    role.context.log("unknown", f"{sender} sent {unknown}, in vain", "WARNING")

    def _end_boots(self) -> None:
        for task, role in self.roles.items():
            if isinstance(role, Boot) and role.is_planned and self.is_imported and not role.outcome:
                self.roles[task] = self._take_over(role)

    def _settle(self, task: TaskId) -> None:
        role = self.roles[task]
        if not role.outcome:
            role.context.fire_timers()
        if not role.outcome:
            role.settle()
        if role.outcome:
            role.context.task_process.exit(*role.outcome)
            self.drop_task(task)
        else:
            self._collect(role)

    def _collect(self, role: Role) -> None:
        orders, role.context.orders = role.context.orders, []
        for to, message in orders:
            if role.settings.verbose and not to.startswith("task-"):
                role.context.log("order", f"to {to}: {_describe(message)}", "DEBUG")
                self._orders.append(role.context.orders.pop())
            self._orders.append((to, message))

    def _take_over(self, boot: Boot) -> Role:
        context, config, request = boot.context, boot.config, self.request
        boot.deadline.cancel()
        context.fork_server.add_task(context.task, boot.packed_plan)
        for notice in self._notices:
            boot.noticed(notice)
        role: Role
        if request.role == "run":
            role = OtherTask(context, config) if config["rank"] else FirstTask(context, config)
        elif request.role == "scheduler":
            role = Scheduler(context, config)
        elif request.role == "worker" and not self.fallback:
            role = Workers(context, config)
        elif self.fallback == "guard the workers" or (
            request.command_is_dask and not self.fallback
        ):
            role = WorkerGuard(context, config)
        else:
            role = CommandGuard(context, config, is_dask=request.role == "worker")
        for number in boot.warnings:
            role.signalled(number, from_terminal=False)
        return role

    def made_files(self, task: TaskId, leftovers: Leftovers) -> None:
        self.leftovers.setdefault(task, Leftovers()).update(leftovers)
        if role := self.roles.get(task):
            role.context.task_process.own(self.leftovers[task])

    def planned(
        self, task: TaskId, config: SupervisorConfig, summary: list[str], packed_plan: str
    ) -> None:
        if not isinstance(boot := self.roles.get(task), Boot):
            return
        boot.planned(config, packed_plan)
        rank = config["rank"] if config["size"] > 1 else None
        boot.context.task_process.set_up_log(boot.settings.log_format, rank)
        for line in summary:
            boot.context.log("plan", line)
        if not self._is_importing:
            self._is_importing = True
            boot.context.orders_for(FORK_SERVER, BOOT_ORDERS).import_for(task, packed_plan)
        expected = config["local_size"] if self.shares else 1
        unplanned = (isinstance(role, Boot) and not role.is_planned for role in self.roles.values())
        if self._admitted >= expected and not any(unplanned):
            self.is_full = True
            boot.context.orders_for(PLANNER, PLANNER_ORDERS).finish()

    def refused(self, task: TaskId, fault: Fault) -> None:
        if role := self.roles.get(task):
            role.fail(fault)

    def imported(self, fallback: Fallback | None, notices: list[str]) -> None:
        self.is_imported, self.fallback, self._notices = True, fallback, notices

    def import_failed(self, fault: Fault) -> None:
        for role in self.roles.values():
            role.fail(fault)

    def lose_fork_server(self) -> None:
        """Its children die with it."""
        cause = "the process that forks the workers died; see above, or look for an OOM kill"
        for role in self.roles.values():
            role.end(CANNOT_START, cause)
            role.conclude()

    def status(self, task: TaskId) -> Status:
        role = self.roles[task]
        return Status(
            pid=task,
            role=self.request.role,
            scheduler=role.scheduler_address(),
            trouble=f"stopping: {role.ending.cause}" if role.ending else role.trouble(),
            workers=role.workers(),
        )


def _describe(message: Message) -> str:
    _, method, args, kwargs = message
    if method in _CARRY_SECRETS:
        return str(method)
    return f"{method}({', '.join(map(repr, [*args, *kwargs.values()]))})"
