"""What a stand-in cannot show. Collected only where there are an NVIDIA driver and CuPy."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest
from distributed import wait

from dask_agent.detect.gpus import find_nvidia_gpus
from dask_agent.forkserver.libraries import CLIENTS_LIBRARIES
from harness import ROOT, on_worker, until, workers

pytestmark = pytest.mark.xdist_group("gpu")
with_dask_cuda = pytest.mark.skipif(not find_spec("dask_cuda"), reason="needs dask-cuda")
ONE_CARD = {"CUDA_VISIBLE_DEVICES": "0"}

COUNT_DEVICES = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def test_the_check_that_users_run(lab):
    check = ROOT / "examples/check_gpus.py"
    agent = lab.agent("run", "--gpus", "require", "--", sys.executable, check)
    agent.exits(0)
    assert "a kernel gave the right result" in agent.log


@pytest.mark.parametrize(
    "mask",
    [
        *("", "0", " 0", "+0", "00", "0x", "-1", "99", "0,", "0,0", "0,-1", "-1,0", "none"),
        *("{uuid}", "{short}", "{upper}", "{undashed}", "GPU-x"),
        *("{uuid},0", "0,{uuid}", "{uuid},{uuid}", "{uuid},{short}", "{uuid},x"),
    ],
)
def test_a_mask_shows_the_cards_that_cuda_sees(mask):
    uuid = find_nvidia_gpus("0", 60).gpus[0].uuid
    undashed = "GPU-" + uuid[4:].replace("-", "")
    mask = mask.format(uuid=uuid, short=uuid[:12], upper=uuid.upper(), undashed=undashed)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": mask, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    seen = subprocess.check_output([sys.executable, "-c", COUNT_DEVICES], env=env)
    assert len(find_nvidia_gpus(mask, 60).gpus) == int(seen)


def test_workers_that_share_an_import_of_cupy_still_get_their_own_masks(lab, scheduler, client):
    def draw():
        was_loaded = "cupy" in sys.modules
        import cupy

        try:
            return was_loaded, float(cupy.random.rand())
        except cupy.cuda.runtime.CUDARuntimeError:
            return was_loaded, None

    env = ONE_CARD | {CLIENTS_LIBRARIES: "dask.array"}
    agent = lab.worker(scheduler, "--nworkers", 3, "--name", "w", env=env)
    client.run(
        lambda: os.environ.update(CUDA_VISIBLE_DEVICES=""),
        workers=[workers(client)["w-0"]["address"]],
    )
    was_loaded, draws = zip(*client.run(draw).values(), strict=True)
    assert all(was_loaded) and "for itself" not in agent.log
    assert len(set(draws)) == 3 and None in draws


def test_a_site_hook_that_starts_cuda_makes_workers_spawn(lab, scheduler, client):
    lab.write("sitecustomize.py", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    agent = lab.worker(scheduler, env=ONE_CARD)
    assert "starts CUDA" in agent.log
    assert on_worker(client, lambda: int(__import__("cupy").arange(4).sum())) == 6


@pytest.mark.parametrize(
    "flags",
    [
        ["--nworkers", 1],
        pytest.param(["--device-memory-limit", "20MB"], marks=with_dask_cuda),
        pytest.param(["--rmm-pool-size", "1GB"], marks=with_dask_cuda),
    ],
)
def test_device_arrays_are_handed_over_to_a_peer_with_a_card(lab, scheduler, client, flags):
    agent = lab.worker(scheduler, "--name", "w", "--grace", 60, *flags, env=ONE_CARD)
    sizes = [10, 1000, *range(2_000_000, 2_000_010)]
    arrays = client.map(lambda size: __import__("cupy").arange(size), sizes)
    wait(arrays)
    lab.worker(scheduler, "--name", "no-card", env={"CUDA_VISIBLE_DEVICES": ""})
    lab.worker(scheduler, "--name", "card", *flags, env=ONE_CARD)
    agent.signal(signal.SIGTERM)
    assert "moved 12 keys, nothing lost" in agent.exits(0)
    found = client.map(lambda one: (one.device.id, int(one.sum())), arrays, workers=["card"])
    assert client.gather(found) == [(0, size * (size - 1) // 2) for size in sizes]


def test_a_long_kernel_does_not_outlive_the_scheduler(lab, scheduler, client):
    started = lab.folder / "started"

    def spin():
        import cupy

        source = 'extern "C" __global__ void spin() { long t = clock64(); while (clock64() - t < 3e11); }'
        cupy.RawKernel(source, "spin")((1,), (1,), ())
        started.touch()
        cupy.cuda.Device().synchronize()

    agent = lab.worker(scheduler, "--death-timeout", 10, "--grace", 5, env=ONE_CARD)
    _future = client.submit(spin)
    until(started.exists)
    scheduler.kill()
    agent.exits(11)


def test_a_bad_address_is_the_tasks_fault_and_not_the_cards(lab, scheduler, client):
    def write_to_nowhere():
        import cupy

        source = 'extern "C" __global__ void poke() { *(int *)8 = 1; }'
        cupy.RawKernel(source, "poke")((1,), (1,), ())
        try:
            cupy.cuda.Device().synchronize()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise RuntimeError(str(error)) from None

    agent = lab.worker(scheduler, env=ONE_CARD)
    with pytest.raises(RuntimeError, match="illegal"):
        on_worker(client, write_to_nowhere)
    assert on_worker(client, sum, [1, 2]) == 3 and "has failed" not in agent.log
    client.restart()
    assert on_worker(client, lambda: int(__import__("cupy").arange(4).sum())) == 6


@pytest.mark.skipif(not find_spec("distributed_ucxx"), reason="needs distributed-ucxx")
def test_a_cluster_on_ucx(lab):
    script = ROOT / "benchmarks/gpu_job.py"
    flags = ["--protocol", "ucx", "--no-tls", "--host", "127.0.0.1"]
    agent = lab.agent("run", *flags, "--", sys.executable, script, env={"UCX_NET_DEVICES": "lo"})
    agent.exits(0)
    assert "ucx://" in agent.log
