"""`dask-agent doctor`: the link's own checks, once, and two that a worker does not wait for."""

import asyncio
import tempfile
from typing import TYPE_CHECKING

from distributed.comm.addressing import address_from_user_args
from distributed.core import Server
from distributed.security import Security

from dask_agent.closed.finding import owners_keys
from dask_agent.closed.keys import tls_security
from dask_agent.compat import checks
from dask_agent.exits import NEVER_JOINED, OK
from dask_agent.link.connect import Attempt, Unreachable, locate
from dask_agent.log import one_line, say
from dask_agent.plan.model import Plan
from dask_agent.plan.network import split_address
from dask_agent.plan.report import summary

if TYPE_CHECKING:
    from dask_agent.link.connection import Connection

_TIMEOUT = 5.0


def examine(plan: Plan) -> int:
    try:
        asyncio.run(_examine(plan))
    except Unreachable as error:
        _show("FAIL", str(error))
        say(f"a worker cannot join: {error}")
        return NEVER_JOINED
    say("nothing stands in the way of joining")
    return OK


def _show(verdict: str, text: str) -> None:
    print(f"{verdict:<5}{one_line(text)}", flush=True)


async def _examine(plan: Plan) -> None:
    for line in summary(plan):
        _show("note", line)
    attempt = Attempt(
        locate(plan.target)[0], _TIMEOUT, plan.options, lambda step: _show("ok", step)
    )
    if changed := checks.changed(*checks.needed_by("worker", plan.uses_dask_cuda)):
        _show("note", f"{changed}, so workers start through Dask's own command, and more slowly")
        (await attempt.open_port())[1].close()
        _show("ok", f"port: {attempt.address} is open")
        return
    from dask_agent.link.connection import connect
    from dask_agent.link.scheduler_gpu import scheduler_gpu

    connection = await connect(attempt)
    connection.close()
    if connection.mismatch:
        raise Unreachable(connection.mismatch)
    if connection.version:
        _show("ok", f"package versions: both have distributed {connection.version}")
    else:
        _show("note", "package versions: the scheduler does not tell its own")
    with tempfile.TemporaryDirectory() as scratch:
        await _call_back(plan, connection, scratch)
    async with connection.calls() as scheduler:
        will_do, finding = await scheduler_gpu(scheduler, plan.settings.min_compute_capability)
    _show("ok" if will_do else "note", f"GPU: {finding}")


async def _call_back(plan: Plan, connection: "Connection", scratch: str) -> None:
    network = plan.workers[0].network
    address = address_from_user_args(
        host=network["host"] or split_address(connection.comm.local_address)[1],
        port=network.get("worker_port", [0])[0],
        protocol=connection.address.partition("://")[0],
    )
    keys = owners_keys(connection.address)
    security = tls_security(keys) if keys else Security(**plan.options.get("security") or {})
    async with Server({}, local_directory=scratch, needs_workdir=False) as server:
        try:
            await server.listen(address, **security.get_listen_args("worker"))
            address = network.get("contact_address") or server.address
            async with connection.calls() as scheduler:
                await asyncio.wait_for(scheduler.reaches(address), _TIMEOUT)
        except Exception:
            raise Unreachable(
                f"way back: the scheduler cannot reach {address}; open the workers' ports, or "
                "choose another address with --interface, --host or --contact-address"
            ) from None
    _show("ok", f"way back: the scheduler reaches {address}")
