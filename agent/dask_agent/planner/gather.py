"""Gathering the facts for a request, and making its plan. Dask must have been imported."""

from importlib.util import find_spec

from dask_agent.config.blobs import mend_dasks
from dask_agent.config.from_flags import put_flags
from dask_agent.config.layers import Config, receive
from dask_agent.config.settings import Settings, read_settings
from dask_agent.detect import cgroups
from dask_agent.detect.allocation import allocated_gpus
from dask_agent.detect.gpus import MASKS, Found
from dask_agent.detect.host import Host, Sourced
from dask_agent.detect.platforms import detect_task
from dask_agent.detect.scratch import find_scratch
from dask_agent.detect.siblings import compare_views
from dask_agent.detect.task import Task
from dask_agent.exits import BadInput, GpuUnusable
from dask_agent.plan import cards, environment, network
from dask_agent.plan.build import build_plan
from dask_agent.plan.encryption import missing_keys
from dask_agent.plan.facts import Facts
from dask_agent.plan.model import Plan, Request

_NVML_TIMEOUT = 60.0
_SCHEDULERS_NVML_TIMEOUT = 5.0
_SIBLING_WAIT = 10.0


def make_plan(request: Request, pid: int | None = None) -> Plan:
    """`pid` is the task that is about to start; without one, the plan is only to be looked at."""
    mend_dasks(request.environ)
    facts = gather_facts(request, Host.observe(request.environ, pid))
    if request.role == "worker" and facts.task.is_contained:
        _check_keys(request, facts)
    if pid is not None and cards.needs_comparing(request, facts):
        view = cards.view(facts)
        wait = facts.settings.wait_for_tasks or _SIBLING_WAIT
        facts = facts._replace(comparison=compare_views(facts.host, facts.task, view, wait))
    return build_plan(request, facts)


def gather_facts(request: Request, host: Host) -> Facts:
    """Everything that can be found out without the other tasks."""
    flags = request.flags
    config = receive(request.environ, flags)
    put_flags(config, flags, "scheduler" if request.role == "scheduler" else "worker")
    settings = read_settings(flags, config.get("agent"))
    target = network.find_target(request, config)
    _check_scheme(target.value.address)

    given = environment.given_variables(flags.get("env", ()))
    has_nanny = request.role != "worker" or flags.get("nanny", True)
    variables = environment.configured_variables(config, given, request.environ, has_nanny)
    for name in MASKS:
        if name in variables and (mask := variables[name].value) is not None:
            host = host._replace(environ={**host.environ, name: mask})
        else:
            variables.pop(name, None)  # erasing a mask would reach for other jobs' cards

    task = detect_task(host, settings.platform, settings.tasks_per_host, settings.tasks)
    scratch_choices = [
        Sourced(flags.get("local_directory"), "--local-directory"),
        Sourced(config.get("temporary-directory"), config.source("temporary-directory")),
    ]
    found = _find_gpus(request, config, settings, host, task)
    return Facts(
        config=config,
        settings=settings,
        target=target,
        variables=variables,
        host=host,
        task=task,
        cpu_limits=cgroups.cpu_limits(host),
        memory_limits=cgroups.memory_limits(host),
        scratch=find_scratch(host, task, scratch_choices),
        found=found,
        has_dask_cuda=bool(found.gpus and find_spec("dask_cuda")),
    )


def _find_gpus(
    request: Request, config: Config, settings: Settings, host: Host, task: Task
) -> Found:
    asked_for = cards.reason_to_need_gpu(request.flags, settings) is not None
    flags = request.flags
    if settings.gpus == "off":
        return Found(source="--gpus off" if "gpus" in flags else config.source("agent.gpus"))
    if request.role == "scheduler" and not asked_for:
        try:
            return allocated_gpus(host, task, asked_for=False, timeout=_SCHEDULERS_NVML_TIMEOUT)
        except GpuUnusable as error:
            return Found(source=str(error).rpartition("; ")[0])  # the rest is advice for workers
    is_chosen = "gpus" in flags or config.get("agent.gpus") is not None
    is_dasks_line = request.role == "guard" or (flags.get("taken_over") and not is_chosen)
    if is_dasks_line and not asked_for:
        return Found(source="this command asks for none, and agent.gpus does not either")
    timeout = min(settings.death_timeout or _NVML_TIMEOUT, settings.stall)
    return allocated_gpus(host, task, asked_for=asked_for, timeout=timeout)


def _check_keys(request: Request, facts: Facts) -> None:
    """Elsewhere they are waited for, as a scheduler may yet leave them in the home folder."""
    address = facts.target.value.address or ""
    problem = missing_keys(address, facts.config.values)
    spec = request.flags.get("spec_options", {})
    if problem and "security" not in spec:
        from dask_agent.closed.finding import owners_keys

        if not owners_keys(address):
            raise BadInput(problem)


def _check_scheme(address: str | None) -> None:
    scheme = (address or "").partition("://")[0]
    if scheme and scheme not in network.BUILT_IN_SCHEMES:
        from importlib.metadata import entry_points

        if not entry_points(group="distributed.comm.backends", name=scheme):
            raise BadInput(
                f"the scheduler address is {address!r}; it must be an address whose scheme Dask "
                "knows, such as tcp:// or tls://"
            )
