"""Messages on the wire."""

import os
import socket

import pytest

from dask_agent.channel import Channel
from dask_agent.dispatcher import UnknownMessage, dispatch
from dask_agent.protocol import WATCH_EVENTS, WORKER_ORDERS


def test_a_misspelt_or_unexpected_message_raises():
    sent = []
    with pytest.raises(AttributeError):
        WORKER_ORDERS.sender(sent.append).clsoe()
    WORKER_ORDERS.sender(sent.append).close()
    with pytest.raises(UnknownMessage):
        dispatch(sent[0], WATCH_EVENTS.handled_by(object()))


def test_a_reader_that_is_stuck_blocks_nobody_and_loses_nothing():
    ours, theirs = map(Channel, socket.socketpair())
    ours.sock.setblocking(False)
    for number in range(3000):
        ours.send([number, "x" * 1000], [os.open(os.devnull, 0)] if number % 1000 == 999 else ())
    assert ours.unsent
    received = []
    while len(received) < 3000:
        received += [number for number, _ in theirs.receive()]
        ours.flush()
    assert received == list(range(3000))
    assert len([os.close(fd) for fd in theirs.take_fds()]) == 3
