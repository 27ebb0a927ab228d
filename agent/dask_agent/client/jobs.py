"""What the job scripts of `dask_agent.jobqueue` have in common."""

import os
import re
import shlex
import sys
from typing import Any

import dask.config

from dask_agent.client.config import config_env
from dask_agent.client.shell import Python, quote_with_variables
from dask_agent.closed.keys import tls_config
from dask_agent.compat import jobqueue as compat
from dask_agent.config.layers import WORKER_PAGES, key_variable
from dask_agent.forkserver.libraries import CLIENTS_LIBRARIES, SHAREABLE

_IN_DIRECTIVES = ("job_name", "log_directory", "queue", "account", "project")
_USUAL_COMMANDS = (None, "distributed.cli.dask_worker", "dask_agent worker")


class AgentJob(compat.Job):
    """`cores`, `memory` and `processes` count per node. A subclass adds one batch system."""

    job_id_variable = ""  # where a job finds its own id
    live_job = ""  # a pattern for each id in the output of `listing` that may yet run
    launcher = ""  # starts one agent on each node
    between_commands = "\n"

    def __init__(
        self,
        scheduler: str | None = None,
        name: str | None = None,
        nodes: int = 1,
        config_options: dict[str, Any] | None = None,
        packed_config: dict[str, str] | None = None,
        closed: bool = False,
        keys: str | None = None,
        **options: Any,
    ) -> None:
        def setting(key: str) -> Any:
            section = options.get("config_name") or self.config_name
            return options.get(key) or dask.config.get(f"jobqueue.{section}.{key}", None)

        if not isinstance(nodes, int) or nodes < 1:
            raise ValueError(f"nodes is {nodes!r}; it must be a whole number above 0")
        for text in (name, *map(setting, _IN_DIRECTIVES)):
            if re.search(r"[\x00-\x1f]", str(text)):
                raise ValueError(f"{text!r} holds a control character, which no job script can")
        if re.search(r"\b(t?csh|fish)\b", str(setting("shebang"))):
            raise ValueError(f"shebang is {setting('shebang')!r}, but the script is for sh or bash")
        self.nodes, self.closed, self.keys = nodes, closed, keys
        self.config_options, self.packed_config = config_options or {}, packed_config
        self.python = Python.parse(setting("python") or shlex.quote(sys.executable))
        self.nanny = options.get("nanny", True)
        self.own_command = setting("worker_command")
        if self.own_command in _USUAL_COMMANDS:
            self.own_command = None
        elif nodes > 1:
            raise ValueError("a worker_command runs on one node: its workers would share a name")
        security = options.pop("security", None)
        self.tls = security.get_tls_config_for_role("worker") if security else {}
        if interface := setting("interface"):
            options["interface"] = shlex.quote(interface)
        if local_directory := setting("local_directory"):
            options["local_directory"] = quote_with_variables(local_directory)
        self.refusal = ""  # what the batch system said, if it did not take the job
        super().__init__(scheduler, name, **options)

        self.processes_per_node = self.worker_processes
        if self.job_header:
            self.job_header = re.sub(r"(?m)^(#\S+ (-[Jeo] ))(.*)$", self._quoted, self.job_header)
        self.add_directives()
        if nodes > 1:
            self.spread()

    @property
    def worker_count(self) -> int:
        return self.processes_per_node * self.nodes

    def add_directives(self) -> None:
        """Ask for what the agent needs of this batch system."""

    def spread(self) -> None:
        """Ask for `nodes` hosts, and set `launcher`."""
        raise NotImplementedError

    def listing(self) -> str:
        """A command that lists all of this user's jobs."""
        raise NotImplementedError

    def log(self) -> str | None:
        """Where this job's errors are written, if anywhere."""
        raise NotImplementedError

    def directive(self, *flags: str) -> str | None:
        """The last value that the header gives to any of these."""
        values = re.findall(
            rf"(?m)^#.*? (?:{'|'.join(flags)})[ =]+(\"[^\"]*\"|\S+)", self.job_header
        )
        return values[-1].strip("\"'") if values else None

    async def live_jobs(self) -> set[str]:
        return set(re.findall(self.live_job, await self.call(self.listing()), re.MULTILINE))

    async def start(self) -> None:
        self.submitted_in = os.getcwd()
        try:
            await super().start()
        except Exception as error:
            self.refusal = " ".join(str(error).split())
            raise

    def commands(self) -> str:
        lines = [*self.prologue, *self.exports(), self.python.command(self._main(), self.launcher)]
        return self.between_commands.join(lines)

    def find_keys(self, path: str) -> list[str]:
        """Lines that set $dask_keys."""
        return [f"dask_keys={shlex.quote(path)}"]

    def exports(self) -> list[str]:
        packed = self.packed_config or config_env(**self.config_options)
        lines = [f"export {name}={shlex.quote(value)}" for name, value in packed.items()]
        if libraries := [name for name in SHAREABLE if name in sys.modules]:
            lines.append(f"export {CLIENTS_LIBRARIES}={','.join(libraries)}")
        if self._hides_pages:
            lines.append(f"export {key_variable(WORKER_PAGES)}='[]'")
        if self.keys:
            lines += self.find_keys(self.keys)
            # Flags cover the worker's own role. A task that calls get_client needs the client's.
            for key in tls_config(self.keys):
                if ".client." in key or key.endswith(".ca-file"):
                    lines.append(f'export {key_variable(key)}="$dask_keys"')
        return lines

    @property
    def _hides_pages(self) -> bool:
        return self.closed and "--dashboard" not in self.stock_flags

    def _main(self) -> str:
        """All that follows the interpreter."""
        flags = ["--name", quote_with_variables(self.name)]
        if self._hides_pages:
            flags += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        for key in ("ca_file", "cert", "key"):
            if self.tls.get(key):
                path = '"$dask_keys"' if self.keys else quote_with_variables(self.tls[key])
                flags += [f"--tls-{key.replace('_', '-')}", path]
        if self.own_command:
            worker = f"{self.python.interpreter} -m {self.own_command}"
            main = f"guard {self.scheduler} -- {worker}"
        else:
            main = "worker"
            flags += ["--nworkers", str(self.processes_per_node)]
            if not self.nanny:
                flags.append("--no-nanny")
        return " ".join(["-m dask_agent", main, str(self.scheduler), *flags, self.stock_flags])

    def _quoted(self, directive: re.Match[str]) -> str:
        start, flag, value = directive.groups()
        is_plain = re.fullmatch(r"""[\w%./+=:,@\[\]-]*|"[^"]*"|'[^']*'""", value)
        if is_plain or flag + value in self.job_extra_directives:
            return directive[0]
        return start + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
