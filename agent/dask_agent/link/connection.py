"""A connection that speaks Dask's protocol, made as the workers make theirs."""

import asyncio
import pickle
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import dask.config
import distributed
from distributed.comm import Comm
from distributed.core import rpc
from distributed.security import Security

from dask_agent.closed.finding import owners_keys
from dask_agent.closed.keys import tls_security
from dask_agent.compat.comm import introduce, open_comm, shake_hands
from dask_agent.compat.scheduler import SchedulerCalls
from dask_agent.exits import BadInput
from dask_agent.link.connect import Attempt, Unreachable
from dask_agent.plan.encryption import check_plain, missing_keys

_FOR_A_BUSY_SCHEDULER = 60.0


class Connection(NamedTuple):
    comm: Comm
    address: str
    id: str | None  # None, like its version, if the scheduler refuses to tell
    version: str | None
    args: dict[str, Any]

    @property
    def mismatch(self) -> str:
        """How the scheduler's packages differ from ours, where that can break the protocol."""
        if self.version in (None, distributed.__version__):
            return ""
        return (
            f"package versions differ: the scheduler has distributed {self.version} and this "
            f"worker has {distributed.__version__}; install the same on both"
        )

    async def dropped(self) -> None:
        with suppress(OSError):
            await self.comm.read()

    @asynccontextmanager
    async def calls(self) -> AsyncIterator[SchedulerCalls]:
        """On a connection of their own, since an idle one may have been dropped in silence."""
        async with rpc(self.address, connection_args=self.args, timeout=5) as remote:
            yield SchedulerCalls(remote)

    def close(self) -> None:
        self.comm.abort()


async def connect(attempt: Attempt) -> Connection:
    comm, args = await _open(attempt)

    async def greet() -> Connection:
        await shake_hands(comm)
        if attempt.encrypted:
            attempt.passed("TLS: both sides accept the other's certificate")
        packages, identity = await introduce(comm)
        if identity and "workers" not in identity:
            raise Unreachable(f"port: {attempt.address} is a {identity['type']}, not a scheduler")
        return Connection(
            comm, attempt.address, identity.get("id"), packages.get("distributed"), args
        )

    try:
        return await asyncio.wait_for(greet(), attempt.timeout)
    except Exception as error:
        comm.abort()
        raise _greeting_failure(attempt, error) from None


async def sign_of_life(attempt: Attempt) -> None:
    """The handshake is one, and no setting of the scheduler's can block it."""
    comm, _ = await _open(attempt)
    try:
        await asyncio.wait_for(shake_hands(comm), _FOR_A_BUSY_SCHEDULER)
    except (OSError, asyncio.TimeoutError):
        raise Unreachable from None
    finally:
        comm.abort()


async def _open(attempt: Attempt) -> tuple[Comm, dict[str, Any]]:
    if not attempt.address.startswith("gateway://"):
        await attempt.look_up()
    args = await _connection_args(attempt)
    with attempt.opening():
        comm = await asyncio.wait_for(open_comm(attempt.address, args), attempt.timeout)
    attempt.passed(f"port: {attempt.address} is open")
    return comm, args


async def _connection_args(attempt: Attempt) -> dict[str, Any]:
    if path := attempt.options.get("preloads_security"):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            attempt.options["security"] = pickle.load(file)  # kept, since its task may end first
    own = attempt.options.get("security")
    # On a thread, since the home folder may be slow.
    if not own and (keys := await asyncio.to_thread(owners_keys, attempt.address)):
        attempt.address, attempt.encrypted = attempt.address.replace("tcp://", "tls://"), True
        attempt.passed("keys: your own scheduler has left them in ~/.dask-agent")
        with suppress(OSError):  # it has just ended
            return dict(tls_security(keys).get_connection_args("worker"))
    if not own and (problem := missing_keys(attempt.address, dask.config.config)):
        raise Unreachable(f"{problem}, or a `dask-agent scheduler` of yours that shares ~")
    try:
        args: dict[str, Any] = Security(**own or {}).get_connection_args("worker")
    except (OSError, TypeError, ValueError) as error:
        raise BadInput(f"TLS: the certificate, key or CA cannot be loaded ({error})") from None
    check_plain(attempt.address, args["require_encryption"])  # an address from a file is news
    if server_name := attempt.options.get("scheduler_sni"):
        args["server_hostname"] = server_name
    return args


def _greeting_failure(attempt: Attempt, error: Exception) -> Unreachable:
    if isinstance(error, Unreachable):
        return error
    if isinstance(error, asyncio.TimeoutError):
        return Unreachable(
            f"port: {attempt.address} is open but silent; check that it is the scheduler's port, "
            "not the dashboard's, and that the scheduler is not frozen"
        )
    if isinstance(error, OSError) and attempt.encrypted:
        return attempt.tls_failure(error)
    if isinstance(error, OSError):
        return Unreachable(
            f"TLS: {attempt.address} hung up on a plain connection; if the scheduler uses TLS, "
            "give a tls:// address with --tls-ca-file, --tls-cert and --tls-key"
        )
    return Unreachable(
        f"package versions: {attempt.address} does not speak the protocol of distributed "
        f"{distributed.__version__}; check that it is a Dask scheduler, "
        "and install the same version on both"
    )
