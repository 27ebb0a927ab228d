"""Hosts that exist only as variables and files, and the plans made on them."""

from pathlib import Path
from unittest import mock

from dask_agent.config import layers
from dask_agent.config.files import distributed_defaults
from dask_agent.detect import gpus
from dask_agent.detect.host import Host
from dask_agent.detect.siblings import Comparison
from dask_agent.plan import cards
from dask_agent.plan.build import build_plan
from dask_agent.plan.model import Request
from dask_agent.planner.gather import gather_facts

GIB = 1 << 30
_DEFAULTS = distributed_defaults()


def make_host(variables="", name="b", files=None, root=Path("/nonexistent"), **facts):
    """16 CPUs of 64, and 64 GiB. In `variables`, + stands for a space."""
    for path, text in (files or {}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(str(text))
    environ = dict(pair.replace("+", " ").split("=", 1) for pair in variables.split())
    return Host(environ, name, tuple(range(16)), 64 * GIB, root=root, cpus=64)._replace(**facts)


def card(index, **changes):
    """As the NVML survey reports it."""
    usual = {"name": "Tesla T4", "memory": 16 * GIB, "capability": 7.5, "cpus": []}
    return {"uuid": f"GPU-{index}a", **usual, **changes}


def facts_for(request, host, nvidia=()):
    """`nvidia` is a list of cards, or how many."""
    survey = {"cards": list(map(card, range(nvidia))) if isinstance(nvidia, int) else nvidia}
    with (
        mock.patch.object(layers, "distributed_defaults", lambda: _DEFAULTS),
        mock.patch.object(gpus, "_survey", lambda _: survey),
        mock.patch.object(gpus, "NVML_LIBRARY", None if nvidia else "no-such-library"),
    ):
        return gather_facts(request, host)._replace(has_dask_cuda=False)


def plan(host, nvidia=(), role="worker", **flags):
    request = Request(role, flags, dict(host.environ))
    return build_plan(request, facts_for(request, host, nvidia))


def plans_together(hosts, nvidia=(), role="worker", **flags):
    """The plans of one host's tasks, in the order of their ranks, once they have met."""
    requests = [Request(role, flags, dict(host.environ)) for host in hosts]
    facts = [facts_for(*pair, nvidia) for pair in zip(requests, hosts, strict=True)]
    came = [index for index, one in enumerate(facts) if cards.needs_comparing(requests[0], one)]
    views = tuple(cards.view(facts[index]) for index in came)
    for position, index in enumerate(came):
        facts[index] = facts[index]._replace(comparison=Comparison(views, position))
    return list(map(build_plan, requests, facts))


def cards_of(plan):
    """The number of each card that a worker has."""
    return [gpu.position for worker in plan.workers for gpu in worker.gpus]


def open_mpi(rank, size):
    """The variables of one of `size` ranks on one host."""
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank, "LOCAL_SIZE": size}
    return " ".join(f"OMPI_COMM_WORLD_{name}={value}" for name, value in values.items())
