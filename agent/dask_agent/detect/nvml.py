"""A script that prints this machine's GPUs as JSON.

It runs in a process of its own, because NVML can hang, and on schedulers that lack this package,
so it imports nothing of ours. NVML never initialises CUDA.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import pynvml


def optional(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def memory(handle: Any) -> int | None:
    info = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return (info.total or None) if info else None


def describe(index: int) -> dict[str, Any]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    words = optional(pynvml.nvmlDeviceGetCpuAffinity, handle, (os.cpu_count() or 1) // 64 + 1) or ()
    card = {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "name": pynvml.nvmlDeviceGetName(handle),
        "memory": memory(handle),
        "capability": float("{}.{}".format(*capability)) if capability else None,
        "cpus": [cpu for cpu in range(64 * len(words)) if words[cpu // 64] >> cpu % 64 & 1],
    }
    if (optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
        places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
        slices = (optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, i) for i in places)
        card["slices"] = [
            {
                "uuid": pynvml.nvmlDeviceGetUUID(one),
                "memory": memory(one),
                "instance": optional(pynvml.nvmlDeviceGetGpuInstanceId, one),
                "compute": optional(pynvml.nvmlDeviceGetComputeInstanceId, one),
            }
            for one in slices
            if one
        ]
    return card


def survey() -> dict[str, Any]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        return {"cards": [], "absent": str(error)}
    except pynvml.NVMLError as error:
        return {"cards": [], "broken": str(error)}
    cards = []
    for index in range(count):
        try:
            cards.append(describe(index))
        except pynvml.NVMLError as error:
            cards.append({"error": str(error)})
    return {"cards": cards}


if __name__ == "__main__":
    print(json.dumps(survey()))
