"""Reaching a scheduler step by step, so that a failure names its step and its fix."""

import asyncio
import json
import os
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import dask.config
import distributed
from distributed.comm import parse_address
from distributed.comm.registry import get_backend
from distributed.core import rpc
from distributed.security import Security
from packaging.version import Version

from dask_agent.exits import BadInput
from dask_agent.plan.model import Target
from dask_agent.plan.network import scheduler_address, split_address
from dask_agent.plan.options import check_encryption
from dask_agent.runtime.line import Line

_IDENTITY_CAN_SKIP_WORKERS = Version("2025.5")


class Unreachable(Exception):
    pass


class Reached(NamedTuple):
    line: Line
    address: str
    id: str
    packages: dict[str, str]
    connection_args: dict[str, Any]

    def own_connection(self) -> rpc:
        """For a slow request, which must not hold up the line."""
        return rpc(self.address, connection_args=self.connection_args)


def locate(target: Target) -> tuple[str, str | None]:
    """The scheduler's address, and the id that its file promises."""
    if not target.file:
        assert target.address
        return target.address, None
    try:
        content = json.loads(Path(target.file).read_bytes())
        return scheduler_address(content["address"]), content.get("id")
    except OSError as error:
        problem = f"cannot be read ({error.strerror}); check the path, and that this host shares it"
    except (ValueError, KeyError, TypeError, RecursionError):
        problem = 'is half-written, or is not JSON with an "address"; let the scheduler write it'
    raise Unreachable(f"scheduler file: {target.file} {problem}")


class Attempt:
    """One try at a scheduler. `passed` is told each step that succeeds."""

    def __init__(self, address: str, timeout: float, passed: Callable[[str], None]) -> None:
        self.address, self.timeout, self.passed = address, timeout, passed
        self.encrypted = address.startswith(("tls://", "wss://"))

    async def look_up(self) -> tuple[str, int]:
        _, host, port = split_address(self.address)
        host = host.strip("[]")
        try:
            lookup = asyncio.get_running_loop().getaddrinfo(host, port)
            await asyncio.wait_for(lookup, max(self.timeout, 10))
        except (OSError, UnicodeError, asyncio.TimeoutError):
            raise Unreachable(
                f"name lookup: {host} does not resolve on {socket.gethostname()}; "
                "check its spelling and DNS, or use the scheduler's IP address"
            ) from None
        self.passed(f"name lookup: {host} resolves")
        return host, port

    @asynccontextmanager
    async def opening(self) -> AsyncIterator[None]:
        try:
            yield
        except asyncio.TimeoutError:
            raise Unreachable(
                f"port: {self.address} does not answer; check the address and firewalls"
                + ", and that the scheduler speaks TLS" * self.encrypted
            ) from None
        except (OSError, ValueError) as error:  # the latter if a plain server speaks before TLS
            root: BaseException = error
            while cause := root.__cause__ or getattr(root, "real_error", None):
                root = cause
            refused = isinstance(root, OSError) and not isinstance(
                root, ssl.SSLError | ConnectionResetError
            )
            if self.encrypted and not (refused and getattr(root, "errno", None)):
                raise self._tls_failure(root) from None
            reason = os.strerror(number) if (number := getattr(root, "errno", None)) else root
            raise Unreachable(
                f"port: {self.address} cannot be reached ({reason}); "
                "check that the scheduler is running and listens on that address"
            ) from None

    def _tls_failure(self, error: BaseException) -> Unreachable:
        reason = getattr(error, "verify_message", None) or getattr(error, "reason", None)
        return Unreachable(
            f"TLS: the handshake with {self.address} failed ({reason or 'it hung up'}); check that "
            "the scheduler speaks TLS, and that both sides' certificates come from the same CA"
        )

    async def open_port(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """As far as one can get without speaking the scheduler's version of the protocol."""
        host, port = await self.look_up()
        self.encrypted = False
        async with self.opening():
            return await asyncio.wait_for(asyncio.open_connection(host, port), self.timeout)

    async def reach(self) -> Reached:
        scheme, location = parse_address(self.address)
        if scheme != "gateway":
            await self.look_up()
        args = _connection_args(self.address)
        connector = get_backend(scheme).get_connector()
        async with self.opening():
            comm = await asyncio.wait_for(connector.connect(location, **args), self.timeout)
        self.passed(f"port: {self.address} is open")
        try:
            return await asyncio.wait_for(self._greet(comm, args), self.timeout)
        except Exception as error:
            comm.abort()
            raise self._greeting_failure(error) from None

    async def _greet(self, comm: Any, args: dict[str, Any]) -> Reached:
        await comm.write(ours := comm.handshake_info())
        comm.handshake_options = comm.handshake_configuration(ours, await comm.read())
        if self.encrypted:
            self.passed("TLS: both sides accept the other's certificate")
        line = Line(comm)
        packages = (await line.ask("versions", packages=[]))["packages"]
        brief = Version(packages["distributed"]) >= _IDENTITY_CAN_SKIP_WORKERS
        identity = await line.ask("identity", **{"n_workers": 0} if brief else {})
        if "workers" not in identity:
            raise Unreachable(f"port: {self.address} is a {identity['type']}, not a scheduler")
        return Reached(line, self.address, identity["id"], packages, args)

    def _greeting_failure(self, error: Exception) -> Unreachable:
        if isinstance(error, Unreachable):
            return error
        if isinstance(error, asyncio.TimeoutError):
            return Unreachable(
                f"port: {self.address} is open but silent; check that it is the scheduler's port, "
                "not the dashboard's, and that the scheduler is not frozen"
            )
        if isinstance(error, OSError) and self.encrypted:
            return self._tls_failure(error)
        if isinstance(error, OSError):
            return Unreachable(
                f"TLS: {self.address} hung up on a plain connection; if the scheduler uses TLS, "
                "give a tls:// address with --tls-ca-file, --tls-cert and --tls-key"
            )
        return Unreachable(
            f"package versions: {self.address} does not speak the protocol of distributed "
            f"{distributed.__version__}; check that it is a Dask scheduler, "
            "and install the same version on both"
        )


def _connection_args(address: str) -> dict[str, Any]:
    check_encryption(address, dask.config.config)  # an address from a file is news to us
    try:
        args: dict[str, Any] = Security().get_connection_args("worker")
    except (OSError, ValueError) as error:
        raise BadInput(f"TLS: the certificate, key or CA cannot be loaded ({error})") from None
    return args


def mismatch(theirs: dict[str, str]) -> str:
    """How the scheduler's packages differ from ours, where that can break the protocol."""
    if theirs["distributed"] == distributed.__version__:
        return ""
    return (
        f"package versions differ: the scheduler has distributed {theirs['distributed']} and this "
        f"worker has {distributed.__version__}; install the same on both"
    )
