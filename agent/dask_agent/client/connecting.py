"""The owner's way into a closed cluster."""

import os
from typing import Any

import distributed

from dask_agent.client.waiting import wait_for_cluster
from dask_agent.closed.finding import find
from dask_agent.closed.keys import tls_security
from dask_agent.closed.records import Record
from dask_agent.compat.tls import mend_tls


class Client(distributed.Client):
    record: Record

    @property
    def dashboard_link(self) -> str:
        """Dask would make one without the secret."""
        return self.record.dashboard


def connect(where: str | int | os.PathLike[str] | None = None, **options: Any) -> Client:
    """Return a `Client` of one of your running closed clusters.

    Parameters
    ----------
    where
        Its scheduler file, the id of the job that its scheduler runs in, or its address.
        It may be left out if only one is running. LookupError says which there are.
    options
        Keywords for `Client`.
    """
    wait_for_cluster()
    record = find(where)
    if record.keys:
        mend_tls()
        options.setdefault("security", tls_security(record.keys))
    client = Client(record.address, **options)  # type: ignore[no-untyped-call]
    client.record = record
    return client
