"""Ending a forked child without taking its interpreter apart, where that would save nothing.

Freeing what the fork server imported copies nearly every page that they share, which takes longer
than the child took to start.
"""

import atexit
import ctypes
import gc
import io
import os
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from dask_agent.processes import exit_now

# What their objects hold is the kernel's to free, or a file, which is looked for.
_NEEDS_NO_FINALIZER = {"distributed", "tornado", "zict", *sys.stdlib_module_names}


def exit_child() -> NoReturn:
    # As every exit begins, and as multiprocessing ends its own forks.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    with suppress(Exception):
        if not (_has_file_to_write() or _has_object_to_finalize() or _has_new_native_code()):
            ctypes.CDLL(None).fflush(None)
            exit_now()
    sys.exit()


def _has_file_to_write() -> bool:
    for entry in list(os.scandir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own has gone
            # The link's mode says how the file was opened.
            is_writable = entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
            if int(entry.name) > 2 and is_writable and stat.S_ISREG(entry.stat().st_mode):
                return True
    return False


def _has_new_native_code() -> bool:
    """Which may have exit handlers of its own, as MPI, CUDA and profilers do."""
    ours, parents = (
        set(Path(f"/proc/{pid}/maps").read_bytes().split()) for pid in ("self", os.getppid())
    )
    return any(b".so" in word and b"/lib-dynload/" not in word for word in ours - parents)


def _has_object_to_finalize() -> bool:
    """Among those made since the fork, as the rest are frozen."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    for one in (one for one in objects if type(one) in kinds):
        if isinstance(one, io.IOBase):  # which may be a remote file, or a pipe
            if not one.closed and one.writable():
                return True
        elif type(one).__module__.partition(".")[0] not in _NEEDS_NO_FINALIZER:
            return True
    return False
