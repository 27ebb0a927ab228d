"""The process that has imported Dask, runs no thread, and forks everything else."""

import gc
import json
import os
import resource
import selectors
import shutil
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from dask_agent import processes
from dask_agent.channel import Channel
from dask_agent.dispatcher import dispatch
from dask_agent.forkserver import forking, jobs, warm
from dask_agent.forkserver.fallback import as_guarded
from dask_agent.forkserver.jobs import Child, NannyOrder
from dask_agent.forkserver.oom import OomCounter
from dask_agent.forkserver.reexec import Job
from dask_agent.forkserver.tasks import ServedTask
from dask_agent.plan.model import Plan
from dask_agent.plan.packing import unpack_plan
from dask_agent.protocol import (
    EARLY_COMMAND,
    FORK_REPLIES,
    FORK_REQUESTS,
    FORK_SERVER_ORDERS,
    LINK,
    PROCESS_EVENTS,
    SCHEDULER,
    Exit,
    Fallback,
    ProcessId,
    TaskId,
)

_SIGNAL_SPREAD = 0.1  # seconds for a batch system to get from one process to the next
_BEFORE_ANOTHER_FORK = 0.5
_NEVER_RAN = Exit(status=-signal.SIGKILL, cpu_seconds=0, peak_memory=0, oom_killed=False)


def _leave_terminal() -> None:
    """Its Ctrl-C and Ctrl-Z are for the command, and would reach the subprocesses of tasks too."""
    with suppress(OSError):  # with no terminal, stay in the group that a batch system signals
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
        os.setsid()


class ForkServer:
    def __init__(
        self, plan: Plan, supervisor: Channel, fallback: Fallback | None, has_hazard: bool
    ) -> None:
        self.plan, self.supervisor, self.fallback = plan, supervisor, fallback
        self.events = PROCESS_EVENTS.sender(supervisor.send)
        self.snapshot = forking.Snapshot(plan, has_hazard)
        self.tasks: dict[TaskId, ServedTask] = {}
        self.children: list[Child] = []
        self.cancelled: set[ProcessId] = set()  # killed before their nanny asked for them
        self.requests, self.for_nannies = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.exits, self.wakeup = socket.socketpair()
        self.oom: OomCounter | None = None
        self._request_fds: list[int] = []
        self._cannot_fork = False

    def adopt_command(self, task: TaskId, pid: int) -> None:
        self.children.append(Child({EARLY_COMMAND: task}, lambda: None, pid, is_command=True))

    def serve(self) -> Job:
        """Returns only in a child, so that it runs its job with nothing of ours on the stack."""
        processes.adopt_orphans()
        processes.outlive_parent()
        processes.raise_open_files_limit()
        self.wakeup.setblocking(False)
        signal.set_wakeup_fd(self.wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        selector = selectors.PollSelector()
        selector.register(self.supervisor, selectors.EVENT_READ, self._read_orders)
        selector.register(self.requests, selectors.EVENT_READ, self._read_request)
        selector.register(self.exits, selectors.EVENT_READ, self._report_exits)
        gc.freeze()  # or a child's first collection would copy every page
        chores = self._chores()
        while True:
            for key, _ in selector.select(_BEFORE_ANOTHER_FORK if self._cannot_fork else None):
                key.data()
            wished = [child for child in self.children if not child.pid]
            for child in wished:
                if self._fork(child) == 0:
                    return partial(self._run_as_child, child)
            if wished:
                next(chores, None)

    def _chores(self) -> Iterator[None]:
        """A step after each of the first forks, while that child is reaching the scheduler."""
        self.oom = OomCounter()
        if self.plan.workers and not self.fallback:
            warm.warm_up_for_nannies()
            if self.plan.nanny:
                yield
            warm.warm_up_for_workers()
            self.snapshot.note_files()
            gc.freeze()

    def _read_orders(self) -> None:
        try:
            for order in self.supervisor.receive():
                dispatch(order, FORK_SERVER_ORDERS.handled_by(self))
        except EOFError:
            processes.kill_descendants()
            for task in self.tasks.values():  # in case that it was killed too
                shutil.rmtree(task.plan.scratch, ignore_errors=True)
            os._exit(1)

    def _read_request(self) -> None:
        data, self._request_fds, _, _ = socket.recv_fds(self.requests, 4096, 16)
        dispatch(json.loads(data), FORK_REQUESTS.handled_by(self))

    def _fork(self, child: Child) -> int | None:
        """None if it failed, in which case it is tried again."""
        parent = os.getpid()
        if sys.stdout:
            sys.stdout.flush()
        try:
            child.pid = processes.fork()
        except OSError as error:
            if not self._cannot_fork:
                self.events.noticed(
                    f"cannot fork ({error.strerror}; see ulimit -u), and keeps trying"
                )
            self._cannot_fork = True
            return None
        if child.pid == 0:
            processes.die_with_parent(parent)
            return 0
        self._cannot_fork = False
        if child.nanny:
            FORK_REPLIES.sender(child.nanny.send).forked(child.pid)
        for fd in child.fds:
            os.close(fd)
        child.fds = ()
        return child.pid

    def _run_as_child(self, child: Child) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        owners = set(child.owners.values())
        if len(owners) == 1 and (task := self.tasks.get(owners.pop() or 0)):
            task.enter(self.plan)
        for task in self.tasks.values():
            task.close()
        for other in self.children:
            if other is not child:
                other.release()
        for sock in (self.supervisor.sock, self.requests, self.exits, self.wakeup):
            sock.close()
        if not child.nannies:
            self.for_nannies.close()
            resource.setrlimit(resource.RLIMIT_NOFILE, self.snapshot.open_files)
        if not child.is_command:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), 0)
            if self.plan.request.role == "run":
                _leave_terminal()
        gc.enable()
        child.job()

    def _report_exits(self) -> None:
        self.exits.recv(4096)
        for pid, status, usage in processes.reap():
            if child := next((child for child in self.children if child.pid == pid), None):
                by_oom = status == -signal.SIGKILL and self.oom and self.oom.explains_a_kill()
                exit = Exit(
                    status=status,
                    cpu_seconds=usage.ru_utime + usage.ru_stime,
                    peak_memory=usage.ru_maxrss << 10,
                    oom_killed=bool(by_oom),
                )
                self._forget(child, exit)

    def _forget(self, child: Child, exit: Exit) -> None:
        self.children.remove(child)
        for process in child.owners:
            self.events.exited(process, exit)
        if child.nanny and child.pid:
            FORK_REPLIES.sender(child.nanny.send).ended(exit["status"])
        child.release()

    def _find(self, process: ProcessId) -> Child | None:
        return next((child for child in self.children if process in child.owners), None)

    # Orders

    def add_task(self, task: TaskId, packed_plan: str) -> None:
        plan = unpack_plan(packed_plan)
        if self.fallback:
            plan = as_guarded(plan, self.fallback)
        self.tasks[task] = ServedTask(task, plan, *self.supervisor.take_fds(3))

    def remove_task(self, task: TaskId) -> None:
        for child in list(self.children):
            for process in [name for name, owner in child.owners.items() if owner == task]:
                self.kill(process)
        self.tasks.pop(task).close()

    def start_link(self) -> None:
        if not self._find(LINK):
            is_guard = self.plan.request.role == "guard" or self.fallback is not None
            self.children.append(Child({LINK: None}, partial(jobs.link, self.plan, is_guard)))

    def start_scheduler(self, task: TaskId) -> None:
        job = partial(jobs.scheduler, self.tasks[task].plan)
        self.children.append(Child({SCHEDULER: task}, job))

    def start_command(self, task: TaskId, command: ProcessId, address: str) -> None:
        job = partial(jobs.command, self.tasks[task].plan, command, address)
        self.children.append(Child({command: task}, job, is_command=True))

    def start_nanny(self, task: TaskId, nanny: ProcessId, slot: int, address: str) -> None:
        """Nannies that are ordered together share a process, as those of `dask worker` do."""
        plan = self.tasks[task].plan
        order = NannyOrder(task, nanny, plan, slot, address)
        for child in self.children:
            # A preload may change its whole process, which must not reach another task's workers.
            may_join = task in child.owners.values() or not plan.has_nanny_preloads
            if child.nannies and not child.pid and may_join:
                child.owners[nanny] = task
                child.nannies.append(order)
                return
        orders = [order]
        job = partial(jobs.nannies, orders, self.snapshot, self.for_nannies)
        self.children.append(Child({nanny: task}, job, nannies=orders))

    def start_worker(self, task: TaskId, worker: ProcessId, slot: int, address: str) -> None:
        plan = self.tasks[task].plan
        job = partial(forking.run_alone, plan, self.snapshot, worker, slot, address)
        self.children.append(Child({worker: task}, job))

    def fork_worker(self, task: TaskId, worker: ProcessId) -> None:
        fds = self._request_fds
        if worker in self.cancelled or task not in self.tasks:
            self.cancelled.discard(worker)
            for fd in fds:
                os.close(fd)
            return
        nanny, queues = socket.socket(fileno=fds[0]), fds[1:]
        plan = self.tasks[task].plan
        job = partial(forking.run_for_nanny, plan, self.snapshot, worker, nanny, queues)
        self.children.append(Child({worker: task}, job, nanny=Channel(nanny), fds=tuple(queues)))

    def kill(self, process: ProcessId) -> None:
        child = self._find(process)
        if not child:
            self.cancelled.add(process)
            self.events.exited(process, _NEVER_RAN)
        elif len(child.owners) > 1:  # the other nannies of its process go on
            del child.owners[process]
            self.events.exited(process, _NEVER_RAN)
        elif child.pid:
            processes.kill_trees([child.pid])
        else:
            self._forget(child, _NEVER_RAN)

    def kill_orphans(self) -> None:
        processes.kill_descendants(spare={child.pid for child in self.children})

    def send_signal(self, process: ProcessId, number: int) -> None:
        if (child := self._find(process)) and child.pid:
            processes.send_signal(child.pid, number)

    def forward_signal(self, process: ProcessId, number: int) -> None:
        """Pass a signal on, unless the sender signalled the whole tree."""
        also_ours = signal.sigtimedwait([number], _SIGNAL_SPREAD)
        if (child := self._find(process)) and child.pid:
            with suppress(ProcessLookupError):
                if not (also_ours and os.getpgid(child.pid) == os.getpgrp()):
                    os.kill(child.pid, number)
