"""`dask-agent health`: it asks the agents of this container, and imports next to nothing."""

import socket

from dask_agent.channel import Channel, is_trusted, socket_prefix
from dask_agent.exits import OK, BadInput
from dask_agent.log import one_line
from dask_agent.protocol import Status

_UNHEALTHY = 1
_TIMEOUT = 3.0


def health(args: list[str]) -> tuple[int, str]:
    live = "--live" in args
    match " ".join(args).replace("--live", "").replace("=", " ").split():
        case []:
            statuses, silent = ask_agents()
        case ["--pid", pid] if pid.isdigit():
            statuses, silent = ask_agents(f"{pid}/")
        case _:
            raise BadInput(f"health takes only --live and --pid PID, not {' '.join(args)!r}")
    if silent:
        return _UNHEALTHY, f"unhealthy: the agent has not answered in {_TIMEOUT:g} s"
    if not statuses:
        return _UNHEALTHY, "unhealthy: no agent is running here"
    if live:
        print("alive")
        return OK, ""
    if trouble := next((status["trouble"] for status in statuses if status["trouble"]), None):
        return _UNHEALTHY, f"unhealthy: {trouble}"
    unheard = [
        f"worker {worker['name']} has not been heard for {worker['unheard_for']} s"
        for status in statuses
        for worker in status["workers"]
        if worker["unheard_for"] is not None
    ]
    print(one_line(f"joined, but {', '.join(unheard)}: busy or stuck") if unheard else "healthy")
    return OK, ""


def ask_agents(pid_prefix: str = "") -> tuple[list[Status], int]:
    """What this user's and root's agents say, and how many of them said nothing in time."""
    marker = f" @{socket_prefix()}{pid_prefix}"
    with open("/proc/net/unix", errors="replace") as sockets:
        names = {line.rpartition(" @")[2].strip() for line in sockets if marker in line}
    statuses, silent = [], 0
    for name in sorted(names):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(_TIMEOUT)
            try:
                sock.connect("\0" + name)
                if is_trusted(sock):
                    statuses.append(Channel(sock).wait()[0])
            except TimeoutError:
                silent += 1
            except (OSError, EOFError):
                pass  # it has gone, or is root's and will not talk to us
    return statuses, silent
