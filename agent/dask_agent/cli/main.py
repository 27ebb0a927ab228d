"""The entry point. It imports as little as it can before the fork server is on its way."""

import os
import signal
import sys
from contextlib import suppress

from dask_agent.processes import SIGNALS

_TERMINATION_LOG = "/dev/termination-log"  # Kubernetes shows it as the reason


def main() -> None:
    # Held until someone is ready for them; PID 1 would otherwise lose an early TERM.
    signal.pthread_sigmask(signal.SIG_BLOCK, {*SIGNALS, signal.SIGCHLD})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if sys.argv[1:2] == ["run"]:  # Ctrl-\ is the command's affair
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGQUIT})
    from dask_agent.exits import Failure
    from dask_agent.log import one_line, say

    try:
        status, cause = _dispatch(sys.argv[1:])
    except Failure as failure:
        status, cause = failure.status, str(failure)
    except KeyboardInterrupt:
        status, cause = 128 + signal.SIGINT, "interrupted"
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    if cause:
        say(cause, "ERROR" if status else "INFO", "exit")
        if os.access(_TERMINATION_LOG, os.W_OK) and sys.argv[1:2] not in (["health"], ["status"]):
            with suppress(OSError), open(_TERMINATION_LOG, "w", encoding="utf-8") as log:
                log.write(one_line(cause))
    sys.exit(status)


def _dispatch(args: list[str]) -> tuple[int, str]:
    if args[:1] == ["health"] and "--help" not in args:
        from dask_agent.cli.health import health

        return health(args[1:])
    from dask_agent.cli import takeover

    if args[:1] == ["entrypoint"]:
        from dask_agent.cli.entrypoint import enter

        args = enter(args[1:])
    args = takeover.translate(args)
    if args and args[0] in takeover.SUPERVISED and not takeover.asks_for_help(args):
        from dask_agent.task.main import run_supervised

        return run_supervised(args)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if sys.stdout:  # config may hold text that the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    from dask_agent.cli.commands import invoke

    return invoke(args) or 0, ""
