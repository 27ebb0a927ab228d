"""The process that has imported Dask, runs no thread, and forks everything else."""

import gc
import json
import os
import selectors
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from distributed.versions import get_versions

from dask_agent.channel import Channel, Message
from dask_agent.leftovers import remove_leftovers
from dask_agent.plan.model import Plan
from dask_agent.processes import (
    adopt_orphans,
    die_with_parent,
    kill_descendants,
    outlive_parent,
    reap,
)
from dask_agent.runtime import command, forking, nannies, scheduler
from dask_agent.runtime.dask_link import DaskLink
from dask_agent.runtime.fresh import Job
from dask_agent.runtime.port_link import PortLink
from dask_agent.runtime.warm import warm_up_for_workers

_SIGNAL_SPREAD = 0.1  # seconds for a batch system to get from one process to the next


class Child(NamedTuple):
    role: str
    slots: list[int]
    nanny: Channel | None = None  # who waits for its exit


class Template:
    def __init__(self, plan: Plan, supervisor: Channel, leftovers: Message) -> None:
        self.plan, self.supervisor, self.leftovers = plan, supervisor, leftovers
        self.children: dict[int, Child] = {}
        self.requests, self.for_nannies = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.exits, self.wakeup = socket.socketpair()
        self.selector = selectors.PollSelector()
        self.snapshot: forking.Snapshot | None = None
        self.job: Job | None = None  # set in a child

    def serve(self) -> Job:
        """Returns only in a child, so that it runs its job with nothing of ours on the stack."""
        adopt_orphans()
        outlive_parent()  # to kill what a parent-death signal cannot reach
        self.wakeup.setblocking(False)
        signal.set_wakeup_fd(self.wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        self.selector.register(self.supervisor, selectors.EVENT_READ, self._obey)
        self.selector.register(self.requests, selectors.EVENT_READ, self._fork_for_nanny)
        self.selector.register(self.exits, selectors.EVENT_READ, self._report_exits)
        gc.freeze()  # or a child's first collection would copy every page
        self.supervisor.send("ready")
        chores = self._chores()
        while True:
            for key, _ in self.selector.select():
                key.data()
                if self.job:
                    return self.job
                next(chores, None)

    def _chores(self) -> Iterator[None]:
        """A step after each of the first forks, while that child is reaching the scheduler."""
        self.snapshot = forking.Snapshot()
        get_versions()  # which Dask remembers
        yield
        warm_up_for_workers()
        gc.freeze()

    def _obey(self) -> None:
        try:
            messages = self.supervisor.receive()
        except EOFError:
            kill_descendants()
            remove_leftovers(**self.leftovers)
            os._exit(1)
        for message in messages:
            if not self.job:
                getattr(self, "on_" + message.pop("op"))(**message)

    def on_start(self, role: str, slots: list[int] | None = None, address: str = "") -> None:
        plan, slots = self.plan, slots or []
        if self._fork(Child(role, slots)):
            return
        if role == "nannies":
            forker = self.for_nannies.dup()
            self.job = partial(nannies.main, plan, slots, address, forker)
        elif role == "worker":
            assert self.snapshot
            self.job = partial(forking.run_alone, plan, self.snapshot, slots[0], address)
        elif role == "link":
            self.job = partial((PortLink if plan.request.role == "guard" else DaskLink).main, plan)
        elif role == "scheduler":
            self.job = partial(scheduler.main, plan)
        else:
            self.job = partial(command.main, plan, address)
        self._become_child(keep_stdin=role == "command")

    def _fork_for_nanny(self) -> None:
        data, fds, _, _ = socket.recv_fds(self.requests, 256, 16, socket.MSG_CMSG_CLOEXEC)
        nanny = Channel(socket.socket(fileno=fds[0]))
        if pid := self._fork(Child("worker", [json.loads(data)], nanny)):
            nanny.send("forked", pid=pid)
            for fd in fds[1:]:
                os.close(fd)
        else:
            assert self.snapshot
            self.job = partial(forking.run_for_nanny, self.plan, self.snapshot, nanny.sock, fds[1:])
            self._become_child(keep_stdin=False)

    def _fork(self, child: Child) -> int:
        parent = os.getpid()
        sys.stdout and sys.stdout.flush()
        if pid := os.fork():
            self.children[pid] = child
        else:
            die_with_parent(parent)
        return pid

    def _become_child(self, keep_stdin: bool) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        siblings = [child.nanny.sock for child in self.children.values() if child.nanny]
        ours = (self.supervisor.sock, self.requests, self.for_nannies, self.exits, self.wakeup)
        for sock in (*ours, *siblings):
            sock.close()
        if not keep_stdin:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), 0)
        gc.enable()

    def _report_exits(self) -> None:
        self.exits.recv(4096)
        for pid, status in reap():
            if child := self.children.pop(pid, None):
                self.supervisor.send("exited", role=child.role, slots=child.slots, status=status)
                if child.nanny:
                    child.nanny.send("exited", status=status)
                    child.nanny.sock.close()

    def on_signal(self, role: str, slot: int, number: int) -> None:
        for pid, child in self.children.items():
            if child.role == role and slot in (child.slots or [0]):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def on_forward(self, number: int) -> None:
        """Pass a signal on to the command, unless the sender signalled the whole tree."""
        also_ours = signal.sigtimedwait([number], _SIGNAL_SPREAD)
        for pid, child in self.children.items():
            with suppress(ProcessLookupError):
                if child.role == "command" and not (also_ours and os.getpgid(pid) == os.getpgrp()):
                    os.kill(pid, number)

    def on_clear(self) -> None:
        """Kill the nannies, the workers and whatever their tasks started."""
        kept = {pid: c for pid, c in self.children.items() if c.role in ("link", "scheduler")}
        kill_descendants(spare=kept)
        for child in self.children.values():
            if child.nanny:
                child.nanny.sock.close()
        self.children = kept
        self.supervisor.send("cleared")
