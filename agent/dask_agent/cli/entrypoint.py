"""What entrypoint.sh does before its command: the `EXTRA_*` settings of Dask's stock image."""

import os

from dask_agent.cli.takeover import belongs_elsewhere
from dask_agent.exits import BadInput

_UNSUPPORTED = ("EXTRA_APT_PACKAGES", "EXTRA_CONDA_PACKAGES")
_CONDA_FILE = "/opt/app/environment.yml"


def enter(args: list[str]) -> list[str]:
    for name in _UNSUPPORTED:
        if os.environ.get(name, "").strip():
            raise BadInput(
                f"{name} is not supported; install those packages when building the image"
            )
    if os.path.exists(_CONDA_FILE):
        raise BadInput(f"{_CONDA_FILE} is not supported; install it when building the image")
    if words := os.environ.pop("EXTRA_PIP_PACKAGES", "").split():
        from dask_agent.cli.extra_pip import install

        install(words)
    if not args or (args[0].startswith("-") and args[0] not in ("--help", "--version")):
        # In an image whose own Dask is too old for us, that Dask is the one that is meant.
        theirs = ["python", "-m", "distributed.cli.dask_worker"]
        return [*(theirs if belongs_elsewhere("python") else ["worker"]), *args]
    return args
