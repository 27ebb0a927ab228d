"""What the closed dashboard needs of the insides of Dask's HTTP server, and of tornado's."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Scheduler
from distributed.comm import get_address_host
from distributed.http.utils import get_handlers
from distributed.utils import format_dashboard_link
from tornado.routing import Router
from tornado.web import RedirectHandler

from dask_agent.redact import CLOSED_DASHBOARD


def put_in_front(scheduler: Scheduler, make: Callable[[Router], Router]) -> None:
    """Have every HTTP request go to `make(the scheduler's own router)`."""
    scheduler.http_server.request_callback = make(scheduler.http_application)


def in_front(scheduler: Scheduler) -> object:
    return scheduler.http_server.request_callback


def load_plots(scheduler: Scheduler) -> None:
    """Add the pages that `Scheduler(dashboard=True)` has."""
    application: Any = scheduler.http_application
    # Dask's own redirect is the one link of its that is not relative.
    application.add_handlers(".*", [("/", RedirectHandler, {"url": "status"})])
    try:
        from distributed.dashboard.scheduler import connect
    except ImportError:
        routes = get_handlers(scheduler, ["distributed.http.scheduler.missing_bokeh"])
        application.add_handlers(".*", routes)
    else:
        connect(application, scheduler.http_server, scheduler, prefix="/")


def listens_at(scheduler: Scheduler) -> tuple[str, int]:
    """The host and port at which the HTTP server is reached."""
    server: Any = scheduler.http_server
    everywhere = server.address in ("0.0.0.0", "::")
    return get_address_host(scheduler.address) if everywhere else server.address, server.port


def open_link(host: str, port: int) -> str:
    """The link that Dask would give, by `distributed.dashboard.link`."""
    with suppress(KeyError):  # it names a variable that is not set, of which Dask has warned
        link = str(format_dashboard_link(host, port))
        if not re.search(CLOSED_DASHBOARD, link):  # of a `run`, whose command we are in
            return link
    return f"http://{host}:{port}/status"
