"""Flags that go to Dask as config, or as keywords that are the same for every worker."""

import os
from collections.abc import Mapping
from typing import Any

from dask_agent.config.layers import Config, lookup, split_key
from dask_agent.config.settings import checked, duration
from dask_agent.exits import BadInput
from dask_agent.plan import sizes
from dask_agent.plan.layout import names_cuda_class
from dask_agent.plan.model import CUDA_OPTIONS, DEFAULT_CLASS, Request

TLS = "distributed.comm.tls"
LIFETIME = "distributed.worker.lifetime"
_DEVICE_SIZES = (
    "device_memory_limit",
    "rmm_pool_size",
    "rmm_maximum_pool_size",
    "rmm_release_threshold",
)


def put_flags(config: Config, request: Request) -> None:
    flags, owner = request.flags, "scheduler" if request.role == "scheduler" else "worker"
    keys = {
        "tls_ca_file": f"{TLS}.ca-file",
        "tls_cert": f"{TLS}.{owner}.cert",
        "tls_key": f"{TLS}.{owner}.key",
        "lifetime": f"{LIFETIME}.duration",
        "lifetime_stagger": f"{LIFETIME}.stagger",
        "lifetime_restart": f"{LIFETIME}.restart",
    }
    for name, key in keys.items():
        flag = "--" + name.replace("_", "-")
        if name in flags:
            config.put(split_key(key), flags[name], flag)
        label, value = flag if name in flags else key, config.get(key)
        if value and name.startswith("tls"):
            config.put(split_key(key), _tls_material(label, str(value)), config.source(key))
            if name in flags and config.get("distributed.comm.require-encryption") is None:
                config.put(split_key("distributed.comm.require-encryption"), True, flag)
        elif value and name != "lifetime_restart":
            checked(label, duration, value)


def _tls_material(label: str, value: str) -> str:
    if "-----BEGIN" in value:
        return value.replace("\\n", "\n").strip() + "\n"  # Dask knows text by its line breaks
    if not os.path.isfile(value) or not os.access(value, os.R_OK):
        # Anything long may be a key that has lost its first line.
        what = repr(value) if len(value) < 150 and "\n" not in value else "its value"
        raise BadInput(f"{label} must be a readable file or PEM text, and {what} is neither")
    return os.path.abspath(value)


def check_encryption(address: str, config: dict[str, Any]) -> None:
    def get(key: str) -> Any:
        return lookup(config, split_key(key))

    if address.startswith("tls://") and not (get(f"{TLS}.ca-file") and get(f"{TLS}.worker.cert")):
        raise BadInput(f"TLS: {address} needs --tls-ca-file, --tls-cert and --tls-key")
    if address.startswith(("tcp://", "ws://")) and get("distributed.comm.require-encryption"):
        raise BadInput(f"TLS: encryption is required, but {address} is plain; use tls://")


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
        **flags.get("spec_options", {}),
    }
    return {name: value for name, value in options.items() if value is not None}


def dashboard_address(value: object) -> str:
    for address in str(value).split(","):
        port = address.rstrip("/").rpartition(":")[2]
        if (":" in address or port.isdigit()) and not (port.isdigit() and int(port) < 65536):
            raise ValueError("a port, or an address such as :8787 or 127.0.0.1:8787")
    return str(value)


def _cuda_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    for name in _DEVICE_SIZES:
        if flags.get(name, "auto") not in ("auto", "default"):
            checked("--" + name.replace("_", "-"), lambda size: sizes.memory(size, 1), flags[name])
    return {name: flags[name] for name in CUDA_OPTIONS if name in flags}
