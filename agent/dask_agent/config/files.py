"""Reading YAML config, and importing Dask, which reads it too."""

import copy
import os
import sys
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import yaml

from dask_agent.compat.config import dask_parsing_yaml_with, malformed_file
from dask_agent.config import limits
from dask_agent.config.blobs import MAX_UNPACKED, Tree, mend_dasks
from dask_agent.exits import BadInput, Failure
from dask_agent.log import say

# libyaml is ten times as fast.
_FastLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MAX_DIGITS = 1000  # parsing 1:2:3:... takes quadratic time

hooked_config: Tree = {}  # all of Dask's config, if a site hook imported Dask before we did


class _Constructor(yaml.constructor.SafeConstructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """PyYAML's own errors quote the value, which may be a secret, and give no line."""
        try:
            if not node.tag.endswith((":int", ":float")) or len(node.value) <= _MAX_DIGITS:
                return super().construct_object(node, deep)
            problem = f"a number is longer than the limit of {_MAX_DIGITS} digits"
        except (yaml.YAMLError, ValueError, LookupError, AttributeError, ArithmeticError):
            problem = "a value starts with ! or is not a valid date or number"
        raise yaml.MarkedYAMLError(
            problem=f"{problem}; put it in quotes", problem_mark=node.start_mark
        )


class _Loader(_Constructor, _FastLoader):  # type: ignore[misc]
    __init__ = _FastLoader.__init__


class _SlowLoader(_Constructor, yaml.SafeLoader):
    __init__ = yaml.SafeLoader.__init__


def _parse(given: str | bytes | IO[str], source: str) -> Any:
    content = given if isinstance(given, str | bytes) else given.read()
    limits.check(source, characters=len(content))
    loader: Any = _Loader
    try:
        limits.check_yaml(yaml.parse(content, loader), source)
    except yaml.MarkedYAMLError as error:
        # JSON writes an emoji as two escapes, which Dask's parser takes and libyaml does not.
        if "Unicode character escape" not in str(error.problem):
            raise
        loader = _SlowLoader
        limits.check_yaml(yaml.parse(content, loader), source)
    return yaml.load(content, loader)


def read_yaml(path: str | Path) -> Tree:
    try:
        with open(path, "rb") as file:
            tree = _parse(file.read(MAX_UNPACKED + 1), str(path))
    except OSError as error:
        raise BadInput(f"cannot read the config file {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = error.problem or ""
        if problem.startswith("found undefined"):  # without libyaml, it goes on to say what
            problem = "a value starts with * or !; put it in quotes"
        elif problem.endswith("cannot start any token"):
            problem = "indent with spaces, not tabs, and quote a value that starts with @, ` or %"
        raise BadInput(f"{path}, line {line}: broken YAML: {problem}") from None
    except yaml.reader.ReaderError:
        raise BadInput(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not isinstance(tree, dict | None):
        raise BadInput(f"{path} must hold 'key: value' lines, not a {type(tree).__name__}")
    return tree or {}


def distributed_defaults() -> Tree:
    """Read from the file, because config must be in force before `distributed` is imported."""
    spec = find_spec("distributed")
    if spec is None or spec.origin is None:
        raise Failure("distributed is not installed; install dask-agent with its dependencies")
    content = Path(spec.origin).with_name("distributed.yaml").read_bytes()
    defaults: Tree = yaml.load(content, _FastLoader)
    return defaults


def fast_yaml() -> AbstractContextManager[None]:
    """For importing `distributed`, which reads only its own defaults."""
    return dask_parsing_yaml_with(partial(yaml.load, Loader=_FastLoader))


def checked_yaml() -> AbstractContextManager[None]:
    """For whenever Dask reads the node's config files."""
    return dask_parsing_yaml_with(partial(_parse, source="a config file"))


def import_dask() -> None:
    """Import Dask, which reads the node's config files, turning bad config into a message."""
    if imported := sys.modules.get("dask.config"):
        hooked_config.update(copy.deepcopy(imported.config))
    mend_dasks(os.environ)
    if (named := os.environ.get("DASK_CONFIG")) and not os.path.exists(named):
        say(f"DASK_CONFIG names {named}, which does not exist; going on without it, as Dask does")
    try:
        with checked_yaml():
            import dask  # noqa: F401
    except (ValueError, TypeError, RecursionError) as error:
        if path := malformed_file(error):
            read_yaml(path)  # for a message that names the file and quotes none of it
            raise BadInput(f"Dask cannot decode {path}; use UTF-8 for file and locale") from None
        raise BadInput(f"Dask refuses a DASK_* variable or inherited key: {error}") from None
