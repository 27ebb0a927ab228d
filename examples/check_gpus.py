"""Check the agent on real GPUs: its discovery against nvidia-smi, and CUDA on forked workers.

    dask-agent run --gpus require -- python examples/check_gpus.py

It needs only the NVIDIA driver.
"""

import ctypes
import os
import subprocess
import sys

import psutil
from distributed import Client

from dask_agent import requires

SQUARES = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry squares(.param .u64 out) {
    .reg .b32 %i, %square;
    .reg .b64 %base, %offset;
    ld.param.u64 %base, [out];
    mov.u32 %i, %tid.x;
    mul.lo.u32 %square, %i, %i;
    mul.wide.u32 %offset, %i, 4;
    add.u64 %base, %base, %offset;
    st.u32 [%base], %square;
    ret;
}
"""


def run_kernel():
    """Returns the UUID of the device that CUDA used, and whether the result is right."""
    cuda, ref = ctypes.CDLL("libcuda.so.1"), ctypes.byref

    def call(name, *args):
        if error := getattr(cuda, name)(*args):
            raise RuntimeError(f"{name} gave CUDA error {error}")

    context, module, kernel, memory = (ctypes.c_void_p() for _ in range(4))
    uuid, result, size = (
        ctypes.create_string_buffer(16),
        (ctypes.c_uint * 32)(),
        ctypes.c_size_t(128),
    )
    call("cuInit", 0)
    call("cuDeviceGetUuid_v2", uuid, 0)
    call("cuDevicePrimaryCtxRetain", ref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ref(module), SQUARES)
    call("cuModuleGetFunction", ref(kernel), module, b"squares")
    call("cuMemAlloc_v2", ref(memory), size)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    call("cuLaunchKernel", kernel, 1, 1, 1, 32, 1, 1, 0, None, arguments, None)
    call("cuMemcpyDtoH_v2", result, memory, size)
    return uuid.raw.hex(), list(result) == [i * i for i in range(32)]


def describe(dask_worker):
    me = psutil.Process()
    forked = me.cmdline() == me.parent().cmdline()
    own_card = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]
    return own_card, dask_worker.state.total_resources, forked


def smi(*args):
    return subprocess.check_output(["nvidia-smi", *args], text=True)


def checks(client, address, uuid, offers, forked):
    yield "nvidia-smi lists it", uuid in smi("-L")
    if uuid.startswith("GPU-"):  # nvidia-smi has no such query for a slice
        query = [
            "-i",
            uuid,
            "--query-gpu=name,memory.total,compute_cap",
            "--format=csv,noheader,nounits",
        ]
        name, memory, capability = smi(*query).strip().split(", ")
        asked = requires(gpu=name, compute_capability=capability)
        yield f"it offers {' '.join(asked)}", asked.keys() <= offers.keys()
        if memory.isdigit():
            yield f"it has {memory} MiB", abs(offers["GPU_MEMORY"] / 2**20 - int(memory)) <= 1
    yield "its worker was forked", forked
    task = client.submit(run_kernel, workers=[address], resources=requires(gpu=True), pure=False)
    used, right = task.result()
    yield "CUDA used that device", used == uuid[4:].replace("-", "")
    yield "a kernel gave the right result", right


if __name__ == "__main__":
    failures = 0
    with Client() as client:
        for address, (uuid, offers, forked) in client.run(describe).items():
            for what, passed in checks(client, address, uuid, offers, forked):
                print("ok  " if passed else "FAIL", f"{uuid}: {what}")
                failures += not passed
    sys.exit(bool(failures))
