"""What a spawned worker would get from its nanny's process, which plugins may change."""

import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from dask_agent import variables

_OOM_SCORE = Path("/proc/self/oom_score_adj")


def _umask() -> int:
    os.umask(umask := os.umask(0o022))
    return umask


# How to read each, and how to set it. The user comes last, since it may forbid the others.
_TRAITS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    **{
        name: (partial(resource.getrlimit, limit), partial(resource.setrlimit, limit))
        for name, limit in vars(resource).items()
        if name.startswith("RLIMIT_")
    },
    "umask": (_umask, os.umask),
    "nice": (partial(os.nice, 0), partial(os.setpriority, os.PRIO_PROCESS, 0)),
    "ionice": (lambda: tuple(psutil.Process().ionice()), lambda to: psutil.Process().ionice(*to)),
    "cpus": (partial(os.sched_getaffinity, 0), partial(os.sched_setaffinity, 0)),
    "folder": (os.getcwd, os.chdir),
    "oom score": (_OOM_SCORE.read_text, _OOM_SCORE.write_text),
    "groups": (os.getgroups, os.setgroups),
    "group": (os.getresgid, lambda ids: os.setresgid(*ids)),
    "user": (os.getresuid, lambda ids: os.setresuid(*ids)),
}


def _traits() -> dict[str, Any]:
    found = {}
    for name, (read, _) in _TRAITS.items():
        with suppress(OSError, psutil.Error):
            found[name] = read()
    return found


class Inheritance(NamedTuple):
    """Only what has changed, since the worker may belong to another task than that process does."""

    environ: variables.Changes
    traits: dict[str, Any]
    redirected: list[int]  # of descriptors 1 and 2
    path: list[str]
    is_pristine: bool  # nothing has had the chance to change code on disk
    target: bytes

    def take_on(self, streams: list[int]) -> None:
        """`streams` are copies of the nanny's output and errors."""
        sys.path[:] = self.path
        variables.apply(self.environ)
        for number, stream in enumerate(streams, start=1):
            if number in self.redirected:
                os.dup2(stream, number)
            os.close(stream)
        for name, value in self.traits.items():
            _, write = _TRAITS[name]
            write(value)


class Origin:
    """The nannies' process as it began."""

    def __init__(self) -> None:
        self.environ = dict(os.environ)
        self.traits = _traits()
        self.streams = {fd: os.fstat(fd) for fd in (1, 2)}

    def inheritance(self, added: dict[str, str], is_pristine: bool, target: bytes) -> Inheritance:
        return Inheritance(
            environ=variables.changes(self.environ, os.environ | added),
            traits={name: now for name, now in _traits().items() if now != self.traits.get(name)},
            redirected=[
                fd for fd, was in self.streams.items() if not os.path.samestat(was, os.fstat(fd))
            ],
            path=sys.path,
            is_pristine=is_pristine,
            target=target,
        )
