"""Removing the agent's files: the supervisor's job, or the template's if that is killed."""

import os
import shutil
from contextlib import suppress
from typing import Any

from dask_agent.meeting import Meeting


def remove_leftovers(scratch: str = "", pid_file: str = "", meeting: Any = None) -> None:
    if meeting:
        Meeting(*meeting).leave()
    if pid_file:
        with suppress(OSError):
            os.unlink(pid_file)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
