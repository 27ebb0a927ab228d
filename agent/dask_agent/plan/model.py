"""What is asked for, and what was decided. Plain values, with no Dask behind them.

Values are named tuples where they can be, since each dataclass adds a millisecond to every start.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from dask_agent.config.settings import Settings
from dask_agent.exits import BadInput

if TYPE_CHECKING:
    from dask_agent.detect.gpus import Found, Gpu
    from dask_agent.detect.host import Sourced
    from dask_agent.detect.task import Task
    from dask_agent.rendezvous import Rendezvous

CUDA_CLASS = "dask_cuda.CUDAWorker"
DEFAULT_CLASS = "dask.distributed.Worker"
# The flags that only `dask cuda worker` has, as CUDAWorker names them.
CUDA_OPTIONS = (
    *("device_memory_limit", "enable_cudf_spill", "cudf_spill_stats"),
    *("rmm_pool_size", "rmm_maximum_pool_size", "rmm_managed_memory", "rmm_async"),
    *("rmm_allocator_external_lib_list", "rmm_release_threshold", "rmm_log_directory"),
    *("rmm_track_allocations", "enable_tcp_over_ucx", "enable_infiniband", "enable_nvlink"),
    "enable_rdmacm",
)
# The keywords of a `dask spec` that a plan is made from. The rest reach the class as given.
PLANNED_KEYWORDS = (
    *("scheduler", "scheduler_ip", "scheduler_port", "scheduler_file", "death_timeout"),
    *("name", "nthreads", "memory_limit", "resources", "env", "local_directory", "worker_class"),
    "pid_file",
)


class Flags(TypedDict, total=False):
    """The flags that were given, as typed. Their values are checked when planning."""

    scheduler: str
    scheduler_file: str
    scheduler_sni: str
    tls: bool
    tls_ca_file: str
    tls_cert: str
    tls_key: str
    rendezvous_directory: str
    wait_for_tasks: str
    report: str
    taken_over: bool  # the command line was Dask's own

    nworkers: str
    nthreads: str
    memory_limit: str
    name: str
    resources: str
    local_directory: str
    worker_class: str
    nanny: bool
    preload: Sequence[str]
    preload_nanny: Sequence[str]
    pre_import: str
    prefork: bool
    pid_file: str

    death_timeout: str
    stall_timeout: str
    grace: str
    idle_timeout: str
    lifetime: str
    lifetime_stagger: str
    lifetime_restart: bool

    host: str
    interface: str
    protocol: str
    worker_port: str
    nanny_port: str
    listen_address: str
    contact_address: str
    dashboard: bool
    dashboard_address: str
    dashboard_prefix: str

    config: Sequence[str]
    set: Sequence[str]
    unset: Sequence[str]
    env: Sequence[str]
    log_format: str
    verbose: bool

    platform: str
    tasks: str
    tasks_per_host: str
    gpus: str
    gpus_per_worker: str
    min_compute_capability: str

    device_memory_limit: str
    enable_cudf_spill: bool
    cudf_spill_stats: int
    rmm_pool_size: str
    rmm_maximum_pool_size: str
    rmm_managed_memory: bool
    rmm_async: bool
    rmm_allocator_external_lib_list: Sequence[str]
    rmm_release_threshold: str
    rmm_log_directory: str
    rmm_track_allocations: bool
    enable_tcp_over_ucx: bool
    enable_infiniband: bool
    enable_nvlink: bool
    enable_rdmacm: bool

    # What a command line that was taken over says, and no flag can.
    cuda_command: str  # what to call the dask-cuda command in messages
    python_option: Sequence[str]
    spec_options: dict[str, Any]  # keywords for the class of a `dask spec`


class Request(NamedTuple):
    role: str  # worker, run, scheduler or guard
    flags: Flags
    environ: dict[str, str]
    extra_args: Sequence[str] = ()  # for preloads, or `dask scheduler`
    command: Sequence[str] = ()  # to run or to guard
    command_is_dask: bool = False


class WorkerPlan(NamedTuple):
    name: str | None
    cls: str
    nthreads: int
    memory_limit: int  # 0 for none
    gpus: "tuple[Gpu, ...]"  # its own cards
    affinity: tuple[int, ...]
    resources: dict[str, float]
    env: dict[str, str]  # what it has beyond the environment that all share
    network: dict[str, Any]  # keywords for a Nanny

    @property
    def gpu(self) -> "Gpu | None":
        return self.gpus[0] if self.gpus else None


class Share(NamedTuple):
    """What is this task's of the host."""

    cpus: "Sourced[int]"
    memory: "Sourced[int]"
    found: "Found"


class Target(NamedTuple):
    """Where to find the scheduler."""

    address: str | None = None
    file: str | None = None

    def require(self) -> None:
        if not (self.address or self.file):
            raise BadInput(
                "no scheduler was given; pass its address (tcp://host:8786) or --scheduler-file, "
                "or set DASK_SCHEDULER_ADDRESS"
            )

    def __str__(self) -> str:
        return self.address or (f"the scheduler file {self.file}" if self.file else "none given")


class Hosting(NamedTuple):
    """Where the first task of a `run` puts the scheduler and the command."""

    host: str | None = None
    protocol: str = ""
    hooks_the_client: bool = False  # so that the command's first one runs `client.waiting`
    reserved_port: int = 0  # only where the command starts before the cluster
    cpus: tuple[int, ...] = ()  # where they are more than this task's
    job_hosts: Sequence[str] = ()


class Plan(NamedTuple):
    request: Request
    task: "Task"
    settings: Settings  # with the grace filled in
    nanny: bool
    target: Target
    config: dict[str, Any]
    workers: list[WorkerPlan]
    options: dict[str, Any]  # keywords that every Nanny gets
    variables: dict[str, "Sourced[str | None]"]  # None for one that is erased
    share: Share
    scratch_parent: str
    values: dict[str, "Sourced[object]"]  # what `plan` prints
    notes: list[str]
    hosting: Hosting = Hosting()
    # Filled in as the plan is carried out.
    supervisor: str = ""
    scratch: str = ""
    rendezvous: "Rendezvous | None" = None
    script_folders: Sequence[str] = ()  # where the command finds its own modules
    libraries: Sequence[str] = ()  # the shareable ones that the user's code imports

    @property
    def environ(self) -> dict[str, str]:
        """The environment in which Dask is imported."""
        merged = self.request.environ | {name: v.value for name, v in self.variables.items()}
        return {name: value for name, value in merged.items() if value is not None}

    @property
    def has_nanny_preloads(self) -> bool:
        configured = self.config["distributed"]["nanny"]["preload"]
        return bool(self.options.get("preload_nanny") or configured)

    @property
    def uses_dask_cuda(self) -> bool:
        return any(worker.cls == CUDA_CLASS for worker in self.workers)
