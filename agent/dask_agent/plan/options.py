"""Flags that go to Dask as keywords that are the same for every worker."""

from typing import Any

from dask_agent.config.layers import Config
from dask_agent.config.settings import checked
from dask_agent.plan import sizes
from dask_agent.plan.cards import names_cuda_class
from dask_agent.plan.model import CUDA_OPTIONS, DEFAULT_CLASS, PLANNED_KEYWORDS, Flags, Request


def worker_options(request: Request, config: Config) -> dict[str, Any]:
    flags = request.flags
    options = {
        "worker_class": DEFAULT_CLASS if names_cuda_class(flags) else flags.get("worker_class"),
        "dashboard": flags.get("dashboard", True),
        "dashboard_address": checked(
            "--dashboard-address", dashboard_address, flags.get("dashboard_address", ":0")
        ),
        "http_prefix": flags.get("dashboard_prefix"),
        "protocol": flags.get("protocol", "").removesuffix("://") or None,
        "scheduler_sni": flags.get("scheduler_sni"),
        "preload": flags.get("preload") or config.get("distributed.worker.preload"),
        "preload_argv": request.extra_args or config.get("distributed.worker.preload-argv"),
        "preload_nanny": flags.get("preload_nanny"),
        **_cuda_options(flags),
    }
    if (spec := flags.get("spec_options")) is not None:
        del options["dashboard"], options["dashboard_address"]  # a class has defaults of its own
        options |= {name: spec[name] for name in spec if name not in PLANNED_KEYWORDS}
    return {name: value for name, value in options.items() if value is not None}


def dashboard_address(value: object) -> str:
    for address in str(value).split(","):
        port = address.rstrip("/").rpartition(":")[2]
        if (":" in address or port.isdigit()) and not (port.isdigit() and int(port) < 65536):
            raise ValueError("a port, or an address such as :8787 or 127.0.0.1:8787")
    return str(value)


def _cuda_options(flags: Flags) -> dict[str, object]:
    for flag, size in {
        "--device-memory-limit": flags.get("device_memory_limit"),
        "--rmm-pool-size": flags.get("rmm_pool_size"),
        "--rmm-maximum-pool-size": flags.get("rmm_maximum_pool_size"),
        "--rmm-release-threshold": flags.get("rmm_release_threshold"),
    }.items():
        if size not in (None, "auto", "default"):
            checked(flag, lambda text: sizes.memory(text, 1), size)
    return {name: value for name, value in flags.items() if name in CUDA_OPTIONS}
