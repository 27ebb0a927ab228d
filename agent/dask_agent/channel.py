"""Messages between the agent's processes: one JSON object a line, over Unix sockets."""

import json
import os
import socket
from contextlib import suppress
from typing import Any

Message = dict[str, Any]


def socket_prefix() -> str:
    """How the abstract sockets of the supervisors in this container are named.

    An abstract socket needs no writable folder and leaves no file behind.
    """
    return f"dask-agent/{os.stat('/proc/self/ns/pid').st_ino}/"


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._partial = b""

    @classmethod
    def connect(cls, supervisor: str, name: str) -> "Channel":
        """Call the supervisor, which will know this end as `name`."""
        sock = socket.socket(socket.AF_UNIX)
        sock.connect("\0" + supervisor)
        channel = cls(sock)
        channel.send("hello", name=name)
        return channel

    def fileno(self) -> int:
        return self.sock.fileno()

    def send(self, op: str, **fields: Any) -> None:
        # A peer's death is learned from its exit, not from a failed write.
        with suppress(OSError):
            self.sock.sendall(json.dumps({"op": op, **fields}).encode() + b"\n")

    def receive(self) -> list[Message]:
        """Read once and return the messages that are now whole."""
        try:
            data = self.sock.recv(1 << 18)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        *lines, self._partial = (self._partial + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def wait(self) -> Message:
        """Block for a message, where only one can be on its way."""
        while not (messages := self.receive()):
            pass
        return messages[0]
