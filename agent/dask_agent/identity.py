"""Telling whether a process that another one has named is still there."""

import os
from pathlib import Path


def identify(pid: int) -> str:
    """A name that no other process has, on any host or at any time."""
    return f"{_pid_space()}/{pid}/{_started(pid)}"


def is_alive(identity: str) -> bool | None:
    """None for a process of another host or container, which cannot be seen from here."""
    match identity.split("/"):
        case [space, pid, started] if space == _pid_space() and pid.isdecimal():
            return bool(started) and _started(int(pid)) == started
    return None


def _pid_space() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def _started(pid: int) -> str:
    """When the process started, in ticks that no change of the clock moves; empty if it is dead."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    return "" if state == b"Z" else fields[18].decode()
