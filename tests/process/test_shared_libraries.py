"""The libraries that are imported once, unasked, are the same in a fork as in a new interpreter."""

import json
import sys

import pytest

from dask_agent.forkserver.libraries import CLIENTS_LIBRARIES, SHAREABLE
from harness import on_worker, until

PROBE = """
import json, os, random, sys
from distributed import Client
def probe(names, folder):
    import importlib
    was_loaded = all(name in sys.modules for name in names)
    for name in names:
        importlib.import_module(name)
    import dask.array, numpy, pandas, pyarrow.parquet, scipy.stats, threadpoolctl, xarray, zarr
    from sklearn import cluster, model_selection
    draws = [
        random.random(), numpy.random.rand(), scipy.stats.norm.rvs(),
        dask.array.random.random(1).compute(scheduler="sync")[0],
        str(model_selection.train_test_split(range(99))[0]), str(list(pandas.Series(range(99)).sample(9))),
    ]
    # Each of these hangs if it counts on a thread that the fork has lost.
    path, square = f"{folder}/{os.getpid()}", numpy.arange(40_000.0).reshape(200, 200)
    pyarrow.parquet.write_table(pyarrow.table({"a": square.ravel()}), path + ".parquet")
    zarr.save(path + ".zarr", square)
    results = [
        pandas.read_parquet(path + ".parquet").a.sum(), xarray.DataArray(zarr.load(path + ".zarr")).sum(),
        (square @ square).sum(), cluster.KMeans(2, random_state=0).fit(square).inertia_,
    ]
    pools = sorted([one["internal_api"], one["num_threads"]] for one in threadpoolctl.threadpool_info())
    return dict(was_loaded=was_loaded, draws=draws, same=[list(map(float, results)), pools, pyarrow.cpu_count()])
if __name__ == "__main__":
    with Client(sys.argv[1]) as client:
        found = client.run(probe, sys.argv[2:], os.getcwd())
        json.dump(list(found.values()), open("found.json", "w"))
"""


def test_a_fork_is_as_good_as_a_spawn(lab, scheduler, client):
    for name in ("sklearn", "xarray", "zarr"):
        pytest.importorskip(name)
    env = {CLIENTS_LIBRARIES: ",".join(SHAREABLE)}
    flags = ["--nthreads", 1, "--env", "OMP_NUM_THREADS=2", "--env", "OPENBLAS_NUM_THREADS=2"]
    forking = lab.worker(scheduler, "--nworkers", 2, *flags, env=env)
    lab.worker(scheduler, "--no-prefork", *flags, env=env)
    assert "for itself" not in forking.log  # so none starts a thread, connects or starts CUDA
    lab.start(sys.executable, lab.write("probe.py", PROBE), scheduler.address, *SHAREABLE).exits(0)
    found = json.loads((lab.folder / "found.json").read_text())
    spawned, one, other = sorted(found, key=lambda worker: worker["was_loaded"])
    assert not spawned["was_loaded"] and one["was_loaded"] and other["was_loaded"]
    assert spawned["same"] == one["same"] == other["same"]
    assert all(a != b for a, b in zip(one["draws"], other["draws"], strict=True))


def test_only_known_libraries_are_imported_and_a_broken_one_is_skipped(lab, scheduler, client):
    lab.write("zarr.py", "raise ImportError('not on this host')")
    lab.worker(scheduler, env={CLIENTS_LIBRARIES: "zarr,wave,dask.bag"})
    [loaded] = client.run(lambda: {"zarr", "wave", "dask.bag"} & sys.modules.keys()).values()
    assert loaded == {"dask.bag"}


def test_what_a_task_left_unwritten_is_written_as_its_worker_exits(lab, scheduler, client):
    def leave_open(dask_worker):
        import atexit
        import ctypes
        import io
        import zipfile
        from pathlib import Path

        import dask

        class Remote(io.IOBase):
            def writable(self):
                return True

            def close(self, write=Path("remote").write_text):
                write("closed")

        class Lease:
            def __del__(self, write=Path("lease").write_text):
                write("returned")

        if dask_worker.name == "w-0":
            dask.left = zipfile.ZipFile("left.zip", "w")
            dask.left.writestr("a", "text")
        elif dask_worker.name in ("w-1", "w-2"):
            dask.left = Remote() if dask_worker.name == "w-1" else Lease()
        else:
            atexit.register(print, "from atexit")
            ctypes.CDLL(None).printf(b"from C")

    agent = lab.worker(scheduler, "--nworkers", 4, "--name", "w", env={"PYTHONUNBUFFERED": ""})
    client.run(leave_open)
    client.shutdown()
    until(lambda: not agent.alive)
    assert b"PK\x05\x06" in (lab.folder / "left.zip").read_bytes()  # which closing it adds
    assert (lab.folder / "remote").exists() and (lab.folder / "lease").exists()
    assert "from atexit" in agent.log and "from C" in agent.log


@pytest.mark.parametrize(
    "site_hook", ["", "import _thread, time; _thread.start_new_thread(time.sleep, (600,))"]
)
def test_pythons_warning_of_threads_in_a_fork_is_no_error(lab, scheduler, client, site_hook):
    lab.write("sitecustomize.py", site_hook)
    env = {CLIENTS_LIBRARIES: "pyarrow", "PYTHONWARNINGS": "error:This process"}
    lab.worker(scheduler, env=env)
    assert on_worker(client, lambda: "pyarrow" in sys.modules)
