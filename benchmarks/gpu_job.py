"""A short CuPy computation. `--local` makes it use a LocalCUDACluster."""

import sys

import cupy
import dask.array
from distributed import Client


def compute():
    blocks = dask.array.ones((8000, 8000), chunks=2000, dtype="f4").map_blocks(cupy.asarray)
    assert float((blocks + blocks.T).mean().compute()) == 2


if __name__ == "__main__":
    if "--local" in sys.argv:
        from dask_cuda import LocalCUDACluster

        client = Client(LocalCUDACluster(host="127.0.0.1"))
    else:
        client = Client()
    with client:
        compute()
