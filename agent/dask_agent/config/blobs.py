"""Config as one word: our packed format, and the one that Dask writes."""

import base64
import json
import re
import zlib
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from dask_agent.exits import BadInput

OURS = "DASK_AGENT_CONFIG"
DASKS = "DASK_INTERNAL_INHERIT_CONFIG"
MAX_UNPACKED = 16 << 20
_VERSION = "v1"

Tree = dict[str, Any]


def pack(changes: Tree, replaced: list[str]) -> str:
    """`changes` merge into the receiver's config, once the maps in `replaced` are emptied."""
    text = json.dumps({"set": changes, "replace": replaced}, separators=(",", ":")).encode()
    if len(text) > MAX_UNPACKED:
        raise BadInput(f"the config takes {len(text)} bytes, and a worker accepts 16 MiB")
    return f"{_VERSION}.{base64.urlsafe_b64encode(zlib.compress(text, 9)).decode().rstrip('=')}"


def unpack(value: str) -> tuple[Tree, list[str]]:
    """The reverse of `pack`, for a blob or the path of a file that holds one."""
    if (path := value.strip().strip("'\"")).startswith("/"):
        try:
            with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
                value = file.read(2 * MAX_UNPACKED)
        except OSError as error:
            raise BadInput(f"{OURS} names {path}, which cannot be read: {error.strerror}") from None
    version, _, body = _tidy(value).partition(".")
    if version != _VERSION and re.fullmatch(r"v\d{1,6}", version):
        raise BadInput(f"{OURS} has format {version}, and we read {_VERSION}; upgrade dask-agent")
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(_decode(body), MAX_UNPACKED + 1)
        if len(text) <= MAX_UNPACKED:
            match json.loads(text):
                case {"set": dict(changes), "replace": list(replaced)}:
                    if version == _VERSION and inflater.eof and not inflater.unused_data:
                        return changes, replaced
    except (ValueError, zlib.error, RecursionError):
        text = b""
    if len(text) > MAX_UNPACKED:
        raise BadInput(f"{OURS} unpacks to more than the limit of 16 MiB; send less config")
    raise _damaged(OURS, value)


def mend_dasks(environ: MutableMapping[str, str]) -> None:
    """Respell Dask's blob in the one way that does not crash `import dask`."""
    if not (value := _tidy(environ.pop(DASKS, ""))):
        return
    try:
        if isinstance(json.loads(text := _decode(value)), dict):
            environ[DASKS] = base64.urlsafe_b64encode(text).decode()
            return
    except (ValueError, RecursionError):
        pass
    raise _damaged(DASKS, value)


def _tidy(value: str) -> str:
    """Undo what shells, YAML and editors do to a long word."""
    return re.sub(r"\\\r?\n|\s", "", value).strip("'\"")


def _decode(text: str) -> bytes:
    text = text.rstrip("=").replace("-", "+").replace("_", "/")  # either alphabet
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)


def _damaged(variable: str, value: str) -> BadInput:
    return BadInput(
        f"{variable} is truncated or damaged ({len(value)} characters); "
        "pack the config again and check that nothing on the way cuts it short"
    )
