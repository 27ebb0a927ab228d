"""Starting a supervisor, or joining the one that this host's other tasks use."""

import os
import select
from _socket import socketpair  # `socket` takes 3 ms longer

from dask_agent import readahead
from dask_agent.processes import children_of, fork
from dask_agent.task import sharing


def run_supervised(args: list[str]) -> tuple[int, str]:
    """Returns the exit status and its cause, once this task's processes and files are gone."""
    _open_standard_streams()
    inherited = set(children_of(os.getpid()))  # such as the `tee` of a shell that exec'd us
    readahead.start("task")
    further_tasks = None
    if name := sharing.socket_name(args):
        further_tasks = sharing.listen(name)
        if further_tasks is None:
            from dask_agent.task.waiter import join_supervisor

            if outcome := join_supervisor(name):
                return outcome

    task = os.getpid()
    ours, theirs = (end.detach() for end in socketpair())
    if not fork():
        os.close(ours)
        _become_supervisor(args, task, theirs, further_tasks)
    os.close(theirs)
    if further_tasks is not None:
        os.close(further_tasks)

    # There is nothing to do until the supervisor speaks, and importing would slow it down.
    select.select([ours], [], [])
    from dask_agent.task.waiter import await_own_supervisor

    return await_own_supervisor(ours, inherited, is_shared=further_tasks is not None)


def _become_supervisor(args: list[str], task: int, fd: int, further_tasks: int | None) -> None:
    try:
        from dask_agent.supervisor.main import main

        main(args, task, fd, further_tasks)
    except BaseException:
        import traceback

        from dask_agent.log import show_traceback

        show_traceback(traceback.format_exc())
    finally:
        os._exit(0)


def _open_standard_streams() -> None:
    """Or a socket would take a closed stream's number, and be sent the log."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
