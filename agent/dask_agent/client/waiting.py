"""What the `Client()` of a script under `run` does first: wait for the cluster, and prepare it."""

import os
import time

import dask.config

from dask_agent.client.script_state import hand_on, take_state
from dask_agent.compat.tls import mend_tls
from dask_agent.rendezvous import Rendezvous


def wait_for_cluster(info: dict[str, str] | None = None) -> None:
    """A `distributed.client.security-loader`, which `Client` calls before any timeout runs.

    The supervisor holds the deadline. Outside such a command, this does nothing.
    """
    for path in dask.config.paths:
        rendezvous = Rendezvous(os.path.dirname(path), rank=0, size=1)
        if path == rendezvous.command_config:
            mend_tls()
            state = take_state(info["address"] if info else None)
            while os.path.exists(rendezvous.starting):
                time.sleep(0.01)
            if state:
                hand_on(state)
            dask.config.set(rendezvous.dashboard_config())
