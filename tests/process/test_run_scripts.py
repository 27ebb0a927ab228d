"""`dask-agent run` for the scripts that people have."""

import json
import os
import pty
import re
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from test_run import run, task_of_two

from harness import ROOT, until


def test_the_xarray_example_and_its_report(lab):
    pytest.importorskip("xarray")
    script = ROOT / "examples/anomalies.py"
    agent = lab.agent("run", "--report", "r.html", "--", "python", script, "<b>")
    agent.exits(0)
    assert "2020 was 0.9 degrees warmer" in agent.log and agent.log.count("tasks run") == 1
    page = (lab.folder / "r.html").read_text()
    assert "anomalies.py" in page and "number of tasks: 0" not in page and "normal" in page


def test_a_report_that_could_not_be_written_is_refused_at_the_start(lab):
    assert "--report" in lab.refusal("run", "--report", "absent/r.html", "--", "true")


def test_the_command_starts_early_and_its_client_waits_for_every_task(lab):
    lab.write(
        "mine.yaml", "distributed: {client: {preload: [hello]}, comm: {timeouts: {connect: 2s}}}"
    )
    lab.write("hello.py", "def dask_setup(client): print('my preload')")
    code = """
import json, os, sys, dask.bag, distributed, urllib.request
print("began")
client = distributed.Client()
print(len(client.nthreads()), "in", set(client.run(lambda: "dask.bag" in sys.modules).values()))
urllib.request.build_opener(urllib.request.ProxyHandler({})).open(client.dashboard_link.replace("status", "health"))
json.dump(dict(os.environ), open("environ.json", "w"))
print("failed:", client.submit(abs, 1, resources={"DB": 1}).exception())
client.gather(client.map(abs, range(10)))
"""
    flags = ["--nworkers", 0, "--idle-timeout", 1]
    env = {"DASK_CONFIG": str(lab.folder / "mine.yaml")}
    first = run(lab, code, *flags, env=env | task_of_two(0)).logs("began").logs("has this link")
    other = run(lab, code, *flags, env=env | task_of_two(1))
    first.exits(0), other.exits(0)
    assert "1 in {True}" in first.log and "my preload" in first.log
    assert "failed: no worker can run" in first.log and "ignoring --idle-timeout" in first.log
    assert "the whole job: 10 tasks run" in first.log and "tasks run" not in other.log
    assert "no client" not in first.log and not list((lab.folder / ".dask-agent").iterdir())

    # What a job that it submitted would inherit.
    inherited = json.loads((lab.folder / "environ.json").read_text())
    assert not [name for name in inherited if name.startswith(("PMI_", "DASK_SCH", "DASK_DIS"))]
    next_job = run(lab, "import distributed; distributed.Client()", "--nworkers", 1, env=inherited)
    next_job.exits(0)
    assert "my preload" in next_job.log and "does not exist" not in next_job.log


@pytest.mark.parametrize("prefork", ["--prefork", "--no-prefork"])
def test_what_a_script_sets_before_its_client_holds_as_in_a_local_cluster(lab, prefork):
    lab.write("n.txt", "1"), lab.write("data/n.txt", "1000")
    lab.write("lib/helpers.py", "def double(x): return 2 * x")
    code = """
import os, sys, dask, distributed
sys.path.insert(0, os.path.abspath("lib"))
import helpers
os.chdir("data")
os.environ["MINE"] = "set"
del os.environ["GONE"]
dask.config.set({"array.chunk-size": "7MiB"})
def look():
    number = helpers.double(int(open("n.txt").read()))
    return number, os.getenv("MINE"), os.getenv("GONE"), dask.config.get("array.chunk-size")
with distributed.Client() as client:
    print("first", client.submit(look).result())
    client.restart()
    print("again", client.submit(look).result())
"""
    agent = run(lab, code, "--nworkers", 1, "--report", "r.html", prefork, env={"GONE": "1"})
    agent.exits(0)
    assert agent.log.count(" (2000, 'set', None, '7MiB')") == 2
    assert (lab.folder / "r.html").exists()


def test_a_cluster_that_fails_ends_a_command_that_is_waiting_for_it(lab):
    agent = run(
        lab, "import distributed; distributed.Client(); print('in it')", "--worker-class", "no.Such"
    )
    assert "the cluster never started" in agent.exits(13) and "in it" not in agent.log


def test_a_wrapper_finds_its_modules_and_a_command_with_no_client_is_told(lab):
    lab.write("job/helpers.py", "def double(x): return 2 * x")
    code = (
        "import distributed, helpers; exit(distributed.Client().submit(helpers.double, 4).result())"
    )
    lab.write("job/code", code)
    lab.agent(
        "run",
        "--nworkers",
        1,
        "--",
        "sh",
        "-c",
        "DASK_CONFIG=. python <code",
        cwd=lab.folder / "job",
    ).exits(8)
    idle = lab.agent("run", "--nworkers", 1, "--", "true")
    idle.exits(0)
    assert idle.log.count("no client ever connected") == 1


def test_a_run_within_a_run_has_a_link_of_its_own(lab):
    inner = ["dask-agent", "run", "--nworkers", 1, "--", "true"]
    agent = lab.agent("run", "--nworkers", 1, "--", *inner)
    agent.exits(0)
    outer, inner = re.findall(r"has this link: http://127.0.0.1:(\d+)/[\w-]{32}/status", agent.log)
    assert outer != inner


def test_the_terminal_is_the_commands(lab):
    code = """
import distributed, signal, subprocess
client = distributed.Client()
before = client.nthreads()
task = client.submit(subprocess.check_call, ["sh", "-c", "echo started; until [ -e go ]; do sleep 0.05; done"])
signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
signal.signal(signal.SIGQUIT, lambda *_: print("interrupted"))
print("ready")
input()
exit(task.result() + (client.nthreads() != before) + 40)
"""
    terminal, tty = pty.openpty()
    command = [
        "dask-agent",
        "run",
        "--grace",
        0.2,
        "--nworkers",
        1,
        "--",
        sys.executable,
        "-c",
        code,
    ]
    agent = lab.start("setsid", "--ctty", *command, stdin=tty, start_new_session=False)
    agent.logs("ready").logs("started\n")
    for times, key in enumerate([b"\x03", b"\x03", b"\x1c"], 1):  # Ctrl-C and Ctrl-\
        os.write(terminal, key)
        agent.logs("interrupted", times)
    lab.write("go", "")
    os.write(terminal, b"\n")
    agent.exits(40)
    assert agent.log.count("started\n") == 1


def test_the_link_stays_out_of_a_log_that_others_can_read(lab):
    with tempfile.NamedTemporaryFile(dir="/tmp") as log:
        os.chmod(log.name, 0o644)
        lab.agent("run", "--nworkers", 1, "--", "true", stderr=log).exits(0)
        text = Path(log.name).read_text()
    assert "`dask-agent status`" in text and "/status" not in text


def test_the_keys_of_a_run_that_was_killed_whole_are_purged(lab):
    killed = run(lab, "pass", env=task_of_two(0)).logs("joined t")
    killed.signal_all(signal.SIGSTOP)
    killed.kill()
    assert list(lab.folder.glob(".dask-agent/*/tls.pem"))
    lab.agent("run", "--nworkers", 1, "--", "sleep", 600)
    until(lambda: not (lab.folder / ".dask-agent/mpich").exists())
