"""Tornado's TLS streams, on whichever OpenSSL this Python has."""

import asyncio
import socket

import pytest
from distributed import Security
from tornado.iostream import IOStream, StreamClosedError

from dask_agent.compat.tls import mend_tls


def test_a_dead_peer_does_not_break_other_connections():
    security = Security.temporary()
    server = security.get_listen_args("scheduler")["ssl_context"]
    client = security.get_connection_args("worker")["ssl_context"]

    def connection():
        ours, theirs = map(IOStream, socket.socketpair())
        return asyncio.gather(ours.start_tls(True, server), theirs.start_tls(False, client))

    async def talk():
        (to_dead, dead), (to_healthy, healthy) = await connection(), await connection()
        dead.close()
        with pytest.raises(StreamClosedError):
            await to_dead.write(b"lost")
        reading = to_healthy.read_bytes(4)
        await healthy.write(b"well")
        assert await reading == b"well"
        to_healthy.close()
        healthy.close()

    mend_tls()
    asyncio.run(talk())
