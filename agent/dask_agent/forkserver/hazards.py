"""What a fork would break or duplicate: noticed before it, or mended after it."""

import fcntl
import os
import socket
import stat
import sys
import threading
from contextlib import suppress

from dask_agent.detect.cuda import is_cuda_started


def _descriptors() -> dict[int, str]:
    """Those that forks would trip over: connections, pipes, and files that have one position."""
    found = {}
    for entry in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            fd = int(entry)
            mode, appends = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND
            if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) or (stat.S_ISREG(mode) and not appends):
                found[fd] = os.readlink(f"/proc/self/fd/{fd}")
    return found


def harmless_descriptors() -> set[str]:
    """What is harmless of all that is open now: all but a site hook's network connections."""
    harmless = set()
    for fd, target in _descriptors().items():
        if target.startswith("socket:") and not os.get_inheritable(fd):
            with socket.socket(fileno=os.dup(fd)) as sock:
                if sock.family != socket.AF_UNIX:  # which the C library keeps, to look users up
                    continue
        harmless.add(target)
    return harmless


def fork_hazard(harmless: set[str]) -> str | None:
    if is_cuda_started():  # which then never works in a fork
        return "starts CUDA"
    if threading.active_count() > 1:
        return "starts a thread"
    for target in set(_descriptors().values()) - harmless:
        return f"keeps {target} open" if target.startswith("/") else "opens a connection"
    return None


def reseed() -> None:
    """Python reseeds `random` in a fork by itself. These libraries would repeat each other."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
