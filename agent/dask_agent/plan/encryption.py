"""Whether an address and the TLS settings go together."""

from collections.abc import Iterable
from typing import Any

from dask_agent.config.from_flags import TLS
from dask_agent.config.layers import lookup, split_key
from dask_agent.exits import BadInput


def missing_keys(address: str, config: dict[str, Any]) -> str | None:
    needed = (lookup(config, split_key(f"{TLS}.{key}")) for key in ("ca-file", "worker.cert"))
    if address.startswith("tls://") and not all(needed):
        return f"TLS: {address} needs --tls-ca-file, --tls-cert and --tls-key"
    return None


def check_plain(address: str, requires_encryption: bool) -> None:
    if address.startswith(("tcp://", "ws://")) and requires_encryption:
        raise BadInput(f"TLS: encryption is required, but {address} is plain; use tls://")


def check_closable(protocols: Iterable[Any], addresses: Iterable[Any], to_open: str) -> None:
    """For the options of a scheduler that is to be closed. `to_open` is how not to close it."""
    for one in filter(None, [*protocols, *(one for one in addresses if "://" in str(one))]):
        if (name := str(one).partition(":")[0]) not in ("tls", "wss"):
            raise BadInput(
                f"the cluster is closed with TLS, which {name}:// cannot carry; leave the "
                f"protocol out, or pass {to_open} to let in anyone who can reach the scheduler"
            )
