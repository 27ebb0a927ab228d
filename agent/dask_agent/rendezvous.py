"""The private folder in which the tasks of one `run` find their scheduler."""

import json
import os
from collections.abc import MutableMapping
from contextlib import suppress
from typing import NamedTuple

from dask_agent.exits import BadInput
from dask_agent.identity import identify, is_alive

_FIRST_TASK = "first-task"
COMMAND_ENDED = "the command has ended"
COMMAND_START = "_DASK_AGENT_COMMAND_START"  # so that a script can tell what it has changed
USERS_CONFIG = "_DASK_AGENT_USERS_CONFIG"  # what DASK_CONFIG was before it named a file of ours


def forget_ended_run(environ: MutableMapping[str, str]) -> None:
    """Give a job that a command submitted the user's own DASK_CONFIG back."""
    if USERS_CONFIG in environ and not os.path.exists(environ.get("DASK_CONFIG", "/")):
        environ["DASK_CONFIG"] = environ.pop(USERS_CONFIG)
        if not environ["DASK_CONFIG"]:
            del environ["DASK_CONFIG"]


class Rendezvous(NamedTuple):
    """Each task but the first has a token, which tells a late task that the command has ended.

    The task as it leaves, and the first task as it ends, each turn that token over: whichever
    comes first makes it, and the other removes it. So nothing stays, whatever the order.
    """

    folder: str
    rank: int
    size: int

    @property
    def scheduler_file(self) -> str:
        return os.path.join(self.folder, "scheduler.json")

    @property
    def keys(self) -> str:
        return os.path.join(self.folder, "tls.pem")

    @property
    def command_config(self) -> str:
        return os.path.join(self.folder, "command.yaml")

    @property
    def starting(self) -> str:
        """A file that is there while the command runs and the cluster is not yet whole."""
        return os.path.join(self.folder, "starting")

    def dashboard_config(self) -> dict[str, str]:
        """What makes `client.dashboard_link` give the secret link, once there is one."""
        with suppress(OSError), open(self.scheduler_file, "rb") as file:
            if link := json.load(file)["dashboard"]:
                return {"distributed.dashboard.link": link}
        return {}

    def open(self, task: int) -> None:
        os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
        os.makedirs(self.folder, 0o700, exist_ok=True)
        found = os.stat(self.folder)
        if found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise PermissionError(0, "it is open to other users", self.folder)
        if self.rank == 0:
            self._claim(task)
            # What a killed run left. The folder stays, as others may be in it.
            self._remove(*set(os.listdir(self.folder)) - {_FIRST_TASK})

    def _claim(self, task: int) -> None:
        claim = os.path.join(self.folder, _FIRST_TASK)
        with suppress(OSError):
            if not is_alive(os.readlink(claim)):
                os.unlink(claim)
        try:
            os.symlink(identify(task), claim)
        except FileExistsError:
            raise BadInput(
                f"another run of this job is using {self.folder}; wait for it to end, "
                "or give each run its own --rendezvous-directory"
            ) from None
        except OSError:  # a file system that has no links
            pass

    def _remove(self, *names: str) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(os.path.join(self.folder, name))

    def is_over(self) -> bool:
        # Listing, unlike a look-up, makes NFS forget that a name was missing.
        with suppress(OSError):
            names = os.listdir(self.folder)
            return f"left.{self.rank}" in names and "scheduler.json" not in names
        return False

    def leave(self) -> None:
        if self.rank == 0:
            self._remove(
                self.scheduler_file, self.keys, self.command_config, self.starting, _FIRST_TASK
            )
        for rank in [self.rank] if self.rank else range(1, self.size):
            token = os.path.join(self.folder, f"left.{rank}")
            with suppress(OSError):
                try:
                    os.close(os.open(token, os.O_CREAT | os.O_EXCL, 0o600))
                except FileExistsError:
                    os.unlink(token)
        with suppress(OSError):
            os.rmdir(self.folder)
