"""Starting the template. This comes first, so that it imports Dask while we parse flags."""

import os
from _socket import socketpair  # `socket` takes 3 ms longer

from dask_agent.processes import HASH_SEED, adopt_orphans, python_calling

# What the workers' environment will hold unless config says otherwise. The template starts
# itself again if this turns out wrong.
_LIKELY = {
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def launch_template() -> tuple[int, int]:
    """Returns its pid, and the descriptor of a socket to it."""
    _open_standard_streams()
    ours, theirs = (end.detach() for end in socketpair())
    os.set_inheritable(theirs, True)
    command = python_calling("dask_agent.runtime.boot", "main", theirs, os.getpid())
    environ = _LIKELY | dict(os.environ) | {"PYTHONHASHSEED": HASH_SEED}
    pid = os.posix_spawn(command[0], command, environ)
    os.close(theirs)
    adopt_orphans()
    return pid, ours


def _open_standard_streams() -> None:
    """Or a socket would take a closed stream's number, and be sent the log."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
