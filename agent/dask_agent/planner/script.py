"""What can be read from the command of a `run`, without running any of it.

All of it is a guess, on which only speed and advice depend.
"""

import ast
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dask_agent.forkserver.libraries import SHAREABLE, shareable, with_parents
from dask_agent.processes import is_python

_MOST_SOURCE = 200_000  # bytes, which take about 40 ms to parse
_NOT_READ = {"dask", "distributed", "dask_agent", *SHAREABLE, *sys.stdlib_module_names}
_FOR_A_LOCAL_CLUSTER = {"n_workers", "threads_per_worker", "processes", "memory_limit"}
USE_A_PLAIN_CLIENT = "call Client() with no arguments"


class Script:
    def __init__(self, command: Sequence[str], search_path: str | None) -> None:
        self.folders: list[str] = []  # where it finds its own modules
        self.imports: set[str] = set()
        self._trees: list[ast.Module] = []  # of the user's own files
        self._budget = _MOST_SOURCE

        program = shutil.which(command[0], path=search_path) or command[0]
        wrapper = "" if is_python(program) else _wrapper_text(program)
        shebang = wrapper.partition("\n")[0][2:].split()
        python = next(filter(is_python, [program, *shebang]), None)
        self.python = python and shutil.which(python, path=search_path)
        self._is_direct = is_python(program) and "-i" not in command
        # A shell string or a wrapper script may name the Python script.
        words = [*command, *re.findall(r"[^\s'\";&|()]+", " ".join([*command, wrapper]))]
        if shebang and python:
            words = [program] if program.endswith(".py") else list(command[1:])
        self._read_main(words)

    @property
    def libraries(self) -> list[str]:
        """Not those that a module of the user's hides."""
        hidden = {name for name in self.imports if _source_of(name, self.folders)}
        return shareable(name for name in self.imports if name.partition(".")[0] not in hidden)

    @property
    def can_wait_for_its_cluster(self) -> bool:
        """Whether it uses Dask, in an interpreter that can import `dask_agent.client.waiting`."""
        is_ours = _environment(self.python or "/") == _environment(sys.executable)
        return self._is_direct and is_ours and bool(self.imports & {"dask", "distributed"})

    def advice(self) -> Iterator[str]:
        if self.python and _is_another_environment(self.python):
            yield (
                f"the command runs on {self.python}, but the workers on {sys.executable}, which "
                "may lack its packages; install dask-agent beside the command, and use that one"
            )
        calls = [
            (ast.unparse(node.func).rpartition(".")[2], node)
            for tree in self._trees
            for node in ast.walk(tree)
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute)
        ]
        called = {name for name, _ in calls}
        clients = [node for name, node in calls if name == "Client" and not node.args]
        sizes = [_FOR_A_LOCAL_CLUSTER & {word.arg for word in one.keywords} for one in clients]
        if "dask_mpi" in self.imports and "initialize" in called:
            yield "the script calls dask_mpi.initialize(), but has a cluster already; drop it"
        elif not all(sizes):
            return  # it has a plain Client(), so the rest may be for running without us
        elif sizes:
            yield (
                f"the script passes {min(sizes[0])} to Client, which Dask refuses where there is "
                f"a cluster already; {USE_A_PLAIN_CLIENT}, and size the workers with run's flags"
            )
        elif "LocalCluster" in called:
            yield (
                "the script makes a LocalCluster, which leaves this job's workers idle; "
                f"drop it, and {USE_A_PLAIN_CLIENT}"
            )

    def _read_main(self, words: list[str]) -> None:
        for position, word in enumerate(words):
            if word in ("-m", "-c") and any(map(is_python, words[:position])):
                self.folders = [os.getcwd()]
                argument = "".join(words[position + 1 : position + 2])
                if word == "-c":
                    self._read(os.fsencode(argument), "", is_users=True)
                else:
                    self._follow([argument, f"{argument}.__main__"])
                return
            if word.endswith(".py") and os.path.isfile(word):
                self.folders = [os.path.dirname(os.path.realpath(word))]
                self._read(_head(word), "", is_users=True)
                return

    def _read(self, source: bytes, package: str, is_users: bool) -> None:
        self._budget -= len(source)
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the command will give them
                tree = ast.parse(source)
            if is_users:
                self._trees.append(tree)
            # What a library imports in a function or under a condition is seldom needed.
            nodes = ast.walk(tree) if is_users else tree.body
            self._follow([name for node in nodes for name in _imported(node, package)])

    def _follow(self, modules: list[str]) -> None:
        new = sorted(with_parents(modules) - self.imports)
        self.imports.update(new)
        for name in new:
            if self._budget > 0 and name.partition(".")[0] not in _NOT_READ:
                own = _source_of(name, self.folders)
                if path := own or _source_of(name, sys.path):
                    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
                    self._read(_head(path), package, is_users=bool(own))


def _imported(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = package.rsplit(".", node.level - 1)[0] if node.level else ""
        return [".".join(filter(None, (base, node.module, alias.name))) for alias in node.names]
    return []


def _source_of(module: str, folders: Sequence[str]) -> Path | None:
    stem = module.replace(".", "/")
    paths = (Path(folder, stem + end) for folder in folders for end in ("/__init__.py", ".py"))
    return next(filter(os.path.isfile, paths), None)


def _head(path: str | Path) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(_MOST_SOURCE)
    return b""


def _wrapper_text(program: str) -> str:
    head = _head(program)
    return os.fsdecode(head) if head.startswith(b"#!") else ""


def _is_another_environment(python: str) -> bool:
    """A shim, as pyenv has, may lead anywhere."""
    return not _wrapper_text(python) and _environment(python) != _environment(sys.executable)


def _environment(python: str) -> Path:
    root = Path(python).absolute().parent.parent
    return root.resolve() if (root / "pyvenv.cfg").exists() else Path(python).resolve()
