"""Under a real Open MPI."""

import pytest

from harness import need, workers

MPIRUN = [
    "mpirun",
    "--allow-run-as-root",
    "--oversubscribe",
    "--mca",
    "oob_tcp_if_include",
    "lo",
    "-n",
    3,
]


@pytest.fixture(autouse=True)
def open_mpi():
    need("mpirun")


def test_ranks_split_the_host(lab, scheduler, client):
    [whole] = lab.plan()["workers"]
    lab.start(*MPIRUN, "dask-agent", "worker", scheduler.address, "--name", "w", "--nworkers", 2)
    client.wait_for_workers(6)
    assert sorted(workers(client)) == [f"w-{index}" for index in range(6)]
    total = sum(worker["memory_limit"] for worker in workers(client).values())
    assert total == pytest.approx(whole["memory_limit"], abs=6)


@pytest.mark.parametrize("status", [0, 7])
def test_run(lab, status):
    code = f"import distributed as d; print(len(d.Client().nthreads()), 'in'); exit({status})"
    mpirun = lab.start(*MPIRUN, "dask-agent", "run", "--", "python", "-c", code)
    assert mpirun.popen.wait(60) == status and mpirun.log.count("3 in\n") == 1
