"""What the plan of a `run` has besides: its rendezvous, closed doors, and room for the command."""

import copy
import os
import re
import socket
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import dask.config
import psutil

from dask_agent.closed.keys import throwaway_keys, tls_config
from dask_agent.config.layers import WORKER_PAGES
from dask_agent.detect.launchers import BATCH_LAUNCHERS, LAUNCHERS
from dask_agent.exits import BadInput
from dask_agent.plan.model import Hosting, Plan, Target
from dask_agent.planner.script import Script
from dask_agent.private_files import write_privately
from dask_agent.rendezvous import Rendezvous

# What tells an MPI library that it is one of a launch's ranks, and has it wait for the others.
# Slurm's CPU binding is this task's too, and fails an `srun` in any job that inherits it.
_OF_THIS_LAUNCH = re.compile(
    r"PMI_|PMIX_(?!MCA_|INSTALL_)|HYDI_|MPI_LOCAL|MV2_COMM_WORLD_|SLURM_(CPU_BIND|STEP_?ID)"
    r"|OMPI_(COMM_WORLD_|UNIVERSE_|APP_|NUM_APP_|FIRST_RANKS|FILE_LOCATION|MCA_(ess|orte_|pmix))"
)
# Each has one launch's tasks as its children, and no others.
_DAEMONS = {
    name
    for launcher in (*LAUNCHERS.values(), BATCH_LAUNCHERS["slurm"], BATCH_LAUNCHERS["flux"])
    for name in launcher.daemons
}


def open_rendezvous(plan: Plan, pid: int) -> Rendezvous:
    task, parent = plan.task, plan.scratch
    if task.size > 1:
        parent = os.path.abspath(os.path.expanduser(plan.settings.rendezvous_directory))
    name = "-".join(filter(None, (task.platform, task.job, task.element, task.step)))
    folder = os.path.join(parent, re.sub(r"[^\w.-]", "_", name, flags=re.ASCII))
    rendezvous = Rendezvous(folder, task.rank, task.size)
    try:
        rendezvous.open(pid)
    except OSError as error:
        raise BadInput(
            f"the tasks cannot meet in {rendezvous.folder}: {error.strerror}; "
            "pass a folder that every host can write as --rendezvous-directory"
        ) from None
    return rendezvous


def prepare_run(plan: Plan, rendezvous: Rendezvous, pid: int, is_alone: bool) -> Plan:
    """`is_alone` if the fork server is this task's own."""
    request = plan.request
    script = Script(request.command, request.environ.get("PATH"))
    environ = {key: text for key, text in request.environ.items() if not _OF_THIS_LAUNCH.match(key)}
    plan = _enclosed(plan, rendezvous)._replace(
        request=request._replace(environ=environ),
        script_folders=script.folders,
        libraries=script.libraries,
    )
    if plan.task.rank:
        return plan
    if report := request.flags.get("report"):
        _check_report(report)
    if plan.settings.tls:  # here, so that no lasting process holds the library that makes them
        write_privately(rendezvous.keys, throwaway_keys())
    host = plan.hosting.host or _reachable_address()
    protocol = plan.options.get("protocol", "tls" if plan.settings.tls else "tcp")
    has_own_hook = plan.config["distributed"]["client"].get("security-loader")
    hooks_the_client = script.can_wait_for_its_cluster and not has_own_hook
    starts_early = (
        hooks_the_client and is_alone and plan.settings.prefork and protocol in ("tcp", "tls")
    )
    hosting = Hosting(
        host=host,
        protocol=protocol,
        hooks_the_client=hooks_the_client,
        reserved_port=_reserve_port(host) if starts_early else 0,
        cpus=_launchs_cpus(pid) if plan.task.local_size > 1 else (),
        job_hosts=_job_hosts(environ) if plan.task.hosts > 1 else [],
    )
    return plan._replace(hosting=hosting, notes=[*plan.notes, *script.advice()])


def _enclosed(plan: Plan, rendezvous: Rendezvous) -> Plan:
    """Shut the doors of a `run`: TLS, no pages on workers, and loopback where that is enough."""
    config = copy.deepcopy(plan.config)
    changes = tls_config(rendezvous.keys) if plan.settings.tls else {}
    changes[WORKER_PAGES] = []
    dask.config.set(changes, config=config)
    loopback = "127.0.0.1" if plan.task.size == plan.task.local_size else None
    workers = [
        worker._replace(network=worker.network | {"host": worker.network["host"] or loopback})
        for worker in plan.workers
    ]
    return plan._replace(
        config=config,
        workers=workers,
        hosting=Hosting(host=plan.hosting.host or loopback),
        rendezvous=rendezvous,
        target=Target(file=rendezvous.scheduler_file),
        options=plan.options | {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


def _check_report(report: str) -> None:
    """Now, and not when the work is done."""
    if not find_spec("bokeh"):
        raise BadInput("--report needs bokeh; install it, or drop the flag")
    path = Path(report)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BadInput(f"cannot write --report {report}; name a file in a folder of yours")


def _reachable_address() -> str:
    """The address that this host's name has, which is how a batch system's hosts find it."""
    interfaces = psutil.net_if_addrs().values()
    ours = [one.address for known in interfaces for one in known if one.family == socket.AF_INET]
    try:
        named = socket.gethostbyname_ex(socket.gethostname())[2]
    except OSError:
        named = []
    outward = (one for one in (*named, *ours) if one in ours and not one.startswith("127."))
    return next(outward, "127.0.0.1")


def _reserve_port(host: str) -> int:
    """One that the kernel gives nobody else for a minute, as a connection to it has just ended."""
    with suppress(OSError), socket.create_server((host, 0)) as server:
        with socket.create_connection(server.getsockname(), timeout=1):
            server.accept()[0].close()
        return int(server.getsockname()[1])
    return 0


def _launchs_cpus(pid: int) -> tuple[int, ...]:
    """Those of all of its tasks on this host."""
    cpus: set[int] = set()
    with suppress(psutil.Error, StopIteration):
        parents = psutil.Process(pid).parents()
        daemon = next(one for one in parents if one.name().partition(".")[0] in _DAEMONS)
        for task in daemon.children():
            with suppress(psutil.Error):
                # mpirun's other children start its remote daemons, and are not bound.
                if task.uids().real == os.getuid() and task.name() not in ("ssh", "srun"):
                    cpus.update(task.cpu_affinity())
    return tuple(cpus)


def _job_hosts(environ: dict[str, str]) -> list[str]:
    """Only for a message, so a list that cannot be read is no fault."""
    hosts = environ.get("LSB_MCPU_HOSTS", "").split()[::2]
    with suppress(KeyError, OSError):
        hosts = Path(environ["PBS_NODEFILE"]).read_text(errors="replace").split()
    slurms = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST", "")
    for prefix, ranges, suffix in re.findall(r"([^,\[]+)(?:\[([\d,-]+)\]([^,]*))?", slurms):
        if not ranges:
            hosts.append(prefix)
        for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", ranges):
            numbers = range(int(first), int(last or first) + 1)
            hosts += [f"{prefix}{number:0{len(first)}}{suffix}" for number in numbers]
    return list(dict.fromkeys(host.partition(".")[0] for host in hosts))
