"""A bad key, peer, connection or scheduler costs a hand-over only itself."""

import os
import signal
import threading

import pytest
from distributed import wait

from harness import gated_task, hold_gil, stays, until, workers
from proxy import Proxy


def held_by(client, name):
    return client.has_what()[workers(client)[name]["address"]]


def test_a_value_that_will_not_pickle_and_a_stuck_peer_cost_only_themselves(lab, scheduler, client):
    agent = lab.worker(scheduler, "--name", "w", "--grace", 60)
    values, lock = client.scatter(list(range(50))), client.submit(lambda: threading.Lock())
    wait(lock)
    lab.worker(scheduler, "--name", "stuck")
    _stuck = hold_gil(client, lab, workers=["stuck"])
    agent.signal(signal.SIGTERM)
    until(lambda: workers(client)["w"]["status"] == "closing_gracefully")
    lab.worker(scheduler, "--name", "good", "--resources", "OTHER=1")
    assert "moved 50 keys, could not move 1 result" in agent.exits(0)
    assert client.gather(values) == list(range(50))


def test_values_go_to_the_peer_that_can_load_them(lab, scheduler, client):
    lab.write("special/picky.py", "class Picky: pass")
    has_module = {"PYTHONPATH": str(lab.folder / "special")}
    agent = lab.worker(scheduler, "--name", "w", "--grace", 60, env=has_module)
    picky = client.map(lambda _: __import__("picky").Picky(), range(20))
    plain = client.scatter(list(range(20)))
    wait(picky)
    lab.worker(scheduler, "--name", "without")
    agent.signal(signal.SIGTERM)
    until(lambda: len(held_by(client, "without")) == len(plain))
    lab.worker(scheduler, "--name", "with", env=has_module)
    assert "moved 40 keys, nothing lost" in agent.exits(0)
    assert len(held_by(client, "with")) == 20


def test_a_peer_with_the_same_resources_is_preferred(lab, scheduler, client):
    agent = lab.worker(scheduler, "--resources", "DB=1")
    _values = client.scatter(list(range(20)))
    lab.worker(scheduler, "--nworkers", 3)
    lab.worker(scheduler, "--resources", "DB=1", "--name", "like")
    agent.signal(signal.SIGTERM)
    assert "nothing lost" in agent.exits(0) and len(held_by(client, "like")) == 20


def test_a_peer_that_runs_no_code_of_ours_gathers_instead(lab, scheduler, client):
    agent = lab.worker(scheduler)
    values = client.scatter(list(range(20)))
    lab.worker(scheduler, "--set", "distributed.worker.blocked-handlers=['run']")
    agent.signal(signal.SIGTERM)
    assert "nothing lost" in agent.exits(0) and client.gather(values) == list(range(20))


def test_spilled_data_kills_neither_side(lab, scheduler, client):
    small = ["--memory-limit", "500MB", "--nthreads", 1]
    agent = lab.worker(scheduler, *small, "--grace", 120)
    blocks = []
    for number in range(8):
        blocks.append(client.submit(lambda n: bytes([n]) * 100_000_000, number))
        wait(blocks)
    peers = lab.worker(scheduler, *small, "--nworkers", 2)
    agent.signal(signal.SIGTERM)
    assert "moved 8 keys, nothing lost" in agent.exits(0, within=120)
    assert "memory budget" not in agent.log + peers.log


def test_an_array_of_most_of_a_peers_memory_is_moved(lab, scheduler, client):
    numpy = pytest.importorskip("numpy")
    agent = lab.worker(scheduler, "--memory-limit", "1GB", "--grace", 60)
    array = client.submit(numpy.ones, 620_000_000, "uint8")
    wait(array)
    peer = lab.worker(scheduler, "--memory-limit", "1GB")
    agent.signal(signal.SIGTERM)
    assert "moved 1 key, nothing lost" in agent.exits(0, within=90)
    assert client.submit(len, array).result() == 620_000_000
    assert "memory budget" not in agent.log + peer.log


def test_many_keys(lab, scheduler, client):
    agent = lab.worker(scheduler, "--name", "w", "--grace", 1)
    values, old = client.scatter(list(range(20_000)), hash=False), workers(client)["w"]["pid"]
    lab.worker(scheduler)
    os.kill(old, signal.SIGTERM)  # nobody is about to kill it, so the grace does not apply
    agent.logs("moved 20000 keys, nothing lost")
    assert client.gather(values[::100]) == list(range(0, 20_000, 100))


def test_the_only_worker_finishes_its_task_and_waits_for_a_successor(lab, scheduler, client):
    agent = lab.worker(scheduler, "--name", "w", "--grace", 60)
    value, (future, gate, runs) = client.scatter("kept"), gated_task(client, lab)
    agent.signal(signal.SIGTERM)
    until(lambda: workers(client)["w"]["status"] == "closing_gracefully")
    gate.touch()
    wait(future)
    lab.worker(scheduler)
    assert "moved 2 keys, nothing lost" in agent.exits(0)
    assert (value.result(), future.result(), runs()) == ("kept", "done", 1)


def test_a_lifetime_waits_for_a_busy_scheduler(lab, scheduler, client):
    lab.write("expire.py", "def dask_setup(w): w.expire = w.close_gracefully")
    agent = lab.worker(scheduler, "--grace", 1, "--preload", "expire.py", "--name", "w")
    values = client.scatter(list(range(20)))
    lab.worker(scheduler)
    later = lambda dask_worker: dask_worker.loop.call_later(0.5, dask_worker.expire) and None  # noqa: E731
    client.run(later, workers=[workers(client)["w"]["address"]])
    scheduler.signal(signal.SIGSTOP)
    stays(lambda: agent.alive, 3)
    scheduler.signal(signal.SIGCONT)
    assert "the lifetime is over; moved 20 keys, nothing lost" in agent.exits(0)
    assert client.gather(values) == list(range(20))


def test_an_empty_worker_leaves_a_stalled_scheduler_with_its_teardowns_run(lab, scheduler):
    lab.write("bye.py", "def dask_teardown(server): print('bye', type(server).__name__)")
    agent = lab.worker(
        scheduler, "--grace", 600, "--preload", "bye.py", "--preload-nanny", "bye.py"
    )
    scheduler.signal(signal.SIGSTOP)
    agent.signal(signal.SIGTERM)
    assert "nothing lost" in agent.exits(0, within=20)
    assert "bye Worker" in agent.log and "bye Nanny" in agent.log
    scheduler.kill()


def test_a_shuffle_keeps_an_idle_worker_and_is_named_by_a_stop(lab, scheduler, client):
    dd = pytest.importorskip("dask.dataframe")
    import pandas

    agent = lab.worker(
        scheduler, "--idle-timeout", 3, "--pre-import", "dask.dataframe", "--name", "w"
    )
    gate = lab.folder / "gate"

    def part(number):
        import time

        while number and not gate.exists():
            time.sleep(0.05)
        return pandas.DataFrame({"a": range(100)})

    lab.worker(scheduler, "--resources", "SLOW=1", "--name", "slow")
    parts = [client.submit(part, 0, workers=["w"], allow_other_workers=True)]
    parts.append(client.submit(part, 1, resources={"SLOW": 1}))
    frame = dd.from_delayed(parts, meta=part(0).head(0), verify_meta=False)
    rows = client.compute(frame.shuffle("a", shuffle_method="p2p").map_partitions(len))
    in_shuffle = lambda dask_worker: bool(dask_worker.extensions["shuffle"].heartbeat())  # noqa: E731
    until(lambda: client.run(in_shuffle)[workers(client)["w"]["address"]])
    stays(lambda: agent.alive, 4.5)
    agent.signal(signal.SIGTERM)
    assert "a shuffle has to restart" in (line := agent.exits(0)) and "nothing lost" not in line
    gate.touch()
    assert rows.result(60).sum() == 200


def test_a_proxy_that_closes_idle_connections(lab, scheduler, client):
    proxy = Proxy(lab, scheduler.port, idle_limit=2)
    lab.write("slow.py", "import time; time.sleep(3)")
    busy = "def dask_setup(w): w.periodic_callbacks['keep-alive'].callback_time = 200"
    lab.write("busy.py", busy)
    agent = lab.worker(proxy.address, "--preload", "slow.py", "--preload", "busy.py")
    value, before = client.scatter("kept"), proxy.closed_for_idleness
    lab.worker(scheduler)
    until(lambda: proxy.closed_for_idleness > before)
    agent.signal(signal.SIGTERM)
    assert "moved 1 key, nothing lost" in agent.exits(0) and value.result() == "kept"
    assert "waiting for the scheduler" not in agent.log


def test_a_firewall_that_forgets_the_links_connection(lab, scheduler, client):
    proxy = Proxy(lab, scheduler.port)
    agent = lab.worker(proxy.address, "--nworkers", 2, "--name", "w")
    proxy.swallow_first_flow()
    os.kill(workers(client)["w-0"]["pid"], signal.SIGKILL)
    agent.logs("2 workers joined", times=2)
    value = client.scatter("kept")
    lab.worker(scheduler)
    agent.signal(signal.SIGTERM)
    assert "moved 1 key, nothing lost" in agent.exits(0) and value.result() == "kept"


def test_a_warned_workers_port_is_not_held_against_the_next(lab, scheduler, client):
    lab.worker(scheduler)
    agent = lab.worker(scheduler)
    agent.signal(signal.SIGUSR1)
    agent.exits(0)
    assert list(client.get_metadata(["dask-agent", "warned"]).values()) == [0]
