"""A Prefect flow whose tasks ask for workers by name. It needs prefect-dask.

dask-agent run --resources site=lab-2 -- python examples/prefect_flow.py
"""

import dask
from prefect import flow, task
from prefect_dask import DaskTaskRunner, get_dask_client

from dask_agent import requires, submit_with_growing_memory


@task
def load(size):
    return list(range(size))


@flow(task_runner=DaskTaskRunner(address=dask.config.get("scheduler-address")))
def total():
    with dask.annotate(resources=requires(site="lab-2", memory="100MB")):
        numbers = load.submit(1000)
    with get_dask_client() as client:
        return submit_with_growing_memory(client, sum, numbers.result(), memory="100MB").result()


if __name__ == "__main__":
    print("the total is", total())
