import compileall
from importlib.util import find_spec

import pytest
from distributed.security import Security
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("harness")

from harness import ROOT, Lab, build_driver, need  # noqa: E402

# dask-cuda pins its own distributed, so its tests have an environment of their own.
collect_ignore = [] if find_spec("dask_cuda") else ["platforms/test_dask_cuda.py"]

_SEEDED = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=100, derandomize=True, **_SEEDED)
settings.register_profile("long", max_examples=10_000, **_SEEDED)
settings.load_profile("quick")


def pytest_sessionstart():
    """Or under PYTHONDONTWRITEBYTECODE, every process of every agent would compile the package."""
    compileall.compile_dir(ROOT / "agent", quiet=1)


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def scheduler(lab):
    return lab.scheduler()


@pytest.fixture
def client(lab, scheduler):
    return lab.client(scheduler)


@pytest.fixture
def tls(lab):
    """A `Security` for clients, and the flags for its files."""
    security = Security.temporary()
    cert = lab.write("cert.pem", security.tls_ca_file)
    key = lab.write("key.pem", security.tls_worker_key)
    return security, ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    need("gcc")
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpus(lab, driver):
    """Turns lines that describe a machine (see support/standins/gpu/machine.h) into an environment."""

    def machine(*lines, **more):
        return {
            "LD_LIBRARY_PATH": str(driver),
            "STANDIN_GPUS": ";".join(lines),
            "STANDIN_TRACE": str(lab.folder / "trace"),
            **more,
        }

    return machine
