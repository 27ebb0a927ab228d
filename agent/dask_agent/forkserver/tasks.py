"""A task that the fork server serves, and making a child that task's own."""

import os
from contextlib import suppress
from typing import NamedTuple

from dask_agent import variables
from dask_agent.dask_logs import set_up_dask_logs
from dask_agent.plan.model import Plan
from dask_agent.protocol import TaskId


class ServedTask(NamedTuple):
    pid: TaskId
    plan: Plan
    stdout: int
    stderr: int
    connection: int  # the task exits when this is closed

    def enter(self, imported_for: Plan) -> None:
        """Take on its log, CPUs, process group and variables."""
        os.dup2(self.stdout, 1)
        os.dup2(self.stderr, 2)
        with suppress(OSError):
            os.sched_setaffinity(0, os.sched_getaffinity(self.pid))
        with suppress(OSError):  # which cannot be joined from another session
            os.setpgid(0, os.getpgid(self.pid))
        variables.apply(variables.changes(imported_for.environ, self.plan.environ))
        set_up_dask_logs(self.plan)

    def close(self) -> None:
        for fd in (self.stdout, self.stderr, self.connection):
            os.close(fd)
