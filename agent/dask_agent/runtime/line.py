"""One connection to a scheduler, for short questions and for noticing that it has gone."""

import asyncio
from collections import deque
from typing import Any

from distributed.comm import Comm


class Refused(Exception):
    """The scheduler answered with an error."""


class Line:
    """Dask's `rpc` reconnects and reads only after a question, which would hide a loss."""

    def __init__(self, comm: Comm) -> None:
        self.comm = comm
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._writing = asyncio.Lock()
        self.broken = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            while True:
                reply = await self.comm.read()
                if not (asker := self._waiting.popleft()).done():
                    asker.set_result(reply)
        except Exception as error:
            for asker in self._waiting:
                if not asker.done():
                    asker.set_exception(error)

    async def ask(self, op: str, **fields: Any) -> Any:
        asker: asyncio.Future[Any] = asyncio.Future()
        async with self._writing:
            await self.comm.write({"op": op, "reply": True, **fields})
            self._waiting.append(asker)
        reply = await asker
        if isinstance(reply, dict) and reply.get("status") in ("error", "uncaught-error"):
            raise Refused(reply.get("exception_text", "an error"))
        return reply

    async def removal_record(self, address: str) -> dict[str, Any]:
        """What the scheduler logged when it removed the latest worker at `address`, if it has."""
        record: dict[str, Any] = {}
        for _, event in await self.ask("events", topic=address):
            action = event.get("action") if isinstance(event, dict) else None
            if action in ("add-worker", "remove-worker"):
                record = event if action == "remove-worker" else {}
        return record

    def close(self) -> None:
        self.broken.cancel()
        self.comm.abort()
