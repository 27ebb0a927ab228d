"""Reading YAML config, and importing Dask, which reads it too."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import yaml

from dask_agent.config.blobs import MAX_UNPACKED, Tree, mend_dasks
from dask_agent.exits import BadInput, Failure

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_yaml(path: str | Path) -> Tree:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_UNPACKED + 1)
        if len(content) > MAX_UNPACKED:
            raise BadInput(f"{path} is larger than the limit of 16 MiB")
        tree = yaml.load(content, _LOADER)
    except OSError as error:
        raise BadInput(f"cannot read the config file {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{path}, line {line}: broken YAML: {error.problem}") from None
    except yaml.reader.ReaderError:
        raise BadInput(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except BadInput:
        raise
    except ValueError as error:
        raise BadInput(f"{path}: broken YAML: {error}") from None
    if not isinstance(tree, dict | None):
        raise BadInput(f"{path} must hold 'key: value' lines, not a {type(tree).__name__}")
    return tree or {}


def distributed_defaults() -> Tree:
    """Read from the file, because config must be in force before `distributed` is imported."""
    spec = find_spec("distributed")
    if spec is None or spec.origin is None:
        raise Failure("distributed is not installed; install dask-agent with its dependencies")
    return read_yaml(Path(spec.origin).with_name("distributed.yaml"))


@contextmanager
def fast_yaml() -> Iterator[None]:
    """Have Dask read its defaults with libyaml, which is ten times as fast."""
    usual = yaml.safe_load
    yaml.safe_load = lambda stream: yaml.load(stream, _LOADER)
    try:
        yield
    finally:
        yaml.safe_load = usual


def import_dask() -> None:
    """Import Dask, turning bad config into a message."""
    mend_dasks(os.environ)
    if (named := os.environ.get("DASK_CONFIG")) and not os.path.exists(named):
        raise BadInput(f"DASK_CONFIG names {named}, which does not exist; correct or unset it")
    try:
        with fast_yaml():
            import dask  # noqa: F401
    except (ValueError, TypeError) as error:
        if malformed := re.match(r"A dask config file at '(.*)' is malformed", str(error)):
            read_yaml(malformed[1])
            raise BadInput(
                f"Dask cannot decode {malformed[1]}; use UTF-8 for file and locale"
            ) from None
        raise BadInput(f"Dask refuses a DASK_* variable or inherited key: {error}") from None
