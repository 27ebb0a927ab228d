"""GPUs without dask-cuda, through the real pynvml on the stand-in driver."""

import os
import sys
import warnings
from importlib.util import find_spec

import pytest
from distributed import get_worker

from dask_agent import requires
from dask_agent.forkserver.libraries import CLIENTS_LIBRARIES
from harness import LOCAL, on_worker, stays, until, workers

pytestmark = pytest.mark.skipif(bool(find_spec("dask_cuda")), reason="needs dask-cuda to be absent")

A100 = "gpu name=NVIDIA+A100-SXM4-40GB mem=40960 cc=8.0"
MACHINE = ["gpu", "gpu", f"{A100}", "slice mem=5120", "slice mem=10240"]


def lines(plan):
    """Each worker's device, as the number of its line in the machine's description."""
    return [worker["gpu"] and int(worker["gpu"][4:12], 16) for worker in plan["workers"]]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (None, [0, 1, 3, 4]),
        *((hidden, [None]) for hidden in ("", "-1", "NoDevFiles", "7", "0,0", "GPU-0000000")),
        ("1, 0", [1, 0]),
        ("1,-1,0", [1]),
        ("2", [3, 4]),
        ("GPU-00000001", [1]),
        ("GPU-00000001-aaaa-4bbb-8ccc-dddddddddddd,GPU-00000000", [1, 0]),
        ("GPU-00000001aaaa4bbb8cccdddddddddddd", [1]),
        ("GPU-00000001,1", [1]),
        ("MIG-00000004", [4]),
        ("MIG-GPU-00000002-aaaa-4bbb-8ccc-dddddddddddd/1/0", [3]),
    ],
)
def test_mask(lab, gpus, mask, expected):
    variables = {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}
    assert lines(lab.plan(env=gpus(*MACHINE, **variables))) == expected
    assert not (lab.folder / "trace").exists() or "cuInit" not in (lab.folder / "trace").read_text()


def test_slices_and_odd_cards(lab, gpus):
    plan = lab.plan(
        env=gpus(
            f"{A100} mem=noperm",
            "slice mem=5120",
            "gpu lost",
            "gpu forbidden",
            "gpu mem=none cpus=0",
            "gpu mig",
        )
    )
    sliced, unsized = (worker["resources"] for worker in plan["workers"])
    assert sliced["GPU_MEMORY"] == 5120 << 20 and {"GPU_A100", "GPU_CC_8_0"} <= sliced.keys()
    assert unsized["GPU"] == 1 and "GPU_MEMORY" not in unsized
    assert sum("skipping GPU" in note for note in plan["notes"]) == 3


@pytest.mark.parametrize(
    ("machine", "flags", "cause"),
    [
        (["init=mismatch"], [], "mismatch"),
        (["init=hang"], ["--death-timeout", 1], "hangs"),
        (["gpu lost", "gpu lost"], [], "lost"),
        (["init=nodriver"], ["--gpus", "require"], "Driver Not Loaded"),
        ([], ["--rmm-pool-size", "1GB"], "--rmm-pool-size needs a GPU"),
        (["gpu"], ["--rmm-pool-size", "1GB"], "needs dask-cuda"),
    ],
)
def test_never_a_silent_cpu_worker(lab, gpus, machine, flags, cause):
    assert cause in lab.refusal("worker", "127.0.0.1:1", *flags, env=gpus(*machine), status=12)


def test_dask_cuda_that_cannot_be_imported(lab, gpus):
    lab.write("dask_cuda/__init__.py", "import cuda_bindings")
    agent = lab.worker("127.0.0.1:1", env=gpus("gpu"), joins=False)
    assert "cuda_bindings" in agent.exits(12)


@pytest.mark.parametrize(
    ("machine", "mask", "flags"),
    [
        ("init=nodriver", "0", []),
        ("gpu", "-1", []),
        ("gpu", "NoDevFiles", []),
        ("init=hang", "0", ["--gpus", "off"]),
    ],
)
def test_cpu_workers_are_not_crashed_by_nvml(lab, scheduler, client, gpus, machine, mask, flags):
    lab.worker(scheduler, *flags, env=gpus(machine, CUDA_VISIBLE_DEVICES=mask))
    assert on_worker(client, sum, [1, 2]) == 3
    assert not flags or not (lab.folder / "trace").exists()


def test_layouts_and_memory(lab, gpus):
    env, [whole] = gpus("gpu", "gpu"), lab.plan()["workers"]
    assert lines(lab.plan("--nworkers", 3, env=env)) == [0, 1, 0]
    assert lines(lab.plan("--no-nanny", env=env)) == [0]
    for flags in ([], ["--memory-limit", 0.9]):
        plan = lab.plan(*flags, env=env)
        assert [worker["memory_limit"] for worker in plan["workers"]] == [
            whole["memory_limit"] // 2
        ] * 2
    assert "is brought to" in str(plan["notes"]) and "dask-cuda is not installed" in str(
        plan["notes"]
    )


def test_tasks_ask_for_gpus_by_name(lab, scheduler, client, gpus):
    machine = gpus("gpu name=NVIDIA+A10 mem=24000 cc=8.6", "gpu lost", A100, "gpu mem=none")
    lab.worker(scheduler, "--name", "w", env=machine)
    lab.worker(
        scheduler, "--name", "cpu", "--nthreads", 3, "--resources", "site=lab-2 CARD='None at all'"
    )

    def where(**needs):
        task = lambda: (get_worker().name, os.getenv("CUDA_VISIBLE_DEVICES", "")[:12])  # noqa: E731
        return set(
            client.gather(
                [client.submit(task, resources=requires(**needs), pure=False) for _ in range(12)]
            )
        )

    assert where(gpu="A100") == where(gpu_memory="30GB") == {("w-1", "GPU-00000002")}
    assert where(gpu="a10") == where(compute_capability=8.1) == {("w-0", "GPU-00000000")}
    assert where(compute_capability=8.0) <= {("w-0", "GPU-00000000"), ("w-1", "GPU-00000002")}
    assert where(site="lab-2", card="none at all") == {("cpu", "")}
    _naps = client.map(
        lambda _: __import__("time").sleep(600), range(3), resources=requires(site="lab-2")
    )
    until(lambda: 3 in client.run(lambda dask_worker: dask_worker.state.executing_count).values())


@pytest.mark.parametrize("flags", [[], ["--gpus", "off"]])
def test_cuda_is_not_started_before_the_fork(lab, scheduler, client, gpus, flags):
    lab.write("cudf.py", "import ctypes; cuda = ctypes.CDLL('libcuda.so.1'); cuda.cuInit(0)")
    lab.worker(scheduler, "--pre-import", "cudf", "--nworkers", 2, *flags, env=gpus("gpu", "gpu"))
    assert list(client.run(lambda: sys.modules["cudf"].cuda.cuInit(0)).values()) == [0, 0]


@pytest.mark.parametrize(
    ("machine", "warning"), [([], "has no GPU"), (["gpu cc=6.0"], "too old"), (["gpu"], None)]
)
def test_workers_say_once_when_the_scheduler_lacks_a_gpu(lab, gpus, machine, warning):
    scheduler = lab.scheduler(env=gpus(*machine) if machine else {})
    client = lab.client(scheduler)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        agent = lab.worker(scheduler, env=gpus("gpu", "gpu"))
        if warning:
            until(lambda: any(warning in str(one.message) for one in seen))
        else:
            scheduler.logs("Run out-of-band function")
        client.restart()
        stays(lambda: agent.log.count("GPU objects") == bool(warning), 1.5)


def test_scheduler_can_require_a_gpu(lab, gpus):
    require = ["scheduler", "--gpus", "require", "--port", 0, *LOCAL]
    assert "needs a GPU" in lab.refusal(*require, env=gpus(), status=12)
    assert "6.0" in lab.refusal(*require, env=gpus("gpu cc=6.0"), status=12)
    env = gpus("gpu cc=6.0", CUDA_VISIBLE_DEVICES="GPU-00000000")
    lab.agent(*require, "--min-compute-capability", 6, env=env).logs("Scheduler at")


def test_run_shows_its_scheduler_a_gpu_without_taking_one(lab, gpus):
    code = """
import os, distributed
mask = lambda: os.environ["CUDA_VISIBLE_DEVICES"].count("GPU")
client = distributed.Client()
print("masks", client.run_on_scheduler(mask), *client.run(mask).values())
"""
    agent = lab.agent("run", "--", "python", "-c", code, env=gpus("gpu", "gpu"))
    agent.exits(0)
    assert "masks 2 1 1" in agent.log and "GPU objects" not in agent.log


def test_gpu_workers_are_pinned_within_our_cpus(lab, scheduler, client, gpus):
    first = min(os.sched_getaffinity(0))
    lab.worker(
        scheduler, "--name", "w", env=gpus(f"gpu cpus={1 << first | 1 << 63:x}", "gpu cpus=0")
    )
    found = client.run(os.sched_getaffinity, 0)
    assert found[workers(client)["w-0"]["address"]] <= {first, 63}
    assert found[workers(client)["w-1"]["address"]] == os.sched_getaffinity(0)


@pytest.mark.parametrize(("use", "is_shared"), [("", True), (".cuInit(0)", False)])
def test_a_library_is_shared_unless_it_starts_cuda(lab, scheduler, client, gpus, use, is_shared):
    lab.write("zarr.py", f"import ctypes; ctypes.CDLL('libcuda.so.1'){use}")
    agent = lab.worker(scheduler, env=gpus("gpu", **{CLIENTS_LIBRARIES: "zarr"}))
    assert on_worker(client, lambda: "zarr" in sys.modules) == is_shared
    assert ("starts CUDA" in agent.log) != is_shared
    assert on_worker(client, lambda: __import__("ctypes").CDLL("libcuda.so.1").cuInit(0)) == 0
