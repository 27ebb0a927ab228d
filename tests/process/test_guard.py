"""The watchdog around commands that run as they are."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from harness import LOCAL, free_port, hold_gil, need, on_worker, until, workers


def guard(lab, address, *flags):
    return lab.agent("guard", "--", "dask", "worker", address, *LOCAL, *flags)


def test_dask_cli_drains_on_term(lab, scheduler, client):
    agent = guard(lab, scheduler.address).logs("joined t")
    assert not on_worker(client, lambda: "dask_agent" in sys.modules)
    value = client.scatter("kept")
    lab.worker(scheduler)
    agent.signal(signal.SIGTERM)
    agent.exits(0)
    assert value.result() == "kept"


def test_a_link_that_is_killed_costs_nothing(lab, scheduler, client):
    agent = guard(lab, scheduler.address).logs("joined t")
    [fork_server] = psutil.Process(agent.pid).children()[0].children()

    def links():
        return [one for one in fork_server.children() if one.cmdline() == fork_server.cmdline()]

    value, [link] = client.scatter("kept"), links()
    link.kill()
    until(lambda: not link.is_running())  # a zombie has no command line
    until(lambda: any(one.net_connections() for one in links()))
    lab.worker(scheduler)
    assert lab.call("health", "--pid", agent.pid).returncode == 0
    agent.signal(signal.SIGTERM)
    agent.exits(0)
    assert value.result() == "kept"


def test_an_open_port_is_not_a_join(lab):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        guard(lab, f"127.0.0.1:{silent.getsockname()[1]}", "--death-timeout=3").exits(10)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_scheduler_lost_or_frozen(lab, scheduler, client, number):
    command = ["dask", "worker", scheduler.address, *LOCAL]
    agent = lab.agent("guard", "--death-timeout", 8, "--stall-timeout", 5, "--", *command)
    _stuck = hold_gil(client, lab)
    scheduler.signal(number)
    agent.exits(11)
    scheduler.kill()


@pytest.mark.parametrize("how", ["shutdown", "retire", "retire without closing"])
def test_asked_to_stop(lab, scheduler, client, how):
    agent = guard(lab, scheduler.address).logs("joined t")
    if how == "shutdown":
        client.shutdown()
    else:
        client.retire_workers(list(client.nthreads()), close_workers=how == "retire")
    agent.exits(0, within=20)


def test_rejoins_through_the_scheduler_file(lab):
    first = lab.scheduler("--scheduler-file", "s.json")
    agent = guard(lab, "--scheduler-file=s.json", "--name", "w").logs("joined t")
    first.kill()
    client = lab.client(lab.scheduler("--scheduler-file", "s.json"))
    until(lambda: "w" in workers(client))
    assert agent.alive


def test_cli_that_cannot_start(lab, scheduler):
    assert "before it joined" in guard(lab, scheduler.address, "--nworkers", 0).exits(13)


def test_other_command_is_only_checked_for_reachability(lab, scheduler):
    once = lab.agent("guard", scheduler.address, "--", "sh", "-c", "echo ran; exit 7")
    once.exits(7)
    assert once.log.count("ran\n") == 1 and "never restarted" in once.log
    lab.agent("guard", f"127.0.0.1:{free_port()}", "--death-timeout", 1, "--", "sleep", 600).exits(
        10
    )
    agent = lab.agent("guard", scheduler.address, "--death-timeout", 3, "--", "sleep", 600)
    until(lambda: lab.call("health", "--pid", agent.pid).returncode == 0)
    scheduler.kill()
    agent.exits(11)


@pytest.fixture
def old_bin():
    """An environment with dask-cuda 22.10 and distributed 2022.9.2, as .ci/run makes it."""
    folder = os.environ.get("TEST_OLD_DASK_CUDA")
    need(have=folder, what="TEST_OLD_DASK_CUDA (see .ci/run)")
    return Path(folder).absolute() / "bin"


ECS_LINE = ["dask-cuda-worker", "--nthreads", 1, "--memory-limit", "4096MB", "--death-timeout"]


def test_ecs_line_on_the_dask_cuda_that_dies_on_it(lab, gpus, old_bin):
    scheduler = lab.scheduler(python=old_bin / "python")
    env = gpus("gpu", PATH=f"{old_bin}:{lab.env['PATH']}", DASK_SCHEDULER_ADDRESS=scheduler.address)
    agent = lab.agent(*ECS_LINE, 60, *LOCAL, env=env).logs("joined t")
    code = "from distributed import *; c = Client(); print(c.submit(sum, [1, 2]).result()); c.shutdown()"
    assert lab.start(old_bin / "python", "-c", code, env=env).logs("3\n")
    assert "shut down" in agent.exits(0)

    agent = lab.agent(*ECS_LINE, 2, env=env)
    agent.exits(10)
    assert time.monotonic() - agent.began > 2


def test_version_mismatch_is_named(lab, old_bin):
    scheduler = lab.scheduler(python=old_bin / "python")
    worker = lab.worker(scheduler, "--death-timeout", 4, joins=False)
    for line in (worker.exits(10), lab.agent("doctor", scheduler.address).exits(10)):
        assert "the scheduler has distributed 2022.9.2" in line
