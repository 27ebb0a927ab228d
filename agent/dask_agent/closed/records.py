"""The private record of each running closed cluster, by which its owner finds it again.

A record is a folder under ~/.dask-agent that only the owner can enter. No Dask is imported.
"""

import json
import os
import shutil
import socket
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dask_agent.closed.keys import throwaway_keys
from dask_agent.exits import BadInput
from dask_agent.identity import identify, is_alive
from dask_agent.private_files import write_privately

_PREFIX, _FILE = "cluster-", "cluster.json"
# An owner on another host shows that it lives by touching its folder. All in seconds.
_BETWEEN_TOUCHES = 60
_UNLISTED_AFTER = 5 * 60
_PURGED_AFTER = 7 * 86400  # long, since a suspended job comes back and needs its keys


class Record(NamedTuple):
    address: str = ""  # the scheduler's; empty until it listens
    id: str = ""  # the scheduler's
    keys: str = ""  # a file for `tls_config`; empty where the cluster has TLS of its own
    job: str = ""  # the batch job in which the scheduler runs
    dashboard: str = ""  # the link, which is a secret
    rendezvous: str = ""  # the folder of a `run`
    host: str = ""
    owner: str = ""  # the process that made the record


class Registration:
    """This process's record. It goes at `remove`, at exit, or when nothing refers to this."""

    def __init__(self) -> None:
        try:
            home().mkdir(0o700, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home()))
        except OSError as error:
            raise BadInput(
                f"cannot keep the cluster's keys in {home()}: {error.strerror}; "
                "set HOME to a folder that you can write"
            ) from None
        removed = threading.Event()
        self.remove = weakref.finalize(self, _unregister, self.folder, removed)
        self.record = Record(host=socket.gethostname(), owner=identify(os.getpid()))
        self.publish()
        threading.Thread(
            target=_keep, args=(self.folder, removed), name="dask-agent record", daemon=True
        ).start()

    def make_keys(self, directory: str | os.PathLike[str] | None = None) -> str:
        """Write throw-away keys, by default in the record's folder, and return their path."""
        path = Path(directory or self.folder).absolute() / f"{self.folder.name}.pem"
        self.publish(keys=str(path))  # first, so that they are purged whenever we are killed
        try:
            write_privately(path, throwaway_keys())
        except OSError as error:
            raise BadInput(
                f"cannot keep the cluster's keys in {path.parent}: {error.strerror}"
            ) from None
        return str(path)

    def publish(self, **fields: Any) -> None:
        """Set fields of the `Record`. It is listed once it has an address."""
        self.record = self.record._replace(**fields)
        write_privately(self.folder / _FILE, json.dumps(self.record._asdict()).encode())


def running() -> list[Record]:
    """This user's closed clusters, on every host that shares the home folder."""
    return [
        record
        for folder, record in _records()
        if record.address and not _is_gone(folder, record, _UNLISTED_AFTER)
    ]


def purge() -> None:
    """Remove the records and keys that killed owners have left."""
    for folder, record in _records():
        if _is_gone(folder, record, _PURGED_AFTER):
            with suppress(OSError, ValueError, LookupError):  # a later run may have the folder now
                identity = json.loads(Path(record.rendezvous, "scheduler.json").read_bytes())
                if record.rendezvous and identity["id"] == record.id:
                    shutil.rmtree(record.rendezvous)
            _delete(folder)


def home() -> Path:
    return Path.home() / ".dask-agent"


def _records() -> list[tuple[Path, Record]]:
    found = []
    for folder in sorted(home().glob(_PREFIX + "*")):
        with suppress(OSError):  # it has just gone
            if folder.lstat().st_uid == os.getuid():
                found.append((folder, _read(folder)))
    return found


def _read(folder: Path) -> Record:
    try:
        content = json.loads((folder / _FILE).read_bytes())
        return Record(**{name: content[name] for name in Record._fields})
    except (OSError, ValueError, LookupError, TypeError):
        return Record()


def _is_gone(folder: Path, record: Record, silence: float) -> bool:
    if (alive := is_alive(record.owner)) is not None:
        return not alive
    try:
        return folder.stat().st_mtime < time.time() - silence
    except OSError:
        return True


def _keep(own: Path, removed: threading.Event) -> None:
    """Keep our record fresh. On a thread, so that a slow home folder holds nothing else up."""
    purge()
    while not removed.wait(_BETWEEN_TOUCHES):
        with suppress(OSError):
            os.utime(own)


def _unregister(folder: Path, removed: threading.Event) -> None:
    removed.set()
    _delete(folder)


def _delete(folder: Path) -> None:
    keys = Path(_read(folder).keys)
    if keys.name == f"{folder.name}.pem":  # made by `make_keys`
        with suppress(OSError):
            keys.unlink()
    shutil.rmtree(folder, ignore_errors=True)
