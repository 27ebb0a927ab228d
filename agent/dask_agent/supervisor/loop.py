"""The supervisor's I/O: it feeds messages and the time to the agent, and delivers its orders."""

import os
import selectors
import socket
import time
from collections import defaultdict
from contextlib import suppress

from dask_agent.channel import Channel, is_trusted, listen, listen_for_status
from dask_agent.dispatcher import Message, UnknownMessage, dispatch
from dask_agent.leftovers import remove_leftovers
from dask_agent.plan.model import Request
from dask_agent.processes import kill_descendants, reap
from dask_agent.protocol import (
    BOOT_EVENTS,
    FORK_SERVER,
    GREETING,
    LINK,
    PLANNER,
    PROCESS_EVENTS,
    TASK_ORDERS,
    ProcessId,
    TaskId,
)
from dask_agent.supervisor.agent import Agent
from dask_agent.supervisor.context import task_process

_TICK = 0.5
_KEEP_ORDERS_FOR = 10_000  # processes that have not connected; the oldest of them never will


class Peer:
    """A connection, whose first message says who is at the other end."""

    def __init__(self, loop: "Loop", sock: socket.socket) -> None:
        sock.setblocking(False)
        self.loop, self.channel = loop, Channel(sock)
        self.process: ProcessId | None = None
        self.task: TaskId | None = None
        loop.selector.register(self.channel, selectors.EVENT_READ, self)

    def hello(self, process: ProcessId) -> None:
        self.process = process
        self.loop.peers[process] = self
        for order in self.loop.kept.pop(process, ()):
            self.loop.send(process, order)

    def join(self, task: TaskId, environ: dict[str, str]) -> None:
        if self.loop.agent.is_full:
            self.channel.sock.shutdown(socket.SHUT_RDWR)
            return
        self.task = task
        self.hello(task_process(task))
        streams = self.channel.take_fds() or [os.dup(1), os.dup(2)]  # the first task's are ours
        self.loop.add_task(task, environ, [*streams, os.dup(self.channel.fileno())])


class Loop:
    def __init__(self, request: Request, fork_server: int, tasks: socket.socket | None) -> None:
        """`tasks` listens for this host's further tasks."""
        name = f"dask-agent-supervisor/{os.urandom(12).hex()}"
        self.agent = Agent(request, name, shares=tasks is not None)
        self.selector = selectors.DefaultSelector()
        self.peers: dict[ProcessId, Peer] = {}
        self.kept: defaultdict[ProcessId, list[Message]] = defaultdict(list)
        self.task_fds: dict[TaskId, list[int]] = {}  # on their way to the fork server
        self.status_listeners: dict[TaskId, socket.socket] = {}
        self.unflushed: set[Peer] = set()
        self.suspended = 0.0
        self.listeners = [listen(name), tasks] if tasks else [listen(name)]
        for listener in self.listeners:
            self._listen(listener, None)
        Peer(self, socket.socket(fileno=fork_server)).hello(FORK_SERVER)

    def now(self) -> float:
        """A clock that stands still while the job is suspended."""
        return time.monotonic() - self.suspended

    def _listen(self, listener: socket.socket, status_of: TaskId | None) -> None:
        listener.setblocking(False)
        self.selector.register(listener, selectors.EVENT_READ, status_of)

    def add_task(self, task: TaskId, environ: dict[str, str], fds: list[int]) -> None:
        self.task_fds[task] = fds
        self.status_listeners[task] = listen_for_status(task)
        self._listen(self.status_listeners[task], task)
        self.agent.add_task(self.now(), task, environ)

    def run(self) -> None:
        events: list[tuple[ProcessId, Message]] = []
        while True:
            for to, order in self.agent.step(self.now(), events):
                self.send(to, order)
            if not self.agent.roles:
                return
            for task in self.status_listeners.keys() - self.agent.roles.keys():
                self._forget(task)
            self.flush()
            events = self._wait()

    def close(self, fork_server: int) -> None:
        """Kill the tree, and only then let the last tasks go."""
        for listener in self.listeners:
            listener.close()
        kill_descendants(deputy=fork_server)
        for peer in list(self.peers.values()):  # files may have been made since we last read
            for _, message in self._read(peer):
                if message[1] == "made_files":
                    dispatch(message, BOOT_EVENTS.handled_by(self.agent))
        for task, leftovers in self.agent.leftovers.items():
            if owner := self.peers.get(task_process(task)):
                TASK_ORDERS.sender(owner.channel.queue).own(leftovers)
            else:
                remove_leftovers(leftovers)
        for peer in self.peers.values():  # their connections end when this process does
            peer.channel.sock.settimeout(1)
            peer.channel.flush()

    def send(self, to: ProcessId, order: Message) -> None:
        """Orders for a process that has not connected yet are kept until it does."""
        if peer := self.peers.get(to):
            fds = self.task_fds.pop(order[2][0]) if order[1] == "add_task" else []
            peer.channel.queue(order, fds)
            self.unflushed.add(peer)
        else:
            self.kept[to].append(order)
            if len(self.kept) > _KEEP_ORDERS_FOR:
                del self.kept[next(name for name in self.kept if name not in (LINK, PLANNER))]

    def flush(self) -> None:
        for peer in list(self.unflushed):
            peer.channel.flush()
            events = selectors.EVENT_READ
            if peer.channel.unsent:
                events |= selectors.EVENT_WRITE
            else:
                self.unflushed.remove(peer)
            self.selector.modify(peer.channel, events, peer)

    def _forget(self, task: TaskId) -> None:
        listener = self.status_listeners.pop(task)
        self.selector.unregister(listener)
        listener.close()
        for fd in self.task_fds.pop(task, ()):
            os.close(fd)
        if peer := self.peers.get(task_process(task)):  # it removes its own files
            self.agent.leftovers.pop(task, None)
            peer.channel.flush()
            self._close(peer)

    def _wait(self) -> list[tuple[ProcessId, Message]]:
        began = self.now()
        timeout = min(_TICK, max(0, self.agent.next_deadline - began))
        self.selector.select(timeout)
        if (overslept := self.now() - began - timeout) > _TICK:
            self.suspended += overslept + timeout
        for _ in reap():  # orphans that have come to us
            pass
        # A process's last words were written before the fork server's news of its exit. Reading
        # the fork server first, and handling it last, keeps them in that order.
        exits = self._read(self.peers[FORK_SERVER])
        events = []
        for key, _ in self.selector.select(0):
            if not isinstance(key.data, Peer):
                assert isinstance(key.fileobj, socket.socket)
                events += self._accept(key.fileobj, key.data)
            elif key.data.process != FORK_SERVER:
                events += self._read(key.data)
        events += exits
        if FORK_SERVER not in self.peers:
            for to, order in self.agent.step(self.now(), events):
                self.send(to, order)
            self.agent.lose_fork_server()
            return []
        return events

    def _accept(
        self, listener: socket.socket, status_of: TaskId | None
    ) -> list[tuple[ProcessId, Message]]:
        events = []
        with suppress(OSError):  # until nobody else is waiting
            while True:
                sock, _ = listener.accept()
                if not is_trusted(sock):
                    sock.close()
                elif status_of is None:
                    events += self._read(Peer(self, sock))
                else:
                    with sock:
                        sock.setblocking(False)
                        if status_of in self.agent.roles:
                            Channel(sock).send([self.agent.status(status_of)])
        return events

    def _read(self, peer: Peer) -> list[tuple[ProcessId, Message]]:
        events: list[tuple[ProcessId, Message]] = []
        try:
            while True:
                for message in peer.channel.receive():
                    if peer.process:
                        events.append((peer.process, message))
                    else:
                        dispatch(message, GREETING.handled_by(peer))
        except BlockingIOError:
            pass
        except (EOFError, ValueError, UnknownMessage):
            self._close(peer)
            if peer.task:
                self.agent.drop_task(peer.task)
            elif process := peer.process:
                PROCESS_EVENTS.sender(lambda event: events.append((process, event))).hung_up(
                    process
                )
        return events

    def _close(self, peer: Peer) -> None:
        self.selector.unregister(peer.channel)
        self.unflushed.discard(peer)
        peer.channel.sock.close()
        for fd in peer.channel.take_fds():
            os.close(fd)
        if peer.process and self.peers.get(peer.process) is peer:
            del self.peers[peer.process]
