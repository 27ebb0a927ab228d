"""The libraries that are imported once for all workers, unasked, if the user's code needs them."""

from collections.abc import Iterable

# In a job's environment: those that its cluster's client has loaded.
CLIENTS_LIBRARIES = "_DASK_AGENT_LIBRARIES"

_SCIPY = "fft interpolate linalg ndimage optimize signal sparse spatial special stats"
_SKLEARN = "cluster decomposition ensemble linear_model metrics model_selection preprocessing"
# tests/process/test_shared_libraries.py shows each to be the same after a fork as after a spawn.
SHAREABLE = (
    *("numpy", "pandas", "pyarrow", "pyarrow.dataset", "pyarrow.parquet", "xarray", "zarr"),
    *("dask.array", "dask.bag", "dask.dataframe", "scipy", "sklearn"),
    *(f"scipy.{name}" for name in _SCIPY.split()),
    *(f"sklearn.{name}" for name in _SKLEARN.split()),
)


def with_parents(modules: Iterable[str]) -> set[str]:
    """All that an import of these modules would load."""
    return {name.rsplit(".", up)[0] for name in modules for up in range(name.count(".") + 1)}


def shareable(modules: Iterable[str]) -> list[str]:
    loaded = with_parents(modules)
    return [name for name in SHAREABLE if name in loaded]
