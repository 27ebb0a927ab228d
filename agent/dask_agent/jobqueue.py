"""dask-jobqueue's clusters, starting their workers through the agent."""

from importlib.util import find_spec

if not find_spec("dask_jobqueue"):
    raise ModuleNotFoundError(
        "dask_agent.jobqueue needs dask-jobqueue; install dask-agent's 'jobqueue' extra",
        name="dask_jobqueue",
    )

from dask_agent.client.clusters import (
    HTCondorCluster,
    LSFCluster,
    PBSCluster,
    SGECluster,
    SLURMCluster,
)

__all__ = ["HTCondorCluster", "LSFCluster", "PBSCluster", "SGECluster", "SLURMCluster"]
