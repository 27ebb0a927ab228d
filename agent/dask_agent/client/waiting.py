"""What the `Client()` of a script under `run` does first: wait for the cluster, and prepare it."""

import os
import time

import dask.config

from dask_agent.client.script_state import hand_on_state
from dask_agent.compat.tls import keep_errors_apart
from dask_agent.rendezvous import Rendezvous


def wait_for_cluster(info: object = None) -> None:
    """A `distributed.client.security-loader`, which `Client` calls before any timeout runs.

    The supervisor holds the deadline. Outside such a command, this does nothing.
    """
    for path in dask.config.paths:
        rendezvous = Rendezvous(os.path.dirname(path), rank=0, size=1)
        if path == rendezvous.command_config:
            keep_errors_apart()
            while os.path.exists(rendezvous.starting):
                time.sleep(0.01)
            hand_on_state()
            dask.config.set(rendezvous.dashboard_config())
