"""Every message between the agent's processes.

Events go to the supervisor, and orders come from it. Each group is a Protocol: the sender calls
its methods on a proxy, and the receiver implements it, so mypy checks both ends.
"""

from typing import Any, Literal, Protocol, TypedDict

from dask_agent.dispatcher import Group

TaskId = int  # the pid of the process that the platform started
ProcessId = str  # given by the supervisor, and never given twice: "worker-7"

# There is one of each of these at a time.
FORK_SERVER, PLANNER, LINK, SCHEDULER = "fork server", "planner", "link", "scheduler"
EARLY_COMMAND = "command-early"  # which the fork server starts before it imports Dask


def planner_of(task: TaskId) -> ProcessId:
    return f"{PLANNER}-{task}"


Level = Literal["DEBUG", "INFO", "WARNING", "ERROR"]
DrainReason = Literal["stop", "warning", "lifetime", "replace", "idle"]
CloseCause = Literal[
    "ordered",  # by the supervisor
    "shutdown",  # the scheduler is shutting down
    "asked",  # the scheduler, a client or a plugin wants it gone
    "restart",  # its nanny or a client wants a new one
    "removed",  # the scheduler says that it has removed it
    "cut off",  # its connection broke, or it crashed
    "unknown",
]
# What `worker` becomes where we do not know this Dask's insides.
Fallback = Literal["guard the workers", "guard the command"]


class WorkerInfo(TypedDict):
    name: str | None
    nthreads: int
    memory_limit: int
    card: str | None


class SupervisorConfig(TypedDict):
    """The part of a plan that the supervisor acts on."""

    settings: dict[str, Any]
    workers: list[WorkerInfo]
    nanny: bool
    early_address: str | None  # where nanny preloads may change the address, so they run first
    ignored_signals: list[int]
    target: str
    host: str
    rank: int
    size: int
    local_size: int
    job_hosts: list[str]
    has_early_command: bool
    has_report: bool


class Leftovers(TypedDict, total=False):
    """A task's files, which must go when it does."""

    scratch: str
    pid_file: str
    record: str
    rendezvous: tuple[str, int, int]


class Fault(TypedDict):
    status: int
    cause: str
    traceback: str
    in_dask: bool  # no user code was on the stack


class Exit(TypedDict):
    status: int  # negative for a signal
    cpu_seconds: float
    peak_memory: int
    oom_killed: bool


class Usage(TypedDict):
    tasks: int
    memory: int
    spilled: int


class Removal(TypedDict):
    """The scheduler's own record of a worker's removal."""

    expected: bool
    evicted: bool  # for missing its heartbeats
    running: list[str]  # a few of the tasks that it had
    tasks: int
    results: int  # lost, and to be computed again
    scattered: int  # lost for good


class HandOver(TypedDict):
    removal: Removal | None  # None if the scheduler did not confirm
    moved: int
    tasks_sent_back: int
    actors: int
    shuffles: int


class WorkerStatus(TypedDict):
    name: str
    state: str
    card: str | None
    memory: int | None
    memory_limit: int
    restarts: int
    deaths: int
    unheard_for: int | None  # seconds, if that is longer than usual


class Status(TypedDict):
    """What `health` and `status` are told."""

    pid: int
    role: str
    scheduler: str
    trouble: str | None
    workers: list[WorkerStatus]


class Greeting(Protocol):
    """The first message on a connection to the supervisor."""

    def hello(self, process: ProcessId) -> None: ...
    def join(self, task: TaskId, environ: dict[str, str]) -> None:
        """A further task of this host asks to share. It sends its stdout and stderr along."""


class TaskEvents(Protocol):
    def signalled(self, number: int, from_terminal: bool) -> None: ...


class TaskOrders(Protocol):
    def admit(self) -> None:
        """A task whose connection ends before this starts a supervisor of its own."""

    def set_up_log(self, log_format: str, rank: int | None) -> None: ...
    def log(self, level: Level, event: str, text: str, worker: str | None) -> None: ...
    def show_traceback(self, text: str) -> None: ...
    def own(self, leftovers: Leftovers) -> None: ...
    def exit(self, status: int, cause: str) -> None: ...


class BootEvents(Protocol):
    """From the planner and the fork server, until a task can start."""

    def made_files(self, task: TaskId, leftovers: Leftovers) -> None: ...
    def planned(
        self, task: TaskId, config: SupervisorConfig, summary: list[str], packed_plan: str
    ) -> None: ...
    def refused(self, task: TaskId, fault: Fault) -> None: ...
    def imported(self, fallback: Fallback | None, notices: list[str]) -> None: ...
    def import_failed(self, fault: Fault) -> None: ...


class ProcessEvents(Protocol):
    def exited(self, process: ProcessId, exit: Exit) -> None: ...
    def failed(self, process: ProcessId, fault: Fault) -> None: ...
    def hung_up(self, process: ProcessId) -> None: ...
    def noticed(self, text: str) -> None:
        """Something that the user should know, and that changes nothing."""

    def announced(self, text: str) -> None:
        """The same, for good news."""

    def registered(self, record: str) -> None:
        """A scheduler has made the folder in which its owner finds it."""


class WatchEvents(Protocol):
    """News of the scheduler, from the link, the nannies and the workers."""

    def answered(
        self, address: str, id: str | None, authenticated: bool, mismatch: str
    ) -> None: ...
    def unreachable(self, cause: str) -> None: ...
    def heard(self, heartbeat_interval: float | None) -> None: ...
    def unanswered(self, seconds: float) -> None: ...
    def redirected(self, address: str) -> None: ...


class PoolEvents(Protocol):
    """News of one worker or nanny."""

    def joined(self, worker: ProcessId, address: str) -> None: ...
    def name_taken(self, worker: ProcessId, name: str) -> None: ...
    def used(self, worker: ProcessId) -> None:
        """It has been given its first task or data."""

    def reported(self, worker: ProcessId, usage: Usage) -> None: ...
    def closing(self, worker: ProcessId, cause: CloseCause, dasks_reason: str) -> None: ...
    def killed_by_nanny(self, worker: ProcessId, over_memory: bool) -> None: ...
    def removed(self, worker: ProcessId, removal: Removal | None) -> None: ...
    def nanny_closing(self, nanny: ProcessId) -> None: ...
    def nanny_closed(self, nanny: ProcessId, failure: str) -> None: ...


class DrainEvents(Protocol):
    """Reasons for a worker to leave, and how its leaving goes."""

    def signalled(self, worker: ProcessId) -> None: ...
    def idle(self, worker: ProcessId) -> None: ...
    def expired(self, worker: ProcessId, restart: bool) -> None: ...
    def card_failed(self, worker: ProcessId, error: str) -> None: ...
    def draining(self, worker: ProcessId) -> None: ...
    def stayed(self, worker: ProcessId) -> None: ...
    def drained(self, worker: ProcessId, hand_over: HandOver) -> None: ...
    def job_ending(self, seconds: float) -> None: ...


class RendezvousEvents(Protocol):
    def command_ended(self) -> None: ...


class SchedulerEvents(Protocol):
    """From a scheduler that we started."""

    def serving(self, address: str) -> None: ...


class AssemblyEvents(Protocol):
    """From the scheduler of a `run`."""

    def task_joined(self, rank: int, host: str) -> None: ...
    def client_connected(self) -> None: ...
    def summed_up(self, lines: list[str]) -> None: ...


class GuestEvents(Protocol):
    """From the preload in each worker of a guarded command, which writes them out by hand."""

    def joined(self, command: ProcessId, guest: ProcessId) -> None: ...
    def left(self, guest: ProcessId, dismissed: bool) -> None: ...


class PlannerOrders(Protocol):
    def plan(self, task: TaskId, request: dict[str, Any], is_alone: bool) -> None:
        """`is_alone` if no other task shares the fork server."""

    def finish(self) -> None: ...


class BootOrders(Protocol):
    """To the fork server before it has imported distributed, in this order."""

    def start_planner(self, supervisor: str) -> None: ...
    def import_for(self, task: TaskId, packed_plan: str) -> None: ...


class ForkServerOrders(Protocol):
    def add_task(self, task: TaskId, packed_plan: str) -> None:
        """Comes with the task's stdout, its stderr and its connection to the supervisor."""

    def remove_task(self, task: TaskId) -> None: ...
    def start_link(self) -> None: ...
    def start_scheduler(self, task: TaskId) -> None: ...
    def start_command(self, task: TaskId, command: ProcessId, address: str) -> None: ...
    def start_nanny(self, task: TaskId, nanny: ProcessId, slot: int, address: str) -> None: ...
    def start_worker(self, task: TaskId, worker: ProcessId, slot: int, address: str) -> None: ...
    def kill(self, process: ProcessId) -> None:
        """Kill it and its descendants. Its exit is reported even if it never started."""

    def kill_orphans(self) -> None: ...
    def send_signal(self, process: ProcessId, number: int) -> None: ...
    def forward_signal(self, process: ProcessId, number: int) -> None: ...


class ForkRequests(Protocol):
    """From a nanny to the fork server. It sends a socket and the worker's queues along."""

    def fork_worker(self, task: TaskId, worker: ProcessId) -> None: ...


class ForkReplies(Protocol):
    def forked(self, pid: int) -> None: ...
    def ended(self, status: int) -> None: ...


class WatchOrders(Protocol):
    """To any link."""

    def repeat(self) -> None:
        """Say again whether the scheduler answers, for a task that has only now begun."""

    def redirect(self, address: str) -> None: ...
    def probe(self) -> None: ...


class PoolOrders(Protocol):
    """To a link that speaks Dask's protocol, as a guard's does not."""

    def announce(self, rank: int) -> None:
        """This task's workers have joined."""

    def retire(self, address: str) -> None: ...
    def remove(self, worker: ProcessId, address: str, expected: bool) -> None: ...
    def warn_clients(self, text: str) -> None: ...


class NannyOrders(Protocol):
    def start_worker(self, worker: ProcessId) -> None: ...
    def close(self) -> None: ...


class WorkerOrders(Protocol):
    def drain(self, reason: DrainReason, seconds: float, siblings: list[str]) -> None:
        """`seconds` are left until it is killed, and `siblings` are leaving with it."""

    def close(self) -> None: ...


class GuestOrders(Protocol):
    def retire(self) -> None: ...


class SchedulerOrders(Protocol):
    def open(self) -> None:
        """No further task is waited for, and the command may connect."""

    def sum_up(self) -> None:
        """Write the report, and say how the workers were used."""

    def close(self) -> None: ...


GREETING = Group[Greeting](Greeting)
TASK_EVENTS = Group[TaskEvents](TaskEvents)
BOOT_EVENTS = Group[BootEvents](BootEvents)
PROCESS_EVENTS = Group[ProcessEvents](ProcessEvents)
WATCH_EVENTS = Group[WatchEvents](WatchEvents)
POOL_EVENTS = Group[PoolEvents](PoolEvents)
DRAIN_EVENTS = Group[DrainEvents](DrainEvents)
RENDEZVOUS_EVENTS = Group[RendezvousEvents](RendezvousEvents)
SCHEDULER_EVENTS = Group[SchedulerEvents](SchedulerEvents)
ASSEMBLY_EVENTS = Group[AssemblyEvents](AssemblyEvents)
GUEST_EVENTS = Group[GuestEvents](GuestEvents)

TASK_ORDERS = Group[TaskOrders](TaskOrders)
BOOT_ORDERS = Group[BootOrders](BootOrders)
PLANNER_ORDERS = Group[PlannerOrders](PlannerOrders)
FORK_SERVER_ORDERS = Group[ForkServerOrders](ForkServerOrders)
WATCH_ORDERS = Group[WatchOrders](WatchOrders)
POOL_ORDERS = Group[PoolOrders](PoolOrders)
NANNY_ORDERS = Group[NannyOrders](NannyOrders)
WORKER_ORDERS = Group[WorkerOrders](WorkerOrders)
GUEST_ORDERS = Group[GuestOrders](GuestOrders)
SCHEDULER_ORDERS = Group[SchedulerOrders](SchedulerOrders)

FORK_REQUESTS = Group[ForkRequests](ForkRequests)
FORK_REPLIES = Group[ForkReplies](ForkReplies)
