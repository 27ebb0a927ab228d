"""What CUDA's driver says of this process. Asking neither loads it nor starts it."""

import ctypes
import os

CUDA_LIBRARY = "libcuda.so.1"
_NOT_INITIALIZED = 3


def is_cuda_started() -> bool:
    """NVML and `import cupy` only load the driver, which does a fork no harm."""
    try:
        cuda = ctypes.CDLL(CUDA_LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
