"""The link of a guarded command, whose scheduler may speak another version of the protocol."""

import asyncio
import time
import uuid
from contextlib import suppress
from types import SimpleNamespace

from distributed.comm.tcp import set_tcp_timeout

from dask_agent.runtime.link import Link
from dask_agent.runtime.reach import Attempt, Unreachable


class PortLink(Link):
    address = ""

    async def hold(self, attempt: Attempt, promised_id: str | None) -> None:
        reader, writer = await attempt.open_port()
        self.address = attempt.address
        self.answered(attempt, promised_id or uuid.uuid4().hex)
        with suppress(Unreachable, OSError):
            # A scheduler may hang up on a caller that says nothing; only a refusal is a loss.
            while True:
                _keep_alive(writer)
                opened = time.monotonic()
                with suppress(ConnectionError):
                    while await reader.read(4096):
                        pass
                writer.close()
                await asyncio.sleep(0.05 if time.monotonic() - opened > 1 else 0.5)
                reader, writer = await attempt.open_port()
        writer.close()

    def on_probe(self) -> None:
        async def probe() -> None:
            with suppress(Unreachable):
                reader, writer = await self.attempt(self.address).open_port()
                if not self.address.startswith("tcp://"):
                    writer.write(b"\r\n" * 8)  # TLS and HTTP wait for the caller, and refuse this
                with suppress(OSError):
                    await reader.read(1)
                writer.close()
                self.channel.send("heard")

        self.spawn(probe())


def _keep_alive(writer: asyncio.StreamWriter) -> None:
    """Dask's TCP timeout, so that a cut network shows here when it does to the workers."""
    set_tcp_timeout(SimpleNamespace(closed=lambda: False, socket=writer.get_extra_info("socket")))
