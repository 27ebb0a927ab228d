"""The cluster classes of `dask_agent.jobqueue`: closed by default, and scaling in whole jobs."""

import asyncio
import math
import os
import re
import sys
import time
from collections.abc import Collection
from functools import lru_cache, partial
from typing import Any

import dask_jobqueue
from dask.utils import parse_bytes
from distributed.scheduler import WorkerState
from tornado.ioloop import PeriodicCallback

from dask_agent.client import systems
from dask_agent.client.adaptive import WholeJobs
from dask_agent.client.closing import closed_options
from dask_agent.client.config import config_env
from dask_agent.client.jobs import AgentJob
from dask_agent.client.shell import VARIABLE
from dask_agent.client.watch import JobWatch
from dask_agent.closed.dashboard import dashboard_link, directions
from dask_agent.closed.records import Registration
from dask_agent.compat import jobqueue as compat
from dask_agent.compat.tls import mend_tls

_BETWEEN_LOOKS = 500  # milliseconds
_FOR_WORKERS_TO_CLOSE = 2  # seconds


@lru_cache(maxsize=1 << 16)
def _job_number(cluster: str, worker: object) -> int | None:
    """Read from a worker's name, in which the job has filled in variables and added numbers."""
    fixed = re.split(rf"{VARIABLE}|\$\(\w+\)", cluster)  # the last are HTCondor's macros
    found = re.fullmatch(".*?".join(map(re.escape, fixed)) + r"-(\d+)(-\d+)*", str(worker))
    return int(found[1]) if found else None


def _group(cluster: str, worker: WorkerState) -> object:
    """The same for workers that can only be closed together."""
    number = _job_number(cluster, worker.name)
    return worker.address if number is None else number


class AgentCluster(compat.Cluster):
    job_cls: type[AgentJob]

    def __init__(self, n_workers: int = 0, job_cls: type | None = None, **options: Any) -> None:
        mend_tls()
        self.watch, self.registration = JobWatch(self), None
        options["job_cls"] = job_cls = systems.with_agent(job_cls or self.job_cls)
        try:
            if options.get("security") is False:
                options["security"] = None
            else:
                self.registration = Registration()
                section = options.get("config_name") or job_cls.config_name
                options = closed_options(options, section, self.registration)
            super().__init__(**options)
        except BaseException:
            self.on_close()
            raise
        self.workers_per_job: int = self.sample_job.worker_count
        if self.workers_per_job > 1:
            self.new_spec["group"] = [f"-{index}" for index in range(self.workers_per_job)]
        if n_workers:
            self.scale(n_workers)

    def on_start(self) -> None:
        for look in (self.watch.look_at_scheduler, self.watch.look_at_queue):
            self.periodic_callbacks[look.__name__] = PeriodicCallback(look, _BETWEEN_LOOKS)
            self.periodic_callbacks[look.__name__].start()
        if self.registration:
            self.registration.publish(
                address=self.scheduler.address,
                id=self.scheduler.id,
                job=os.environ.get(self.job_cls.job_id_variable, ""),
                dashboard=self.dashboard_link,
            )
            for line in directions(self.scheduler).splitlines():
                print(f"dask-agent: {line}", file=sys.stderr)

    def on_close(self) -> None:
        if self.registration:
            self.registration.remove()

    @property
    def dashboard_link(self) -> str:
        if self.registration and self.scheduler:
            return dashboard_link(self.scheduler)
        return str(super().dashboard_link)

    def job_of(self, worker: object) -> str | None:
        """The name of the job that a worker of this name belongs to."""
        number = _job_number(self.base_name, worker)
        return None if number is None else self.numbered(number)

    def workers_by_job(self) -> dict[str | None, list[WorkerState]]:
        found: dict[str | None, list[WorkerState]] = {}
        for worker in list(self.scheduler.workers.values()) if self.scheduler else ():
            found.setdefault(self.job_of(worker.name), []).append(worker)
        return found

    def scale(
        self, n: int | None = None, jobs: int = 0, memory: Any = None, cores: int | None = None
    ) -> Any:
        """Scale to enough jobs for this many workers, or this much memory, or this many cores."""
        job = self.sample_job
        self.watch.try_again()
        return self.resize(
            max(
                jobs if n is None else math.ceil(n / job.worker_count),
                math.ceil(parse_bytes(memory or 0) / (job.worker_memory * job.nodes)),
                math.ceil((cores or 0) / (job.worker_cores * job.nodes)),
            )
        )

    def resize(self, jobs: int) -> Any:
        """Have this many jobs that are staying. Those that are ending go by themselves."""
        ending = self.watch.ending if jobs else set()
        staying = [name for name in list(self.worker_spec) if name not in ending]
        if (excess := len(staying) - jobs) > 0:
            running, newest_first = self.workers_by_job(), staying[::-1]
            for name in sorted(newest_first, key=running.__contains__)[:excess]:
                self.worker_spec.pop(name, None)
        elif excess:
            # Jobs are submitted on another thread, by when a `with dask.config.set` may be over.
            packed = {"packed_config": config_env(**self.sample_job.config_options)}
            self.new_spec = self.new_spec | {"options": self.new_spec["options"] | packed}
        return super().scale(jobs=len(self.worker_spec) + max(0, -excess))

    def adapt(
        self,
        *args: Any,
        minimum_jobs: int | None = None,
        maximum_jobs: int | None = None,
        **options: Any,
    ) -> Any:
        """As in dask-jobqueue. A job that nears its end gets a successor, even at the maximum."""
        self.watch.try_again()
        for bound, jobs in (("minimum", minimum_jobs), ("maximum", maximum_jobs)):
            if jobs is not None:
                options[bound] = jobs * self.workers_per_job
        options.setdefault("worker_key", partial(_group, self.base_name))
        return super().adapt(*args or [options.pop("Adaptive", WholeJobs)], **options)

    async def before_cancelling(self, jobs: Collection[str]) -> None:
        """Copy the data first, which leaves the whole grace to the running tasks."""
        present = self.workers_by_job()
        workers = {worker.address: worker for job in jobs for worker in present.get(job, ())}
        if workers:
            await self.scheduler_comm.retire_workers(workers=list(workers), remove=False)
        for address, worker in workers.items():
            # Grid Engine cancels with a mere warning, at which the last job would work on.
            if not worker.processing and not worker.has_what:
                self.scheduler.close_worker(address)

    async def before_closing(self) -> None:
        """Close the workers first. Cancelled, their agents would try to save what nobody wants."""
        addresses = set(self.scheduler.workers)
        for address in addresses:
            self.scheduler.close_worker(address)
        deadline = time.monotonic() + _FOR_WORKERS_TO_CLOSE
        while self.scheduler.workers.keys() & addresses and time.monotonic() < deadline:
            await asyncio.sleep(0.05)


class SLURMCluster(AgentCluster, dask_jobqueue.SLURMCluster):  # type: ignore[misc]
    """`dask_jobqueue.SLURMCluster`, closed to other users, with two more keywords.

    nodes
        The hosts of each job. `cores`, `memory` and `processes` count per host.
    config_options
        Keywords for `dask_agent.config_env`, which is called each time the cluster grows.
    security
        By default, throw-away TLS keys. False lets in anyone who can reach the scheduler.
    """

    job_cls = systems.SLURMJob


class LSFCluster(AgentCluster, dask_jobqueue.LSFCluster):  # type: ignore[misc]
    """`dask_jobqueue.LSFCluster`, with what our `SLURMCluster` adds."""

    job_cls = systems.LSFJob


class PBSCluster(AgentCluster, dask_jobqueue.PBSCluster):  # type: ignore[misc]
    """`dask_jobqueue.PBSCluster`, with what our `SLURMCluster` adds."""

    job_cls = systems.PBSJob


class SGECluster(AgentCluster, dask_jobqueue.SGECluster):  # type: ignore[misc]
    """`dask_jobqueue.SGECluster`, with what our `SLURMCluster` adds but for `nodes`."""

    job_cls = systems.SGEJob


class HTCondorCluster(AgentCluster, dask_jobqueue.HTCondorCluster):  # type: ignore[misc]
    """`dask_jobqueue.HTCondorCluster`, with what our `SLURMCluster` adds but for `nodes`."""

    job_cls = systems.HTCondorJob
