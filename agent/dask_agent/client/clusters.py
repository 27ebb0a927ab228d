"""Scaling in whole jobs. Dask's cluster classes take each job for one worker of the same name."""

import asyncio
import math
from typing import Any

import dask.config
import dask_jobqueue
from dask.utils import parse_bytes, parse_timedelta
from distributed.core import Status
from distributed.deploy import Adaptive

from dask_agent.client.config import config_env
from dask_agent.client.jobs import LSFJob, SLURMJob


class WholeJobs(Adaptive):
    cluster: Any

    async def safe_target(self) -> int:
        size: int = self.cluster.workers_per_job
        jobs = math.ceil(await super().safe_target() / size)
        over = jobs > 1 and jobs * size > self.maximum and (jobs - 1) * size >= self.minimum
        return (jobs - over) * size

    async def scale_down(self, workers: Any) -> None:
        """Among pending jobs Dask picks workers at random, which could cancel every one."""
        names = list(workers)
        jobs = list(dict.fromkeys(map(self.cluster.job_of, names)))
        await self.cluster.scale_down(jobs[: math.ceil(len(names) / self.cluster.workers_per_job)])


class AgentCluster(dask_jobqueue.JobQueueCluster):  # type: ignore[misc]
    new_spec: dict[str, Any]

    def __init__(self, n_workers: int = 0, *args: Any, **kwargs: Any) -> None:
        self.workers_per_job, self.nodes = 1, kwargs.get("nodes", 1)
        super().__init__(0, *args, **kwargs)
        self.workers_per_job = self._dummy_job.worker_processes
        if self.workers_per_job > 1:
            self.new_spec["group"] = [f"-{index}" for index in range(self.workers_per_job)]
        if n_workers:
            self.scale(n_workers)

    def job_of(self, worker: str) -> str:
        return str(worker).rpartition("-")[0] if self.workers_per_job > 1 else worker

    def _running_jobs(self) -> set[str]:
        return {self.job_of(worker.name) for worker in list(self.scheduler.workers.values())}

    def scale(
        self, n: int | None = None, jobs: int = 0, memory: Any = None, cores: int | None = None
    ) -> Any:
        """Scale to enough jobs for this many workers, or this much memory, or this many cores."""
        job = self._dummy_job
        jobs = max(
            jobs if n is None else math.ceil(n / self.workers_per_job),
            math.ceil(parse_bytes(memory or 0) / (job.worker_memory * self.nodes)),
            math.ceil((cores or 0) / (job.worker_cores * self.nodes)),
        )
        if (excess := len(self.worker_spec) - jobs) > 0:
            running, newest_first = self._running_jobs(), list(self.worker_spec)[::-1]
            for name in sorted(newest_first, key=running.__contains__)[:excess]:
                del self.worker_spec[name]
        elif excess:
            # Jobs are submitted on another thread, by when a `with dask.config.set` may be over.
            packed = {"packed_config": config_env(**job.config_options)}
            self.new_spec = self.new_spec | {"options": self.new_spec["options"] | packed}
        return super().scale(jobs=jobs)

    def adapt(self, *args: Any, **kwargs: Any) -> Any:
        if self.workers_per_job > 1:
            kwargs.setdefault("worker_key", lambda worker: str(worker.name).rpartition("-")[0])
        return super().adapt(*args or [kwargs.pop("Adaptive", WholeJobs)], **kwargs)

    async def _correct_state_internal(self) -> None:
        """Copy the data before cancelling, which leaves the whole grace to the running tasks."""
        leaving = set(self.workers) - set(self.worker_spec)
        if leaving and self.status == Status.running:
            names = [name for name in self.observed if self.job_of(name) in leaving]
            await self.scheduler_comm.retire_workers(names=names, remove=False)
        await super()._correct_state_internal()

    def _update_worker_status(self, op: str, msg: Any) -> None:
        if op == "remove" and self.workers_per_job > 1:
            job = self.job_of(self.scheduler_info["workers"][msg]["name"])
            delay = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
            asyncio.get_running_loop().call_later(
                delay, self._forget_if_lost, job, self.workers.get(job)
            )
        super()._update_worker_status(op, msg)

    def _forget_if_lost(self, name: str, job: object) -> None:
        """So that the next scaling submits it again."""
        if job and self.workers.get(name) is job and name not in self._running_jobs():
            self._futures.add(asyncio.ensure_future(self.workers.pop(name).close()))


class SLURMCluster(AgentCluster, dask_jobqueue.SLURMCluster):  # type: ignore[misc]
    """`dask_jobqueue.SLURMCluster` with two more keywords.

    nodes
        The hosts of each job. `cores`, `memory` and `processes` count per host.
    config_options
        Keywords for `dask_agent.config_env`, which is called each time the cluster grows.
    """

    job_cls = SLURMJob


class LSFCluster(AgentCluster, dask_jobqueue.LSFCluster):  # type: ignore[misc]
    """`dask_jobqueue.LSFCluster` with the two further keywords of our `SLURMCluster`."""

    job_cls = LSFJob
