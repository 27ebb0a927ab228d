"""The job scripts of `dask_agent.jobqueue`."""

import re
import shlex
import sys
from typing import Any

import dask.config
from dask_jobqueue import lsf, slurm
from dask_jobqueue.core import Job
from distributed.core import Status

from dask_agent.client.config import config_env

_IN_DIRECTIVES = ("job_name", "log_directory", "queue", "account", "project")


class AgentJob(Job):  # type: ignore[misc]
    """`cores`, `memory` and `processes` count per node."""

    job_header: str
    worker_processes: int

    def __init__(
        self,
        scheduler: str | None = None,
        name: str | None = None,
        nodes: int = 1,
        config_options: dict[str, Any] | None = None,
        packed_config: dict[str, str] | None = None,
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
        self.nodes, self.config_options = nodes, config_options or {}
        self.packed_config = packed_config
        security = options.pop("security", None)
        tls = security.get_tls_config_for_role("worker") if security else {}
        options |= {
            "python": setting("python") or shlex.quote(sys.executable),
            "worker_command": "dask_agent worker",
            "interface": setting("interface") and shlex.quote(setting("interface")),
            "local_directory": setting("local_directory") and _path(setting("local_directory")),
        }
        super().__init__(scheduler, name, **options)

        flags = ["--nworkers", str(self.worker_processes)]
        flags += ["--no-nanny"] * (not options.get("nanny", True))
        for key in ("ca_file", "cert", "key"):
            flags += [f"--tls-{key.replace('_', '-')}", tls[key]] if tls.get(key) else []
        named = shlex.join(["--name", str(name), *flags])
        self._command_template: str = self._command_template.replace(f"--name {name}", named, 1)
        self.job_header = re.sub(r"(?m)^(#\w+ -[Jeo] )(.*)$", _quote_directive, self.job_header)
        if nodes > 1:
            self.spread()
        self.worker_processes *= nodes  # by which the cluster counts

    def spread(self) -> None:
        """Ask for `nodes` hosts, and start one agent on each."""
        raise NotImplementedError

    async def close(self) -> None:
        await super().close()
        self.status = Status.closed  # a closing cluster checks this of any job still referred to

    def job_script(self) -> str:
        script: str = super().job_script()
        exports = (self.packed_config or config_env(**self.config_options)).items()
        lines = [f"export {name}={shlex.quote(value)}" for name, value in exports]
        # With exec, a signal meant for the job's shell reaches the agent.
        command = self._command_template
        return script.replace(command, "\n".join([*lines, f"exec {command}"]))


def _path(path: object) -> str:
    """Quote a path, but for $NAME and a leading ~, which only the job's host can fill in."""
    parts = re.split(r"(^~(?:/|$)|\$\w+|\$\{\w+\})", str(path))
    return "".join(
        (part if part[0] == "~" else f'"{part}"') if index % 2 else shlex.quote(part)
        for index, part in enumerate(parts)
        if part
    )


def _quote_directive(match: re.Match[str]) -> str:
    flag, value = match.groups()
    if re.fullmatch(r"""[\w%./+=:,@\[\]-]*|"[^"]*"|'[^']*'""", value):
        return match[0]
    return flag + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


class SLURMJob(AgentJob, slurm.SLURMJob):  # type: ignore[misc]
    def spread(self) -> None:
        tasks = f"#SBATCH -N {self.nodes}\n#SBATCH --ntasks-per-node=1"
        self.job_header = re.sub(r"(?m)^#SBATCH -n 1$", "", self.job_header) + "\n" + tasks
        # Some releases of srun do not inherit the CPU count. Nor may one task's exit end the rest.
        srun = 'srun --export=ALL --kill-on-bad-exit=0 --wait=0 -c "${SLURM_CPUS_PER_TASK:-1}"'
        self._command_template = f"{srun} {self._command_template}"


class LSFJob(AgentJob, lsf.LSFJob):  # type: ignore[misc]
    def spread(self) -> None:
        asked = re.search(r"(?m)^#BSUB -n (\d+)$", self.job_header)
        slots = int(asked[1]) if asked else self.worker_cores
        header = re.sub(r'(?m)^#BSUB (-n \d+|-R "span\[hosts=1\]")$\n?', "", self.job_header)
        lines = [f"#BSUB -n {slots * self.nodes}", f'#BSUB -R "span[ptile={slots}]"']
        self.job_header = "\n".join([header.rstrip(), *lines])
        hosts = (
            """$(echo "$LSB_MCPU_HOSTS" | awk '{for (i = 1; i < NF; i += 2) printf "%s ", $i}')"""
        )
        self._command_template = (
            f'blaunch -no-shell -z "{hosts}" {self._command_template} --tasks-per-host 1'
        )
