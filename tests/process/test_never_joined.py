"""Exit 10, and everything that must be waited out instead."""

import fcntl
import json
import os
import socket
import time

import pytest

from harness import LOCAL, free_port, stays, workers


@pytest.fixture
def silent():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"


def test_refused_address_is_tried_for_all_of_the_timeout(lab):
    address = f"tcp://127.0.0.1:{free_port()}"
    agent = lab.worker(address, "--death-timeout", 2, joins=False)
    line = agent.exits(10)
    assert time.monotonic() - agent.began > 2
    assert address in line and "Connection refused" in line
    assert not list(lab.scratch.iterdir())


def test_silent_address(lab, silent):
    assert "open but silent" in lab.worker(silent, "--death-timeout", 2, joins=False).exits(10)


def test_unresolvable_name(lab):
    # No DNS label may be this long, so no query leaves the machine.
    agent = lab.worker(f"{'x' * 70}.invalid:8786", "--death-timeout", 1, joins=False)
    assert "name lookup" in agent.exits(10)


@pytest.mark.parametrize("timeout", [0, 60])
def test_late_scheduler_is_joined(lab, timeout):
    port = free_port()
    agent = lab.worker(f"127.0.0.1:{port}", "--death-timeout", timeout, joins=False)
    agent.logs("waiting for the scheduler")
    client = lab.client(lab.scheduler(port=port))
    assert client.submit(sum, [1, 2]).result() == 3


def test_scheduler_file_is_read_again_until_it_is_right(lab, scheduler):
    agent = lab.agent("worker", "--scheduler-file", "s.json", "--death-timeout", 20, *LOCAL)
    agent.logs("cannot be read")
    lab.write("s.json", '{"address": "tcp://127.')
    agent.logs("half-written")
    lab.write("s.json", json.dumps({"address": f"tcp://127.0.0.1:{free_port()}"}))
    agent.logs("Connection refused")
    lab.write("s.json", json.dumps({"address": scheduler.address, "id": "Scheduler-before"}))
    agent.logs("is stale")
    lab.write("s.json", json.dumps({"address": scheduler.address}).encode("utf-8-sig") + b"\r\n")
    agent.logs("1 worker joined")


def test_absent_scheduler_file(lab):
    agent = lab.agent("worker", "--scheduler-file", "s.json", "--death-timeout", 1)
    assert "s.json cannot be read" in agent.exits(10)


@pytest.mark.parametrize("flag", ["--preload", "--preload-nanny"])
def test_hanging_preload(lab, scheduler, flag):
    lab.write("hang.py", "import ctypes; ctypes.PyDLL(None).sleep(600)")
    agent = lab.worker(scheduler, flag, "hang.py", "--death-timeout", 3, joins=False)
    assert "the start hung" in agent.exits(10)


def test_without_a_death_timeout_the_stall_timeout_bounds_a_preload(lab, scheduler):
    lab.write("hang.py", "import time; time.sleep(600)")
    agent = lab.worker(scheduler, "--preload", "hang.py", "--stall-timeout", 5, joins=False)
    assert "--stall-timeout" in agent.exits(10)


def test_slow_import_is_not_a_dead_scheduler(lab, scheduler):
    lab.write("slow.py", "import time; time.sleep(5)")
    assert lab.worker(scheduler, "--pre-import", "slow", "--death-timeout", 4).alive


def test_hanging_import(lab, scheduler):
    lab.write("dask.py", "import time; time.sleep(600)")
    more_than_a_socket_holds = {f"BULK_{index}": "x" * 100_000 for index in range(5)}
    agent = lab.worker(scheduler, "--stall-timeout", 1, joins=False, env=more_than_a_socket_holds)
    assert "not imported in 1 s" in agent.exits(10)


def test_a_log_that_nobody_reads_does_not_hold_the_exit(lab):
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb", buffering=0) as log:
        log.write(bytes(fcntl.fcntl(log, fcntl.F_GETPIPE_SZ)))
        address = f"127.0.0.1:{free_port()}"
        lab.worker(address, "--death-timeout", 1, joins=False, stderr=log).exits(10)


def test_taken_name_is_retried_until_it_is_free(lab, scheduler, client):
    first = lab.worker(scheduler, "--name", "w")
    second = lab.worker(scheduler, "--name", "w", joins=False).logs("is taken")
    first.signal(15)
    second.logs("1 worker joined")
    stays(lambda: list(workers(client)) == ["w"], 0.2)


def test_name_that_stays_taken(lab, scheduler):
    lab.worker(scheduler, "--name", "w")
    agent = lab.worker(scheduler, "--name", "w", "--death-timeout", 4, joins=False)
    assert "'w' is taken" in agent.exits(10)


def test_plain_connection_to_a_tls_scheduler(lab, tls):
    scheduler = lab.scheduler("--protocol", "tls", *tls[1])
    agent = lab.worker(f"tcp://127.0.0.1:{scheduler.port}", "--death-timeout", 3, joins=False)
    assert "TLS:" in agent.exits(10)


@pytest.mark.parametrize("generation", [0, 1], ids=["a task's", "the host's"])
def test_a_planner_that_is_killed_is_not_waited_for(lab, generation):
    os.mkfifo(fifo := lab.folder / "config.yaml")
    agent = lab.worker("tcp://127.0.0.1:1", "--config", fifo, joins=False)
    with open(fifo, "wb"):  # which returns once the planner reads it
        reader = max(agent.tree(), key=lambda process: len(process.parents()))
        [reader, reader.parent()][generation].kill()
        assert "the planner died" in agent.exits(13)
