"""The tasks of one launch on one host compare the GPUs that they see.

The first to bind an abstract socket, named for the launch, collects what each task sees, and sends
the whole list to all of them. Such a socket is no file, and goes with its process.
"""

import hashlib
import os
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from dask_agent.channel import Channel, peer_uid
from dask_agent.detect.host import Host
from dask_agent.detect.task import Task

_RETRY_PERIOD = 0.01
_MESSAGE_TIMEOUT = 5.0


class View(NamedTuple):
    """What one task sees."""

    local_rank: int
    cards: tuple[tuple[str, int], ...]  # the UUID and position of each, the most wanted first


class Comparison(NamedTuple):
    views: tuple[View, ...]  # of the tasks that came, the same for all of them
    ours: int  # our position in that


def address_for(host: Host, task: Task) -> str:
    launch = repr((host.name, task.platform, task.job, task.element, task.step))
    digest = hashlib.sha256(launch.encode(errors="replace")).hexdigest()[:32]
    return f"\0dask-gpus-{os.getuid()}-{digest}"


def compare_views(host: Host, task: Task, view: View, wait: float) -> Comparison:
    """Waits until every task has come, or for `wait` seconds after the first."""
    address = address_for(host, task)
    deadline = time.monotonic() + wait
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as sock:
            try:
                sock.bind(address)
            except OSError:
                # The collector may not be listening yet, or may just have left.
                with suppress(OSError, EOFError, ValueError):
                    return _report(sock, address, view, wait)
            else:
                return _collect(sock, view, task.local_size, deadline)
        time.sleep(_RETRY_PERIOD)
    return Comparison((view,), 0)


def _collect(listener: socket.socket, view: View, expected: int, deadline: float) -> Comparison:
    arrivals: list[tuple[View, Channel | None]] = [(view, None)]
    with ExitStack() as connections:
        listener.listen(expected)
        while len(arrivals) < expected and (left := deadline - time.monotonic()) > 0:
            listener.settimeout(left)
            with suppress(OSError, EOFError, ValueError, TypeError):
                sibling = _channel(connections.enter_context(listener.accept()[0]))
                sibling.sock.settimeout(_MESSAGE_TIMEOUT)
                arrivals.append((_view(sibling.wait()), sibling))
        listener.close()

        arrivals.sort(key=lambda arrival: arrival[0].local_rank)
        views = tuple(view for view, _ in arrivals)
        for position, (_, channel) in enumerate(arrivals):
            if channel:
                channel.send([views, position])
            else:
                ours = position
    return Comparison(views, ours)


def _report(sock: socket.socket, address: str, view: View, wait: float) -> Comparison:
    sock.settimeout(wait + _MESSAGE_TIMEOUT)
    sock.connect(address)
    collector = _channel(sock)
    collector.send(list(view))
    try:
        views, ours = collector.wait()
    except TimeoutError:
        # The collector is frozen, and may yet give any of our cards to the others.
        return Comparison((view._replace(cards=()),), 0)
    return Comparison(tuple(map(_view, views)), ours)


def _channel(sock: socket.socket) -> Channel:
    if peer_uid(sock) != os.geteuid():
        sock.close()
        raise PermissionError("the peer is another user")
    return Channel(sock)


def _view(message: Any) -> View:
    local_rank, cards = message
    return View(int(local_rank), tuple((uuid, position) for uuid, position in cards))
