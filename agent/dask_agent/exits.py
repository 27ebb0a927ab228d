"""Exit statuses, the errors that lead to them, and the agent's log."""

import os
from contextlib import suppress

OK = 0
BAD_INPUT = 2
NEVER_JOINED = 10
SCHEDULER_LOST = 11
GPU_UNUSABLE = 12
CANNOT_START = 13

_FOR_THE_LOG = 0.4  # seconds


class Failure(Exception):
    """Ends the agent. The message gives the cause and what to try."""

    status = CANNOT_START


class BadInput(Failure, ValueError):
    status = BAD_INPUT


class GpuUnusable(Failure):
    status = GPU_UNUSABLE


def one_line(text: object) -> str:
    """Make text fit for the log: no secret, and nothing that could pass for another line."""
    from dask_agent.redact import redact  # here, to keep `re` from delaying the template

    flat = " ".join(redact(str(text)).split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in flat)


def write_stderr(text: str) -> None:
    """A log that is closed, full or no longer read must not keep the agent from its deadlines."""
    import select

    rest = text.encode(errors="backslashreplace")
    with suppress(OSError):
        while rest and select.select([], [2], [], _FOR_THE_LOG)[1]:
            rest = rest[os.write(2, rest[: select.PIPE_BUF]) :]


def say(text: str) -> None:
    write_stderr(f"dask-agent: {one_line(text)}\n")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
