"""`dask-agent doctor`: the link's own checks, once, and two that a worker does not wait for."""

import asyncio
import tempfile

from distributed.comm.addressing import address_from_user_args
from distributed.core import Server
from distributed.security import Security

from dask_agent.exits import NEVER_JOINED, OK, one_line, say
from dask_agent.plan.model import Plan
from dask_agent.plan.network import split_address
from dask_agent.plan.report import summary
from dask_agent.runtime.line import Refused
from dask_agent.runtime.reach import Attempt, Reached, Unreachable, locate, mismatch
from dask_agent.runtime.scheduler_gpu import scheduler_gpu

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
    address, _ = locate(plan.target)
    reached = await Attempt(address, _TIMEOUT, lambda step: _show("ok", step)).reach()
    try:
        if difference := mismatch(reached.packages):
            raise Unreachable(difference)
        _show("ok", f"package versions: both have distributed {reached.packages['distributed']}")
        with tempfile.TemporaryDirectory() as scratch:
            await _call_back(plan, reached, scratch)
        will_do, finding = await scheduler_gpu(reached, plan.settings.min_compute_capability)
        _show("ok" if will_do else "note", f"GPU: {finding}")
    finally:
        reached.line.close()


async def _call_back(plan: Plan, reached: Reached, scratch: str) -> None:
    network = plan.workers[0].network
    address = address_from_user_args(
        host=network["host"] or split_address(reached.line.comm.local_address)[1],
        port=network.get("worker_port", [0])[0],
        protocol=reached.address.partition("://")[0],
    )
    async with Server({}, local_directory=scratch, needs_workdir=False) as server:
        try:
            await server.listen(address, **Security().get_listen_args("worker"))
            address = network.get("contact_address") or server.address
            await asyncio.wait_for(
                reached.line.ask("proxy", msg={"op": "identity"}, worker=address), _TIMEOUT
            )
        except (OSError, Refused, asyncio.TimeoutError):
            raise Unreachable(
                f"way back: the scheduler cannot reach {address}; open the workers' ports, or "
                "choose another address with --interface, --host or --contact-address"
            ) from None
    _show("ok", f"way back: the scheduler reaches {address}")
