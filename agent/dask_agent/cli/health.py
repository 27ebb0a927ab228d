"""`dask-agent health`: asks the supervisors of this container, and imports next to nothing."""

import socket

from dask_agent.channel import Channel, socket_prefix
from dask_agent.exits import OK, BadInput

_UNHEALTHY = 1
_TIMEOUT = 3.0


def health(args: list[str]) -> tuple[int, str]:
    live = "--live" in args
    match " ".join(args).replace("--live", "").replace("=", " ").split():
        case []:
            prefix = socket_prefix()
        case ["--pid", pid] if pid.isdigit():
            prefix = f"{socket_prefix()}{pid}/"
        case _:
            raise BadInput(f"health takes only --live and --pid PID, not {' '.join(args)!r}")
    with open("/proc/net/unix", errors="replace") as sockets:
        names = {line.rpartition(" @")[2].strip() for line in sockets if f" @{prefix}" in line}
    answers = [answer for name in sorted(names) if (answer := _ask(name, live)) is not None]
    if not answers:
        return _UNHEALTHY, "unhealthy: no agent is running here"
    if trouble := next(filter(None, answers), None):
        return _UNHEALTHY, f"unhealthy: {trouble}"
    print("alive" if live else "healthy")
    return OK, ""


def _ask(name: str, live: bool) -> str | None:
    """What is wrong, if anything; None from an agent that has gone or is another user's."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(_TIMEOUT)
        try:
            sock.connect("\0" + name)
            channel = Channel(sock)
            channel.send("health")
            trouble = channel.wait()["trouble"]
        except TimeoutError:
            return f"the agent has not answered in {_TIMEOUT:g} s"
        except (OSError, EOFError):
            return None
    return "" if live else trouble or ""
