"""dask-jobqueue's clusters, starting their workers through the agent."""

from dask_agent.client.clusters import LSFCluster, SLURMCluster

__all__ = ["LSFCluster", "SLURMCluster"]
