"""Real processes for tests: starting them, waiting on them, and checking that they are gone."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from distributed import Client

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
AGENT = str(BIN / "dask-agent")
PATIENCE = 60  # for what should happen promptly, on a machine that may be busy
LOCAL = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]

# The tests may themselves run in a job, or beside a user's settings.
_FOREIGN = ("DASK_", "SLURM", "LSB_", "LSF_", "PBS_", "OMPI_", "PMI", "CUDA_", "MALLOC_", "EXTRA_")


def until(condition, timeout=PATIENCE):
    """Wait for `condition()` to be true, and return it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.02)
    return result


def need(*programs, root=False, have=True, what=""):
    """Skip where the machine lacks something, except in CI, which must have it all."""
    missing = [program for program in programs if not shutil.which(program)]
    missing += ["root"] * (root and os.geteuid() != 0) + [what] * (not have)
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def build_driver(folder):
    """Build the stand-ins for NVML and the CUDA driver."""
    for name, source in (("libnvidia-ml.so.1", "nvml.c"), ("libcuda.so.1", "cuda.c")):
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run(
            ["gcc", *flags, ROOT / "tests/support/standins/gpu" / source, "-ldl"], check=True
        )
    return folder


def free_port():
    """Below the range that the kernel hands out, so that it stays free."""
    while True:
        port = 10000 + uuid.uuid4().int % 10000
        with socket.socket() as sock, suppress(OSError):
            sock.bind(("127.0.0.1", port))
            return port


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    """A command, its log, and every process that it started, which inherit its mark."""

    def __init__(self, command, folder, env, **popen):
        self.mark = uuid.uuid4().hex
        self.log_file = folder / f"{self.mark}.log"
        self.began = time.monotonic()
        with self.log_file.open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.popen = subprocess.Popen(
                list(map(str, command)),
                env=env | {"TEST_MARK": self.mark},
                **{"cwd": folder, "start_new_session": True} | streams | popen,
            )
        self.pid = self.popen.pid
        self.signal = self.popen.send_signal

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    @property
    def last_line(self):
        return self.log.splitlines()[-1]

    @property
    def alive(self):
        return self.popen.poll() is None

    def logs(self, text, times=1):
        until(lambda: self.log.count(text) >= times or not self.alive)
        assert self.log.count(text) >= times
        return self

    def tree(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark and is_running(process):
                    found.append(process)
        return found

    def signal_all(self, number):
        for process in self.tree():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def exits(self, status, within=PATIENCE):
        """Assert the status, and that nothing is left running. Returns the last line."""
        assert self.popen.wait(within) == status
        assert not self.tree()
        return self.last_line if self.log else ""

    def kill(self):
        while self.tree():
            self.signal_all(9)
        self.popen.kill()
        self.popen.wait()


class Lab:
    """One test's folder and processes."""

    def __init__(self, folder):
        self.folder = folder
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.cleanups = []
        self.processes = []
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_FOREIGN) and not name.endswith("_NUM_THREADS")
        } | {
            "HOME": str(folder),
            "TMPDIR": str(self.scratch),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(folder),
            "PYTHONUNBUFFERED": "1",
            "DASK_ROOT_CONFIG": str(folder / "etc"),
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def start(self, *command, env=None, **popen):
        self.processes.append(Process(command, self.folder, self.env | (env or {}), **popen))
        return self.processes[-1]

    def agent(self, *args, **options):
        return self.start(AGENT, *args, **options)

    def worker(self, scheduler, *flags, joins=True, **options):
        agent = self.agent(
            "worker", getattr(scheduler, "address", scheduler), *LOCAL, *flags, **options
        )
        return agent.logs(" joined t") if joins else agent

    def call(self, *args, env=None):
        """Run a command of the agent's that ends by itself."""
        return subprocess.run(
            [AGENT, *map(str, args)],
            env=self.env | (env or {}),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def plan(self, *args, env=None):
        result = self.call("plan", "--json", *args, env=env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def refusal(self, *args, env=None, status=2):
        """Assert a short refusal that leaves nothing behind, and return it."""
        result = self.call(*args, env=env)
        assert result.returncode == status, result.stderr
        assert len(result.stderr.splitlines()) <= 2, result.stderr
        assert not list(self.scratch.iterdir())
        return result.stderr

    def scheduler(self, *flags, port=0, python=sys.executable, host="127.0.0.1", on=(), env=None):
        """A stock `dask scheduler`. Under TLS it is spared Python's fault with OpenSSL 3.4."""
        if "tls" in flags:
            mend = "from dask_agent.compat.tls import mend_tls; mend_tls()"
            flags = (*flags, "--preload", self.write("mend_tls.py", mend))
        process = self.start(
            *on,
            *(python, "-m", "distributed.cli.dask_scheduler", "--no-dashboard", "--port", port),
            *("--host", host, "--dashboard-address", "127.0.0.1:0", *flags),
            env={"TMPDIR": str(self.folder)} | (env or {}),
        )
        process.logs("Scheduler at:").logs("dashboard at:")
        process.address = process.log.split("Scheduler at:")[1].split()[0]
        process.port = int(process.address.rpartition(":")[2])
        return process

    def client(self, scheduler, **options):
        client = Client(getattr(scheduler, "address", scheduler), **options)
        self.cleanups.append(lambda: client.close(timeout=5))
        return client

    def close(self):
        for cleanup in self.cleanups:
            with suppress(Exception):
                cleanup()
        for process in self.processes:
            process.kill()
            print(f"--- {process.popen.args}\n{process.log[-6000:]}")


def workers(client):
    """Name -> what the scheduler knows of each worker."""
    return client.run_on_scheduler(
        lambda dask_scheduler: {
            worker.name: worker.identity() | {"address": worker.address, "pid": worker.pid}
            for worker in dask_scheduler.workers.values()
        }
    )


def on_worker(client, function, *args):
    """The result of a task, on any worker."""
    return client.submit(function, *args, pure=False).result(PATIENCE)


def hold_gil(client, lab, seconds=600, **options):
    """Start a task that holds the GIL, and return its future once it does."""
    started = lab.folder / uuid.uuid4().hex

    def task():
        import ctypes
        import signal

        libc = ctypes.PyDLL(None)  # unlike CDLL, it keeps the GIL
        libc.creat(bytes(started), 0o600)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # or one would wake it
        libc.sleep(seconds)
        return "done"

    future = client.submit(task, pure=False, **options)
    until(started.exists)
    return future


def gated_task(client, lab, **options):
    """Start a task that runs until its gate is made. Returns its future, the gate and its runs."""
    gate, runs = (lab.folder / uuid.uuid4().hex for _ in range(2))

    def task():
        import time

        with runs.open("a") as file:
            file.write("run\n")
        while not gate.exists():
            time.sleep(0.02)
        return "done"

    future = client.submit(task, pure=False, **options)
    until(runs.exists)
    return future, gate, lambda: len(runs.read_text().split())


def stays(condition, seconds):
    """Assert that something does not happen, which only waiting can show."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.05)
