"""The flags, in the groups that `--help` shows. Their values are checked when planning."""

from typing import Any

import click

from dask_agent.config.settings import PLATFORMS


class Flag(click.Option):
    group = ""


def _flag(spelling: str, help: str, **attributes: Any) -> Flag:
    """`spelling` is `--name VALUE`, `--name VALUE...` if it may repeat, `--on/--off` or `--on`."""
    name, _, value = spelling.partition(" ")
    if value:
        attributes |= {"metavar": value.removesuffix("..."), "multiple": value.endswith("...")}
    elif "/" not in name:
        attributes["is_flag"] = True
    names = [name, attributes.pop("keyword")] if "keyword" in attributes else [name]
    if value.endswith("..."):
        help += " May repeat."
    return Flag(names, help=help, **attributes)


def _group(title: str, *flags: Flag) -> list[Flag]:
    for flag in flags:
        flag.group = title
    return list(flags)


_SCHEDULER = _group(
    "Scheduler",
    _flag("--scheduler-file FILE", "Read the scheduler's address from this file."),
    _flag("--tls-ca-file PEM", "The TLS authority: a path, or PEM text."),
    _flag("--tls-cert PEM", "The TLS certificate: a path, or PEM text."),
    _flag("--tls-key PEM", "The TLS key: a path, or PEM text."),
    _flag("--scheduler-sni NAME", "The scheduler's TLS server name, if not its host name."),
)
_WORKERS = _group(
    "Workers",
    _flag(
        "--nworkers N",
        "A number, 'auto', or negative to count back from the CPUs. Default: 1, or 1 a GPU."
        " Under 'run', 0 leaves the first task none.",
    ),
    _flag(
        "--nthreads N", "Threads of each worker. Default: its share of the CPUs; 1 under dask-cuda."
    ),
    _flag(
        "--memory-limit SIZE",
        "Memory of each worker: a size, a fraction, 0 for no limit, or 'auto' (the default).",
    ),
    _flag("--name NAME", "The worker's name. Several workers get NAME-0, NAME-1 and so on."),
    _flag("--resources PAIRS", 'Numbers or labels to advertise, such as "DB=2 site=lab-2".'),
    _flag(
        "--local-directory DIR", "Where to keep scratch files. Default: the job's own, or TMPDIR."
    ),
    _flag("--worker-class CLASS", "Default: dask.distributed.Worker, or dask-cuda's on GPUs."),
    _flag("--nanny/--no-nanny", "Give each worker a nanny. Default: yes."),
    _flag(
        "--preload MODULE...",
        "A module or file for each worker to load. Unknown arguments go to it.",
    ),
    _flag("--preload-nanny MODULE...", "A module or file for each nanny to load."),
    _flag("--pre-import MODULES", "Import these (comma-separated) once, for all workers to share."),
    _flag(
        "--prefork/--no-prefork",
        "Fork workers from one import of Dask (the default), or spawn each.",
    ),
    _flag("--pid-file FILE", "Write the agent's process id here."),
)
_STOPPING = _group(
    "Stopping",
    _flag(
        "--death-timeout TIME",
        "Exit once the scheduler has been away this long; 0 waits for ever. Default: 60s.",
    ),
    _flag(
        "--stall-timeout TIME",
        "Exit once an import, a start or the scheduler has hung this long. Default: 15m.",
    ),
    _flag(
        "--grace TIME",
        "How long a stop may take. Default: a little under the platform's kill delay.",
    ),
    _flag(
        "--idle-timeout TIME", "Drain a worker that has run nothing for this long. Default: never."
    ),
    _flag("--lifetime TIME", "Drain each worker after this long."),
    _flag("--lifetime-stagger TIME", "Move each lifetime by up to this much, at random."),
    _flag(
        "--lifetime-restart/--no-lifetime-restart",
        "Start a new worker after each lifetime. Default: no.",
    ),
)
_NETWORK = _group(
    "Network",
    _flag(
        "--host HOST", "The address to listen on. Default: the one that routes to the scheduler."
    ),
    _flag(
        "--interface LIST",
        "Listen on the first of these names or subnets that exists: ib0,eth0 or 10.1.0.0/16.",
    ),
    _flag("--protocol NAME", "tcp, tls or ucx. Default: the scheduler's."),
    _flag("--worker-port PORTS", "A port, or a range such as 3000:3026. Default: any."),
    _flag("--nanny-port PORTS", "The same, for nannies."),
    _flag(
        "--listen-address ADDRESS",
        "Such as tcp://0.0.0.0:9000. Each further worker takes the next port.",
    ),
    _flag("--contact-address ADDRESS", "Where others reach the listen address, if that differs."),
    _flag("--dashboard/--no-dashboard", "Serve each worker's dashboard. Default: yes."),
    _flag(
        "--dashboard-address ADDRESS",
        "Where to serve it. Default: :0. Under 'run' it is the scheduler's.",
    ),
    _flag("--dashboard-prefix PATH", "A prefix for its URLs."),
)
_CONFIG = _group(
    "Config",
    _flag("--config FILE...", "Read Dask config from this YAML file."),
    _flag("--set KEY=VALUE...", "Set a Dask config key."),
    _flag("--unset KEY...", "Erase a Dask config key."),
    _flag("--env NAME=VALUE...", "Set an environment variable."),
)
_LOG = _group(
    "The log",
    _flag("--log-format FORMAT", "text (the default), or json for one object a line."),
    _flag("--verbose", "Log each event and order of the supervisor."),
)
_BATCH = _group(
    "Batch jobs",
    _flag(
        "--platform NAME",
        f"auto (the default), {', '.join(PLATFORMS[:-1])} or {PLATFORMS[-1]}.",
    ),
    _flag("--tasks-per-host N", "How many agents share this host, where the platform cannot tell."),
    _flag("--tasks N", "How many agents were launched in all, where the platform cannot tell."),
)
_CLUSTER = _group(
    "The cluster",
    _flag(
        "--tls/--no-tls",
        "Admit only holders of throw-away keys. Default: yes, but for 'scheduler' in a container.",
    ),
    _flag(
        "--rendezvous-directory DIR",
        "Where tasks meet; every host must share it. Default: ~/.dask-agent.",
    ),
    _flag(
        "--wait-for-tasks TIME",
        "How long the command waits for tasks that are late. Default: the death timeout.",
    ),
    _flag("--report FILE", "Write Dask's performance report for the whole command."),
)
_GPUS = _group(
    "GPUs",
    _flag("--gpus MODE", "auto (the default), require or off."),
    _flag("--gpus-per-worker N", "Cards of each worker, for tasks that use several. Default: 1."),
    _flag(
        "--min-compute-capability X.Y", "The oldest GPU that will do for a scheduler. Default: 7.0."
    ),
)
_CUDA = _group(
    "dask-cuda (each needs a GPU)",
    _flag(
        "--device-memory-limit SIZE",
        "Spill to the host beyond this size or fraction. Default: 0.8.",
    ),
    _flag("--enable-cudf-spill/--disable-cudf-spill", "Let cuDF do its own spilling."),
    _flag("--cudf-spill-stats LEVEL", "The level of cuDF's spilling statistics.", type=int),
    _flag("--rmm-pool-size SIZE", "Start an RMM pool of this size or fraction."),
    _flag("--rmm-maximum-pool-size SIZE", "The most that the pool may grow to."),
    _flag("--rmm-managed-memory/--no-rmm-managed-memory", "Use CUDA managed memory."),
    _flag("--rmm-async/--no-rmm-async", "Use RMM's asynchronous allocator."),
    _flag("--rmm-release-threshold SIZE", "What that allocator keeps before it releases memory."),
    _flag("--rmm-log-directory DIR", "Write RMM's logs here."),
    _flag(
        "--rmm-track-allocations/--no-rmm-track-allocations",
        "Report RMM's allocations to the dashboard.",
    ),
    _flag(
        "--set-rmm-allocator-for-libs LIBS",
        "Have cupy, torch or both (comma-separated) use RMM.",
        keyword="rmm_allocator_external_lib_list",
    ),
    _flag("--enable-tcp-over-ucx/--disable-tcp-over-ucx", "UCX over TCP."),
    _flag("--enable-infiniband/--disable-infiniband", "UCX over InfiniBand."),
    _flag("--enable-nvlink/--disable-nvlink", "UCX over NVLink."),
    _flag("--enable-rdmacm/--disable-rdmacm", "UCX with the RDMA connection manager."),
    _flag(
        "--multiprocessing-method NAME",
        "'spawn' means --no-prefork; 'fork' and 'forkserver' the default.",
        type=click.Choice(["spawn", "fork", "forkserver"]),
    ),
)
# How a command line that was taken over passes on what no flag can say.
_TAKEN_OVER = [
    _flag("--cuda-command NAME", "", hidden=True),
    _flag("--python-option OPTION...", "", hidden=True),
    _flag("--spec-options JSON", "", hidden=True),
    _flag("--taken-over", "", hidden=True),
]

_ANY_WORKER = [
    *_WORKERS,
    *_STOPPING,
    *_NETWORK,
    *_CONFIG,
    *_LOG,
    *_BATCH,
    *_GPUS,
    *_CUDA,
    *_TAKEN_OVER,
]
WORKER = [*_SCHEDULER, *_ANY_WORKER]


def _chosen(names: str, *groups: list[Flag]) -> list[Flag]:
    return [one for one in WORKER if one.name in names.split() or any(one in g for g in groups)]


RUN = [*_CLUSTER, *_ANY_WORKER]
SCHEDULER = _chosen(
    "tls_ca_file tls_cert tls_key pid_file local_directory stall_timeout grace"
    " platform gpus min_compute_capability",
    _CONFIG,
    _LOG,
    _TAKEN_OVER,
) + [flag for flag in _CLUSTER if flag.name == "tls"]
WATCHDOG = _chosen("scheduler_file death_timeout stall_timeout grace")
GUARD = [*WATCHDOG, *_CONFIG, *_LOG]
CONFIG = _chosen("config set unset")


def left_to_preloads(args: list[str]) -> list[Flag]:
    """Dask hands a preload every flag that it lacks, so on its lines ours come before that."""
    names = [word.partition("=")[0] for word in args]
    if "--taken-over" not in names or "--preload" not in names:
        return []
    ours = _chosen("prefork stall_timeout grace idle_timeout", _CONFIG, _LOG, _BATCH, _GPUS)
    if "--cuda-command" not in names:
        ours += _chosen("pre_import", _CUDA)
    before = set(names[: names.index("--preload")])
    return [one for one in ours + _CLUSTER if before.isdisjoint(one.opts + one.secondary_opts)]


_RENAMED = {
    "--nprocs": "--nworkers",
    "--bokeh": "--dashboard",
    "--no-bokeh": "--no-dashboard",
    "--bokeh-port": "--dashboard-address",
    "--bokeh-prefix": "--dashboard-prefix",
}
_WITHOUT_EFFECT = (
    "--reconnect",
    "--no-reconnect",
    "--shared-filesystem",
    "--no-shared-filesystem",
    "--disable-jit-unspill",
)
_OPPOSITES = {"--jupyter": "--no-jupyter", "--show": "--no-show"} | {
    one: other
    for flag in WORKER
    for on, off in zip(flag.opts, flag.secondary_opts, strict=False)
    for one, other in ((on, off), (off, on))
}


def modernise(args: list[str]) -> list[str]:
    """Respell what cluster managers still send: old names, and `--flag True`."""
    result: list[str] = []
    for position, word in enumerate(args):
        name, equals, value = word.partition("=")
        if word == "--":
            result += args[position:]
            break
        after_a_switch = result and result[-1] in (*_OPPOSITES, *_WITHOUT_EFFECT)
        if after_a_switch and word.lower() in ("true", "false"):
            if word.lower() == "false":
                result[-1] = _OPPOSITES.get(result[-1], result[-1])
        else:
            result.append(_RENAMED.get(name, name) + equals + value)
    return [word for word in result if word not in _WITHOUT_EFFECT]
