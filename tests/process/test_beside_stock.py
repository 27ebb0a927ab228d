"""Each line is run as it is, and with the agent in front. What differs is in docs/flags.md."""

import json
import os
import re
import shlex
import signal
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import cloudpickle
import pytest

import task_view
from harness import AGENT, ROOT, Lab, free_port, until

FILES = {
    "notes.py": """
import os
def note(text):
    with open(os.environ["HOME"] + "/events", "a") as file:
        print(text, file=file)
""",
    "first.py": """
import click, distributed
from notes import note
class Plugin(distributed.WorkerPlugin):
    def setup(self, worker): note("plugin setup")
    def teardown(self, worker): note("plugin teardown")
@click.command()
@click.option("--config")
@click.option("--verbose", is_flag=True)
@click.option("--gpus")
@click.option("--env", multiple=True)
async def dask_setup(worker, **options):
    note("first setup")
    worker.marks = options
    await worker.plugin_add(Plugin(), name="mine")
def dask_teardown(worker): note("first teardown")
""",
    "second.py": """
from notes import note
def dask_setup(server): note(f"{type(server).__name__} setup")
def dask_teardown(server): note(f"{type(server).__name__} teardown")
""",
    "site_nanny.py": """
import dask, os, psutil, resource, sys
dask.config.set({"distributed.worker.connections.outgoing": 7, "mine.imported": 1})
os.environ["OMP_NUM_THREADS"] = "3"
def dask_setup(nanny):
    dask.config.set({"distributed.worker.memory.target": 0.4})
    nanny.env["FROM_THE_NANNY"] = "yes"
    os.environ.pop("DOOMED")
    os.nice(5)
    os.umask(0o077)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    psutil.Process().ionice(psutil.IOPRIO_CLASS_BE, 7)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open("out", os.O_WRONLY | os.O_CREAT), 1)
    os.chdir("scratch")
    sys.path.append("/opt/more")
""",
    "shipping.py": """
import logging, queue, threading
from notes import note
class Handler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.queue = queue.Queue()
        threading.Thread(target=self.ship, name="mine", daemon=True).start()
    def emit(self, record):
        self.queue.put(record)
        self.queue.join()
    def ship(self):
        while record := self.queue.get():
            note(record.getMessage())
            self.queue.task_done()
def dask_setup(worker): logging.getLogger("mine").info("shipped")
""",
    "classes.py": """
import distributed
class Mine(distributed.Worker):
    marks = "subclass"
def make(*args, **options): return Mine(*args, **options)
""",
    "hook/sitecustomize.py": "import dask; dask.config.set({'mine.hook': 1})",
    "raising.py": "def dask_setup(worker): raise ValueError('half made')",
    "importing.py": """
import dask
dask.config.set({"distributed.worker.connections.outgoing": 7})
""",
}
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"ship": {"class": "shipping.Handler"}},
    "loggers": {"mine": {"level": "INFO", "handlers": ["ship"]}, "distributed": {"level": "ERROR"}},
}


def restart(client, address):
    client.restart_workers([address])


def close_with_a_reason(client, address):
    def close(dask_worker):
        dask_worker.loop.call_later(0.1, dask_worker.close, reason="disk-is-full")

    client.run(close, workers=[address])


def kill(client, address):
    os.kill(client.run(os.getpid, workers=[address])[address], signal.SIGKILL)


@dataclass
class Case:
    """In `line`, ADDRESS is the scheduler's, and PORT and NAME are each run's own."""

    line: str
    differs: dict[str, str] = field(default_factory=dict)  # aspects, and words from their rows
    env: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    first: Any = None  # done before the worker is looked at
    last: Any = None  # done after that, in the place of TERM


def spec(cls, **options):
    return "--spec " + shlex.quote(json.dumps({"cls": f"distributed.{cls}", "opts": options}))


SMALL = "ADDRESS --host 127.0.0.1 --no-dashboard --nthreads 1 --memory-limit 500MB"
NO_NANNY = dict.fromkeys(("env.PYTHONHASHSEED", "python.hash"), "under `--no-nanny`")
CASES = {
    "a dashboard, and more memory than there is": Case(
        f"dask worker {SMALL} --dashboard --dashboard-address 127.0.0.1:0 --nworkers 2 "
        "--memory-limit 0.9",
        {"worker.has bokeh": "dashboard", "worker.memory_limit": "memory limits add up"},
    ),
    "flags, preloads and their own options": Case(
        "dask worker ADDRESS --listen-address tcp://127.0.0.1:PORT --no-dashboard --name NAME "
        "--contact-address tcp://localhost:PORT --nthreads 3 --memory-limit 0 --resources 'a=1 b=2' "
        "--worker-class classes.Mine --local-directory local --lifetime 1h --lifetime-restart "
        "--death-timeout 90 --preload-nanny second --preload first.py --config app.yaml --verbose "
        "--gpus 0,1 --env=a --env b --preload second",
        {
            "worker.death_timeout": "--death-timeout",
            "events": "Teardowns",
            "config.distributed.worker.lifetime.duration": "Config that",
            "config.distributed.worker.lifetime.restart": "Config that",
        },
        first=restart,
    ),
    "config, variables and the interpreter's options": Case(
        f"python -OB -W error::UserWarning -Xutf8 -um distributed.cli.dask_worker {SMALL}",
        {
            "env.MKL_NUM_THREADS": "Thread variables",
            "config.scheduler": "Config that",
            "config.distributed.nanny.environ.KEPT": "Config that",
            "config.distributed.nanny.pre-spawn-environ.OPENBLAS_NUM_THREADS": "Config that",
            "config.distributed.nanny.pre-spawn-environ.PYTHONHASHSEED": "Config that",
            "python.unbuffered": "The worker's process",
        },
        env={
            "DATA_ROOT": "shell",
            "KEPT": "shell",
            "MALLOC_TRIM_THRESHOLD_": "0",
            "MKL_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "",
            "LD_LIBRARY_PATH": "/opt/lib",
            "DASK_MINE__LIST": "[1, 'a']",
            "DASK_DISTRIBUTED__WORKER__DAEMON": "False",
        },
        config={
            "scheduler": "threads",
            "temporary-directory": "local",
            "worker-memory-target": 0.5,  # an old name
            "distributed": {
                "nanny": {
                    "environ": {"DATA_ROOT": "config", "KEPT": None, "NEW": 1.5},
                    "pre-spawn-environ": {
                        "MALLOC_TRIM_THRESHOLD_": 1,
                        "MKL_NUM_THREADS": 2,
                        "OPENBLAS_NUM_THREADS": None,
                        "PYTHONHASHSEED": 7,
                    },
                },
                "worker": {"preload": ["second"], "resources": {"site": 1}},
            },
            "logging": {"distributed": "warning", "bokeh": "critical"},
        },
    ),
    "a nanny's preload changes its process": Case(
        f"sh -c 'ulimit -Sn 500; exec \"$@\"' sh dask worker {SMALL} --preload-nanny site_nanny",
        env={"DOOMED": "yes"},
    ),
    "a site hook sets config, and a log handler has a thread": Case(
        f"dask worker {SMALL} --preload shipping",
        env={"PYTHONPATH": "hook:."},
        config={"logging": LOGGING},
    ),
    "a spec of a nanny": Case(
        "dask spec ADDRESS "
        + spec(
            "Nanny",
            host="127.0.0.1",
            worker_port="PORT",
            contact_address="localhost:PORT",
            name="7PORT",
            nthreads=3,
            memory_limit=None,
            validate=True,
            resources={"my disk": 2},
            env={"A": "b c", "N": 1},
            silence_logs=40,
            preload="first",
            preload_argv=["--gpus", "2"],
            lifetime=3600,
            config={"mine": {"key": 1}},
        ),
        {"config.distributed.worker.resources.my disk": "Config that"},
    ),
    "a spec of a worker": Case(
        "python -m distributed.cli.dask_spec "
        + spec(
            "Worker",
            scheduler_ip="ADDRESS",
            host="127.0.0.1",
            port="PORT",
            memory_limit=1e9,
            nthreads=1,
        ),
        NO_NANNY | {"python.gc": "The worker's process"},
    ),
    "no nanny, and it is killed": Case(
        f"python -u -m distributed.cli.dask_worker {SMALL} --no-nanny --preload importing",
        NO_NANNY
        | {"env.NEW": "under `--no-nanny`", "end": "and the worker dies"}
        | {"worker.transfer_incoming_count_limit": "Importing a"},
        env={"PYTHONUNBUFFERED": ""},
        config={"distributed": {"nanny": {"environ": {"NEW": 1}}}},
        last=kill,
    ),
    "a plugin closes it": Case(
        f"dask worker {SMALL} --no-nanny",
        NO_NANNY | {"end": "A plugin closes"},
        last=close_with_a_reason,
    ),
    "a preload raises": Case(
        f"dask worker {SMALL} --no-nanny --preload raising", {"start": "raises"}
    ),
    "a function for a class": Case(
        f"dask worker {SMALL} --no-nanny --worker-class classes.make", {"start": "--worker-class"}
    ),
    "a flag of ours before the preload": Case(
        f"dask worker {SMALL} --no-nanny --gpus off --preload first",
        NO_NANNY | {"worker.marks.gpus": "before `--preload`"},
    ),
    "several workers at one address": Case(
        "dask worker ADDRESS --listen-address tcp://127.0.0.1:PORT --nworkers 2",
        {"start": "--listen-address"},
    ),
}
PIDS = ("env.__DASK_PARENT_PID", "env.DASK_PARENT", "config.parent")
# What differs on most lines, or on some machines.
ALWAYS = {
    "worker.resources.CORES": "Resources",
    "worker.resources.MEMORY": "Resources",
    "worker.scratch": "Scratch",
    "config.distributed.worker.use-file-locking": "Scratch",
    "config.distributed.diagnostics.nvml": "Config that",
    "config.root?config": "Config that",
    "process.survives USR1": "USR1",
    "python.argv": "The worker's process",
    "python.faulthandler": "The worker's process",
}
# Rows that need another machine, more workers or a lost scheduler, and have tests of their own.
ELSEWHERE = (
    *("A failure", "The default memory limit", "above the CPU count"),
    *("GPU=N", "An MPI launcher", "--scheduler-sni"),
)


def rows():
    section = (ROOT / "docs/flags.md").read_text().split("\n## ")[1]
    return re.findall(r"(?m)^\| (.*?) \|", section)[1:]


def test_the_table_has_these_differences_and_no_other():
    named = {*ALWAYS.values(), *ELSEWHERE, *(w for c in CASES.values() for w in c.differs.values())}
    assert [words for words in named if sum(words in row for row in rows()) != 1] == []
    assert [row for row in rows() if not any(words in row for words in named)] == []


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("scheduler"))
    scheduler = lab.scheduler()
    yield scheduler, lab.client(scheduler)
    lab.close()


class Run:
    def __init__(self, lab, case, cluster, in_front):
        self.lab, self.case, self.client, self.port = lab, case, cluster[1], str(free_port())
        for name, text in FILES.items():
            lab.write(name, text)
        lab.write("etc/site.yaml", json.dumps(case.config))
        lab.write("events", "")
        line = case.line.replace("ADDRESS", cluster[0].address).replace("NAME", "wPORT")
        words = shlex.split(line.replace("PORT", self.port))
        start = next(at for at, word in enumerate(words) if word in ("dask", "python"))
        words[start:start] = in_front
        self.process = lab.start(*words, env=case.env)

    def worker(self):
        """The address of one that has joined."""
        pids = {process.pid for process in self.process.tree()}
        joined = self.client.run_on_scheduler(
            lambda dask_scheduler: {
                w.pid: w.address
                for w in dask_scheduler.workers.values()
                if w.status.name == "running"
            }
        )
        return next((joined[pid] for pid in pids & joined.keys()), None)

    def observe(self):
        case, client, process = self.case, self.client, self.process
        until(lambda: self.worker() or not process.alive)
        if not process.alive:
            return {"start": process.popen.returncode}
        if case.first:
            case.first(client, self.worker())
        address = until(self.worker)
        seen = client.run(task_view.look, workers=[address])[address] | {"start": "joined"}
        if case.last:
            case.last(client, address)
            until(lambda: self.worker() not in (None, address) or not process.alive)
            seen["end"] = process.popen.poll()
        else:
            process.signal(signal.SIGTERM)
            seen["end"] = process.popen.wait(60)
        seen["events"] = (self.lab.folder / "events").read_text()
        own = "|".join(map(re.escape, (str(self.lab.folder), self.port, process.mark)))
        return {aspect: re.sub(own, "...", str(value)) for aspect, value in seen.items()}


@pytest.mark.parametrize("name", CASES)
def test_only_what_the_table_says_differs(name, cluster, tmp_path_factory, request):
    cloudpickle.register_pickle_by_value(request.module)
    cloudpickle.register_pickle_by_value(task_view)
    case, runs = CASES[name], []
    for in_front in ([], [AGENT]):
        lab = Lab(tmp_path_factory.mktemp("run"))
        request.addfinalizer(lab.close)
        runs.append(Run(lab, case, cluster, in_front))
    stock, ours = (run.observe() for run in runs)

    aspects = stock.keys() | ours.keys() if stock["start"] == ours["start"] else ["start"]
    differences = {
        aspect: (stock.get(aspect), ours.get(aspect))
        for aspect in aspects
        if stock.get(aspect) != ours.get(aspect)
        and not any(fnmatchcase(aspect, pattern) for pattern in (*ALWAYS, *PIDS))
    }
    assert "joined" in (stock["start"], ours["start"])
    assert {
        aspect: both for aspect, both in differences.items() if aspect not in case.differs
    } == {}
    assert differences.keys() == case.differs.keys()
