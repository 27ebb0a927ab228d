"""`dask-agent run` on one machine."""

import os
import pty
import signal
import sys
import urllib.request

import psutil
import pytest
from distributed import Client

from harness import ROOT, free_port, stays, until

WAIT = """
import pathlib, signal, sys, time
from distributed import Client
client = Client()
signal.signal(signal.SIGUSR1, lambda *_: print("warned", client.submit(sum, [1, 2]).result()))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(client.submit(sum, [20, 22]).result()))
print("ready at", client.scheduler.address)
while True:
    time.sleep(0.05)
"""


def run(lab, code, *flags, **options):
    return lab.agent("run", *flags, "--", sys.executable, "-c", code, **options)


def test_the_example(lab):
    lab.write("texts/a.txt", "some words, some more words, some")
    lab.write("texts/b.txt", "Some")
    agent = lab.agent(
        "run", "--nworkers", 3, "--", "python", ROOT / "examples/word_count.py", "texts"
    )
    agent.exits(0)
    assert "7 words in 2 files, on 3 workers\n       4 some\n" in agent.log
    assert "Traceback" not in agent.log and not list(lab.scratch.iterdir())


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("import os; os.kill(os.getpid(), 9)", 137),
        ("import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)", 0),
        ("import time, distributed as d; d.Client().shutdown(); time.sleep(7); exit(5)", 5),
    ],
)
def test_the_status_is_the_commands(lab, code, status):
    assert "the command" in run(lab, code, "--death-timeout", 6).exits(status)


@pytest.mark.parametrize(
    ("folder", "command"), [(".", "python project/main.py"), ("project", "python -m main")]
)
def test_tasks_find_the_modules_beside_the_script(lab, folder, command):
    lab.write("project/helpers.py", "def double(x): return 2 * x")
    code = (
        "import distributed, helpers\nexit(distributed.Client().submit(helpers.double, 4).result())"
    )
    lab.write("project/main.py", code)
    lab.agent("run", "--", *command.split(), cwd=lab.folder / folder).exits(8)


def test_the_command_gets_stdin_and_config_but_not_the_workers_variables(lab):
    code = "import os, dask; print(input(), dask.config.get('a.b'), os.getenv('OMP_NUM_THREADS'))"
    with lab.write("input", "hello\n").open() as stdin:
        agent = run(lab, code, "--set", "a.b=2", env={"DASK_A__B": "1"}, stdin=stdin)
    agent.exits(0)
    assert "hello 2 None" in agent.log


def test_no_door_is_open(lab):
    agent = run(lab, WAIT).logs("ready at")
    address = agent.log.split("ready at")[1].split()[0]
    assert address.startswith("tls://127.0.0.1:")
    with pytest.raises(OSError):
        Client(address.replace("tls", "tcp"), timeout=2)
    [keys] = lab.scratch.rglob("tls.pem")
    assert keys.stat().st_mode & 0o077 == keys.parent.stat().st_mode & 0o077 == 0
    connections = [one for process in agent.tree() for one in process.net_connections()]
    ports = [one.laddr for one in connections if one.status == psutil.CONN_LISTEN]
    assert {host for host, _ in ports} == {"127.0.0.1"}
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    for _, port in ports:
        for path in ("health", "metrics", "status", "info/main/logs.html", "json/identity.json"):
            with pytest.raises(OSError):
                fetch(f"http://127.0.0.1:{port}/{path}", timeout=5)


def test_doors_open_on_request(lab):
    agent = run(lab, WAIT, "--no-tls").logs("ready at tcp://")
    link = agent.log.split("has this link:")[1].split()[0]
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    assert b"Bokeh" in fetch(link).read()
    where = f"127.0.0.1:{free_port()}"
    run(lab, WAIT, "--no-tls", "--dashboard-address", where).logs("ready at tcp://")
    assert b"Bokeh" in fetch(f"http://{where}/status").read()


def test_signals_go_to_the_command_while_the_cluster_stays_up(lab):
    agent = run(lab, WAIT).logs("ready at")
    agent.signal(signal.SIGUSR1)
    agent.logs("warned 3")
    os.killpg(agent.pid, signal.SIGUSR1)
    agent.logs("warned 3", times=2)
    stays(lambda: agent.log.count("warned 3") == 2, 0.5)
    os.killpg(agent.pid, signal.SIGTERM)
    agent.exits(42)


def test_command_that_ignores_term_is_killed_after_the_grace(lab):
    agent = lab.agent("run", "--grace", 1, "--", "sh", "-c", "trap '' TERM; echo ready; sleep 600")
    agent.logs("ready").signal(signal.SIGTERM)
    assert "grace ran out" in agent.exits(143)


def test_ctrl_c_ends_everything(lab):
    terminal, tty = pty.openpty()
    agent = lab.start(
        "setsid",
        "--ctty",
        "dask-agent",
        "run",
        "--",
        sys.executable,
        "-c",
        WAIT,
        stdin=tty,
        start_new_session=False,
    )
    agent.logs("ready at")
    os.write(terminal, b"\x03")
    agent.exits(130)
    assert agent.log.count("KeyboardInterrupt") == 1


def test_killed_agent_takes_the_command_and_the_keys_with_it(lab):
    agent = run(lab, WAIT).logs("ready at")
    agent.signal(signal.SIGKILL)
    until(lambda: not agent.tree() and not list(lab.scratch.iterdir()))


def test_the_command_does_not_start_without_its_workers(lab):
    agent = run(lab, "print('began')", "--preload", "missing.py")
    agent.exits(13)
    assert "began" not in agent.log


def task_of_two(rank):
    return {
        "PMI_RANK": str(rank),
        "PMI_SIZE": "2",
        "MPI_LOCALRANKID": str(rank),
        "MPI_LOCALNRANKS": "2",
    }


def test_what_a_killed_run_left_is_not_believed(lab):
    code = "import distributed as d; print(len(d.Client().nthreads()), 'in')"
    killed = run(lab, "pass", env=task_of_two(0)).logs("joined t")
    killed.signal_all(signal.SIGSTOP)
    killed.kill()
    lab.write(".dask-agent/mpich/left.1", "")
    other = run(lab, code, env=task_of_two(1)).logs("waiting for the scheduler")
    first = run(lab, code, env=task_of_two(0))
    first.exits(0), other.exits(0)
    assert "2 in\n" in first.log and not list((lab.folder / ".dask-agent").iterdir())


def test_a_rendezvous_directory_that_is_a_file_is_refused(lab):
    lab.write(".dask-agent", "")
    assert "the tasks cannot meet in" in run(lab, "pass", env=task_of_two(0)).exits(2)


def test_a_run_that_overlaps_another_of_its_job_is_refused(lab):
    other, first = (run(lab, WAIT, env=task_of_two(rank)) for rank in (1, 0))
    first.logs("ready at")
    files = sorted(lab.folder.glob(".dask-agent/mpich/*"))
    assert "another run of this job" in run(lab, "pass", env=task_of_two(0)).exits(2)
    assert sorted(lab.folder.glob(".dask-agent/mpich/*")) == files
    first.signal(signal.SIGTERM)
    first.exits(42), other.exits(0)


def test_other_tasks_end_when_the_first_is_killed_whole(lab):
    other, first = (run(lab, WAIT, env=task_of_two(rank)) for rank in (1, 0))
    first.logs("ready at").signal_all(signal.SIGSTOP)
    first.kill()
    other.exits(11, within=15)
