"""How the owner's clients and workers find a closed cluster, and its keys."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path

import dask.config

from dask_agent.closed.records import Record, home, running
from dask_agent.plan.network import split_address


def find(where: str | int | os.PathLike[str] | None = None) -> Record:
    """The cluster of a scheduler file, job id or address; with none, the only one running."""
    found = records = running()
    if not records:
        raise LookupError(f"no closed cluster of yours is running: there is no record in {home()}")
    if where is not None:
        name = _address_in(str(where)) or str(where)
        found = [record for record in records if name == record.job or _is_at(record, name)]
    if len(found) == 1:
        return found[0]
    choices = ", ".join(map(_describe, found or records))
    if found:
        raise LookupError(f"{len(found)} clusters are running; pass an address: {choices}")
    raise LookupError(
        f"{str(where)!r} is not the scheduler file, job id or address of a closed cluster "
        f"of yours. Running: {choices}"
    )


def owners_keys(address: str) -> str | None:
    """Those of this user's cluster at `address`, unless the worker has TLS of its own."""
    has_own = dask.config.get("distributed.comm.tls.ca-file", None)
    if has_own or not address.startswith(("tcp://", "tls://")):
        return None
    with suppress(OSError, RuntimeError):  # the latter if there is no home folder
        return next((one.keys for one in running() if one.keys and _is_at(one, address)), None)
    return None


def _is_at(record: Record, address: str) -> bool:
    """Whatever the scheme, and by any name of its host."""
    with suppress(OSError, ValueError):
        _, host, port = split_address(address)
        _, its_host, its_port = split_address(record.address)
        if port != its_port:
            return False
        if host == its_host:
            return True
        meant = {info[4][0] for info in socket.getaddrinfo(host.strip("[]"), port)}
        is_here = record.host == os.uname().nodename and bool(meant & {"127.0.0.1", "::1"})
        has_name = host.partition(".")[0] == record.host.partition(".")[0]
        return is_here or has_name or its_host.strip("[]") in meant
    return False


def _describe(record: Record) -> str:
    job = f", job {record.job}" if record.job else ""
    return f"{record.address} (on {record.host}{job})"


def _address_in(scheduler_file: str) -> str | None:
    try:
        return str(json.loads(Path(scheduler_file).expanduser().read_bytes())["address"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
