"""Whether the scheduler has a GPU, which it needs once graphs hold GPU objects."""

import pickle
import sys
from contextlib import suppress
from typing import Any

import cloudpickle

from dask_agent.config.settings import Settings
from dask_agent.detect.gpus import NVML_LIBRARY, NVML_SCRIPT, usable_gpus
from dask_agent.exits import GpuUnusable, say
from dask_agent.runtime.line import Refused
from dask_agent.runtime.reach import Reached


async def scheduler_gpu(reached: Reached, minimum: float) -> tuple[bool | None, str]:
    """Whether it will do (None if that cannot be told), and what was found."""
    if reached.packages["python"].split(".")[:2] != list(map(str, sys.version_info[:2])):
        return None, "the scheduler runs another Python, so its GPU cannot be checked"
    script, library = NVML_SCRIPT.read_text(), NVML_LIBRARY

    async def look(dask_scheduler: Any) -> Any:
        """Runs on any scheduler, once, with NVML kept out of the scheduler's own process."""
        import asyncio
        import json
        import os
        import subprocess
        import sys

        def survey() -> Any:
            if subprocess.call(
                [sys.executable, "-c", f"import ctypes; ctypes.CDLL({library!r})"],
                stderr=subprocess.DEVNULL,
            ):
                return {"cards": []}
            return json.loads(subprocess.check_output([sys.executable, "-c", script], timeout=60))

        if not hasattr(dask_scheduler, "gpu_survey"):
            dask_scheduler.gpu_survey = asyncio.ensure_future(asyncio.to_thread(survey))
        return await dask_scheduler.gpu_survey, os.environ.get("CUDA_VISIBLE_DEVICES")

    try:
        async with reached.own_connection() as call:
            survey, mask = (await call.run_function(function=cloudpickle.dumps(look)))["result"]
    except Exception as error:
        return None, f"the scheduler's GPU cannot be checked ({type(error).__name__})"
    try:
        gpus = usable_gpus(survey, mask).gpus
    except GpuUnusable:
        gpus = ()
    if not gpus:
        return False, "the scheduler has no GPU"
    best = max(gpus, key=lambda gpu: gpu.capability or minimum)
    if (best.capability or minimum) < minimum:
        return (
            False,
            f"the scheduler's GPU is too old (compute capability {best.capability} < {minimum})",
        )
    return True, f"the scheduler has a GPU ({best.name})"


async def warn_about_scheduler_gpu(reached: Reached, settings: Settings) -> None:
    will_do, finding = await scheduler_gpu(reached, settings.min_compute_capability)
    if will_do is False:
        warning = f"{finding}, so graphs that hold GPU objects will fail there; a small one will do"
        say(warning)
        with suppress(Refused):
            message = {"message": pickle.dumps(f"dask-agent: {warning}")}
            await reached.line.ask("log_event", topic="warn", msg=message)
