"""A scheduler whose HTTP port opens only to those who have its link.

The link's path holds a secret. A gate takes that off before Dask sees the request, as a proxy
would, so that no page, redirect or access log can repeat it. Dask's pages link to each other
relatively, and so stay behind the gate.
"""

import os
import secrets
import socket
import stat
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from distributed import Scheduler
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.routing import Router

from dask_agent.compat import dashboard as compat
from dask_agent.exits import BadInput

S = TypeVar("S", bound=Scheduler)


class _Gate(Router):
    def __init__(self, pages: Router, prefix: str, load: Callable[[], None]) -> None:
        self.pages, self.prefix = pages, prefix
        self.path = f"{prefix}/{secrets.token_urlsafe(24)}/"
        self.load: Callable[[], None] | None = load

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> HTTPMessageDelegate | None:
        if secrets.compare_digest(request.path[: len(self.path)].encode(), self.path.encode()):
            request.path = request.path[len(self.path) - 1 :]
            if self.load:  # bokeh takes longer to import than the scheduler does to start
                load, self.load = self.load, None
                load()
        elif request.path.startswith(f"{self.prefix}/statics/"):
            # Dask's own scripts and styles, for which its info pages look one level too high.
            request.path = request.path[len(self.prefix) :]
        else:
            return None  # for which tornado sends a bare 404
        request.uri = f"{request.path}?{request.query}" if request.query else request.path
        return self.pages.find_handler(request, **kwargs)


class _Shut(Router):
    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> None:
        return None


def closed_scheduler(make: Callable[..., S], /, *args: Any, **options: Any) -> S:
    """Call a `Scheduler` class, and close the HTTP port of the result.

    The dashboard is on unless `dashboard` is false. With none, the port serves nothing.
    """
    if options.get("jupyter"):
        raise BadInput("the scheduler's Jupyter lets anyone in, so a closed cluster cannot have it")
    wanted = options.pop("dashboard", None) is not False
    prefix = ("/" + (options.pop("http_prefix", None) or "").strip("/")).rstrip("/")
    scheduler = make(*args, dashboard=False, **options)
    if wanted:
        load = partial(compat.load_plots, scheduler)
        compat.put_in_front(scheduler, lambda pages: _Gate(pages, prefix, load))
    else:
        compat.put_in_front(scheduler, lambda pages: _Shut())
    return scheduler


def dashboard_link(scheduler: Scheduler) -> str:
    """The link of a running `closed_scheduler`; empty if it has no dashboard."""
    gate = compat.in_front(scheduler)
    if not isinstance(gate, _Gate):
        return ""
    root = compat.open_link(*compat.listens_at(scheduler)).removesuffix("/status").rstrip("/")
    # The user's own form of the link may have the prefix already.
    return f"{root.removesuffix(gate.prefix)}{gate.path}status"


def directions(scheduler: Scheduler, login_host: str | None = None, in_job: bool = False) -> str:
    """What to tell the owner, once, on stderr; empty if there are no plots to see.

    `login_host` is the host that they can reach with ssh, by default this one.
    """
    gate = compat.in_front(scheduler)
    if not isinstance(gate, _Gate) or not find_spec("bokeh"):
        return ""
    link, here = dashboard_link(scheduler), socket.gethostname()
    host, port = compat.listens_at(scheduler)
    via = login_host or here
    if (
        host.startswith(("127.", "::1", "localhost"))
        and via.partition(".")[0] != here.partition(".")[0]
    ):
        via = f"-J {via} {here}"
    if ":" in host:
        host = f"[{host}]"
    tunnel = f"from your own machine, run `ssh -N -L {port}:{host}:{port} {via}` and open"
    local = f"{urlsplit(link).scheme or 'http'}://localhost:{port}"
    if _others_may_read_stderr(in_job):
        return (
            f"the dashboard is on {here}; others may read this log, so get its secret link from "
            f"`dask-agent status`\n{tunnel} the link's path on {local}"
        )
    return (
        f"the dashboard, on {here}, is open to anyone who has this link: {link}\n"
        f"{tunnel} {local}{gate.path}status"
    )


def _others_may_read_stderr(in_job: bool) -> bool:
    """In a job, a pipe ends in the job's log, whose mode we cannot see."""
    try:
        mode = os.fstat(2).st_mode
        if not stat.S_ISREG(mode):
            return in_job and not stat.S_ISCHR(mode)
        folders = Path(os.readlink("/proc/self/fd/2")).parents
        return bool(mode & 0o044) and all(folder.stat().st_mode & 0o011 for folder in folders)
    except OSError:
        return True
