"""What happens to joined workers when their scheduler goes, stalls or lets them go."""

import os
import signal
import time

import psutil
import pytest

from harness import LOCAL, gated_task, hold_gil, on_worker, stays, until, workers


@pytest.mark.parametrize("task", [None, gated_task, hold_gil])
def test_killed_scheduler(lab, scheduler, client, task):
    agent = lab.worker(scheduler, "--death-timeout", 4)
    _running = task and task(client, lab)
    killed = time.monotonic()
    scheduler.kill()
    assert "lost the scheduler" in agent.exits(11, within=10)
    assert time.monotonic() - killed > 4
    assert not list(lab.scratch.iterdir())


def test_stranger_on_the_port_is_not_joined(lab, scheduler):
    agent = lab.worker(scheduler, "--death-timeout", 8)
    scheduler.kill()
    stranger = lab.scheduler(port=scheduler.port)
    assert "another id" in agent.exits(11)
    assert "Register worker" not in stranger.log


@pytest.mark.parametrize("trust", ["any", "file", "tls"])
def test_restarted_scheduler_is_joined_with_fresh_workers(lab, tls, trust):
    theirs = {"file": ["--scheduler-file", "s.json"], "tls": ["--protocol", "tls", *tls[1]]}
    scheduler = lab.scheduler(*theirs.get(trust, []))
    ours = {
        "any": [scheduler.address, "--set", "agent.rejoin=any"],
        "file": theirs["file"],
        "tls": [scheduler.address, *tls[1]],
    }
    security = {"security": tls[0]} if trust == "tls" else {}
    agent = lab.agent("worker", *ours[trust], *LOCAL, "--nworkers", 2).logs("2 workers joined")
    client = lab.client(scheduler, **security)
    old = set(client.run(os.getpid).values())
    _stuck = hold_gil(client, lab)
    scheduler.kill()
    scheduler = lab.scheduler(*theirs.get(trust, []), port=0 if trust == "file" else scheduler.port)
    agent.logs("2 workers joined", times=2)
    assert on_worker(lab.client(scheduler, **security), os.getpid) not in old
    assert "lost its place" not in agent.log  # which would blame the worker
    assert not any(map(psutil.pid_exists, old))


def test_frozen_scheduler_keeps_its_workers_and_their_data(lab, scheduler, client):
    agent = lab.worker(scheduler, "--death-timeout", 3, "--stall-timeout", 15)
    value = client.scatter("kept")
    scheduler.signal(signal.SIGSTOP)
    agent.logs("does not answer")
    scheduler.signal(signal.SIGCONT)
    agent.logs("answers again")
    assert value.result() == "kept"


@pytest.mark.parametrize("task", [None, hold_gil])
def test_frozen_scheduler_ends_the_agent_after_the_stall_timeout(lab, scheduler, client, task):
    agent = lab.worker(scheduler, "--stall-timeout", 5)
    _running = task and task(client, lab)
    frozen = time.monotonic()
    scheduler.signal(signal.SIGSTOP)
    assert "has not answered for 5 s" in agent.exits(11)
    assert time.monotonic() - frozen > 5
    scheduler.kill()


def test_task_that_holds_the_gil_is_left_alone(lab, scheduler, client):
    agent = lab.worker(scheduler, "--death-timeout", 3, "--stall-timeout", 5)
    pid = on_worker(client, os.getpid)
    assert hold_gil(client, lab, seconds=8).result() == "done"
    assert on_worker(client, os.getpid) == pid and "does not answer" not in agent.log


def test_suspended_job_goes_on(lab, scheduler, client):
    agent = lab.worker(scheduler, "--death-timeout", 3, "--stall-timeout", 5)
    value = client.scatter("kept")
    for process in (scheduler, agent):
        process.signal_all(signal.SIGSTOP)
    stays(lambda: agent.alive, 7)
    for process in (agent, scheduler):
        process.signal_all(signal.SIGCONT)
    stays(lambda: agent.alive, 2)
    assert value.result() == "kept"


@pytest.mark.parametrize("flags", [["--nworkers", 2], ["--no-nanny"]])
def test_shutdown(lab, scheduler, client, flags):
    agent = lab.worker(scheduler, *flags)
    _running = gated_task(client, lab)
    scheduler.signal(signal.SIGTERM)
    assert "the scheduler shut down" in agent.exits(0, within=15)
    assert "Batched Comm Closed" not in agent.log


def test_shutdown_is_believed_from_one_worker_while_another_is_stuck(lab, scheduler, client):
    agent = lab.worker(scheduler, "--nworkers", 2)
    _stuck = hold_gil(client, lab)
    scheduler.signal(signal.SIGTERM)
    assert "the scheduler shut down" in agent.exits(0, within=15)


@pytest.mark.parametrize("close", [True, False])
def test_retirement(lab, scheduler, client, close):
    agent = lab.worker(scheduler, "--nworkers", 2, "--name", "w")
    client.retire_workers([workers(client)["w-0"]["address"]], close_workers=close)
    stays(lambda: list(workers(client)) == ["w-1"], 2)
    client.retire_workers([workers(client)["w-1"]["address"]], close_workers=close)
    assert "retired" in agent.exits(0, within=15)


def test_evicted_worker_comes_back_and_its_sibling_is_untouched(lab, scheduler, client):
    lab.worker(scheduler, "--nworkers", 2, "--name", "w")
    before = workers(client)

    async def evict(address, dask_scheduler):
        await dask_scheduler.remove_worker(address, close=False, stimulus_id="outage")

    client.run_on_scheduler(evict, before["w-0"]["address"])
    until(lambda: workers(client).get("w-0", before["w-0"])["pid"] != before["w-0"]["pid"])
    assert workers(client)["w-1"]["pid"] == before["w-1"]["pid"]


@pytest.mark.parametrize("nanny", ["--nanny", "--no-nanny"])
def test_worker_stuck_past_the_schedulers_ttl_is_replaced(lab, nanny):
    scheduler = lab.scheduler(env={"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "1s"})
    client = lab.client(scheduler)
    agent = lab.worker(scheduler, nanny)
    stuck = hold_gil(client, lab, seconds=9)
    until(lambda: "failed to heartbeat" in scheduler.log)
    stuck.cancel()
    agent.logs("1 worker joined", times=2)


def test_a_healthy_agent_asks_the_scheduler_nothing(lab, scheduler, client):
    lab.worker(scheduler, "--nworkers", 2, "--death-timeout", 8)

    def watch(dask_scheduler):
        dask_scheduler.asked = asked = []
        for op, handler in dask_scheduler.handlers.items():
            if op not in ("heartbeat_worker", "run_function", "identity"):
                dask_scheduler.handlers[op] = lambda op=op, call=handler, **kw: (
                    asked.append(op) or call(**kw)
                )
        getattr(dask_scheduler, "_get_handler_cache", {}).clear()

    client.run_on_scheduler(watch)
    stays(lambda: not client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.asked), 6)
