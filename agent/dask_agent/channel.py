"""The agent's sockets. A message is one line of JSON, and may carry file descriptors.

Names are in Linux's abstract namespace, which needs no writable folder and leaves no file behind.
"""

import json
import os
import socket
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from dask_agent.dispatcher import Message
from dask_agent.protocol import GREETING, ProcessId, Status

_MOST_FDS = 16


def socket_prefix() -> str:
    """How the sockets on which this container's agents give their status are named."""
    return f"dask-agent/{os.stat('/proc/self/ns/pid').st_ino}/"


def listen(name: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    sock.bind("\0" + name)
    sock.listen(socket.SOMAXCONN)
    return sock


def listen_for_status(pid: int) -> socket.socket:
    return listen(f"{socket_prefix()}{pid}/{os.urandom(8).hex()}")


def peer_uid(sock: socket.socket) -> int:
    _, uid, _ = struct.unpack("3I", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(uid)


def is_trusted(sock: socket.socket) -> bool:
    """Anyone on the host can reach an abstract socket, or bind its name first."""
    return peer_uid(sock) in (os.geteuid(), 0)


@contextmanager
def answering_health(reason: str) -> Iterator[None]:
    """Be alive, and not yet healthy, in the time before there is a supervisor."""
    import threading

    status = Status(pid=os.getpid(), role="", scheduler="", trouble=reason, workers=[])

    def answer() -> None:
        with suppress(OSError):  # the listener has been shut down
            while True:
                with listener.accept()[0] as asker:
                    Channel(asker).send([status])

    with listen_for_status(os.getpid()) as listener:
        thread = threading.Thread(target=answer)
        thread.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


class Channel:
    """On a socket that does not block, what cannot be written yet is kept for `flush`."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._partial = b""
        self._fds: list[int] = []

    @classmethod
    def connect(cls, supervisor: str, process: ProcessId) -> "Channel":
        sock = socket.socket(socket.AF_UNIX)
        sock.connect("\0" + supervisor)
        channel = cls(sock)
        GREETING.sender(channel.send).hello(process)
        return channel

    def fileno(self) -> int:
        return self.sock.fileno()

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """`fds` are given away: they are closed here once they have been sent."""
        self.queue(message, fds)
        self.flush()

    def queue(self, message: Message, fds: Sequence[int] = ()) -> None:
        line = json.dumps(message).encode() + b"\n"
        if self.unsent and not fds and len(self.unsent[-1][0]) < 1 << 16:
            earlier, fds = self.unsent.pop()  # so that the reader gets them together
            line = bytes(earlier) + line
        self.unsent.append((memoryview(line), fds))

    def flush(self) -> None:
        while self.unsent:
            data, fds = self.unsent[0]
            try:
                sent = socket.send_fds(self.sock, [data], fds)
            except BlockingIOError:
                return
            except OSError:
                sent = len(data)  # a peer's death is learned from its exit, not from a write
            for fd in fds:
                os.close(fd)
            if sent < len(data):
                self.unsent[0] = data[sent:], ()
            else:
                self.unsent.popleft()

    def receive(self) -> list[Message]:
        """Read once, and return the messages that are now whole."""
        try:
            data, fds, _, _ = socket.recv_fds(self.sock, 1 << 18, _MOST_FDS)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        for fd in fds:
            os.set_inheritable(fd, False)
        self._fds += fds
        *lines, self._partial = (self._partial + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def take_fds(self, number: int = _MOST_FDS) -> list[int]:
        """The descriptors that came with the message that is being handled."""
        taken, self._fds = self._fds[:number], self._fds[number:]
        return taken

    def wait(self) -> Message:
        """Block for a message, where only one can be on its way."""
        while not (messages := self.receive()):
            pass
        return messages[0]
