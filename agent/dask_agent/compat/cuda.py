"""dask-cuda's workers, one GPU at a time."""

import ctypes
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from dask_agent import variables
from dask_agent.detect.cuda import CUDA_LIBRARY
from dask_agent.detect.gpus import MASK, Gpu
from dask_agent.exits import BadInput, GpuUnusable
from dask_agent.plan.model import WorkerPlan

N = TypeVar("N")

# Nanny keywords that CUDAWorker lacks in some release, or would mangle.
_OURS = (
    *("name", "memory_limit", "resources", "host", "port", "worker_port", "contact_address"),
    "http_prefix",
)


def make_nanny(make: Callable[..., N], planned: WorkerPlan, address: str, options: Any) -> N:
    """Let CUDAWorker decide what a GPU worker needs, and build our nanny from that."""
    assert planned.gpu
    ours = {name: options.pop(name) for name in _OURS if name in options}
    preloads, argv = options.pop("preload", []), options.pop("preload_argv", [])
    preloads = [preloads] if isinstance(preloads, str) else list(preloads)
    argvs = argv if argv and not isinstance(argv[0], str) else [argv] * len(preloads)
    captured: dict[str, Any] = {}
    dask_cuda = import_module("dask_cuda")
    _teach_dask_cuda(planned.gpu, planned.affinity, Nanny=lambda _, **kw: captured.update(kw))
    environ = dict(os.environ)
    os.environ[MASK] = planned.gpu.uuid  # so that it makes one nanny, for this card
    try:
        dask_cuda.CUDAWorker(address, memory_limit=ours["memory_limit"], **options)
    except ValueError as error:
        raise BadInput(f"dask-cuda refuses the flags: {error}") from None
    finally:
        variables.replace_with(environ)
    ours["env"] = planned.env  # its own card first, and then the rest, for NVLink and CUDA IPC
    # dask-cuda would pass its own preload's argument to the user's preloads too.
    ours["preload_argv"] = [*argvs, captured["preload_argv"]]
    ours["preload"] = [*preloads, *captured["preload"]]
    return make(
        address, **{name: value for name, value in captured.items() if value is not None} | ours
    )


def enter_gpu(gpu: Gpu, affinity: tuple[int, ...]) -> None:
    """In the worker. dask-cuda only logs a CUDA that does not work, and joins anyway."""
    import_module("dask_cuda")
    import_module("pynvml").nvmlInit()  # dask-cuda counts on Dask for this, where we may stop it
    _teach_dask_cuda(gpu, affinity)
    try:
        error = ctypes.CDLL(CUDA_LIBRARY).cuInit(0)
    except OSError as missing:
        error = missing
    if error:
        raise GpuUnusable(
            f"CUDA cannot start on {gpu.uuid} (error {error}); check the driver, and in a "
            "container that NVIDIA_DRIVER_CAPABILITIES has 'compute'"
        )


def _teach_dask_cuda(gpu: Gpu, affinity: tuple[int, ...], **others: object) -> None:
    """Give dask-cuda our facts about the one GPU that is its own.

    Its own look-ups give a MIG slice its parent's memory, size RMM pools by the host's first
    card, ignore the CPUs that we were given, and crash where a query is not supported.
    """
    answers = {
        "get_device_total_memory": lambda *_, **__: gpu.memory,
        "has_device_memory_resource": lambda *_, **__: gpu.memory is not None,
        "get_cpu_affinity": lambda *_, **__: list(affinity),
        **others,
    }
    for name in ("utils", "worker_common", "cuda_worker", "plugins"):
        if module := sys.modules.get(f"dask_cuda.{name}"):
            vars(module).update({key: answers[key] for key in answers if hasattr(module, key)})
