"""`dask-agent scheduler`: closed to strangers, open to its owner, and frank about hopeless tasks."""

import signal
import urllib.request

import psutil
import pytest
from distributed import Client

import dask_agent
from harness import LOCAL, free_port, until

ON_A_SHARED_MACHINE = {"DASK_AGENT__PLATFORM": "local"}  # the tests may run in a container
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@pytest.fixture(autouse=True)
def home(lab, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.folder))
    lab.env |= ON_A_SHARED_MACHINE


def test_only_the_owner_gets_in(lab):
    port = free_port()
    early = lab.worker(f"tcp://localhost:{port}", joins=False).logs("waiting for the scheduler")
    scheduler = lab.agent("scheduler", *LOCAL, "--port", port, "--scheduler-file", "s.json")
    early.logs(f"joined tls://localhost:{port}")
    by_file = lab.agent("worker", "--scheduler-file", "s.json", "--no-nanny", *LOCAL).logs(
        "joined t"
    )
    with dask_agent.connect(lab.folder / "s.json") as client:
        assert len(client.nthreads()) == 2 and client.submit(sum, [1, 2]).result() == 3
        link = client.dashboard_link
    assert link in scheduler.log and b"Bokeh" in fetch(link).read()
    assert link in lab.call("status").stdout

    with pytest.raises(OSError):
        Client(f"tcp://127.0.0.1:{port}", timeout=2)
    stranger = lab.worker(f"127.0.0.1:{port}", "--death-timeout", 2, joins=False, env={"HOME": "/"})
    assert "TLS:" in stranger.exits(10)
    for process in [*scheduler.tree(), *early.tree(), *by_file.tree()]:
        for one in process.net_connections():
            for path in ("health", "metrics", "info/main/logs.html"):
                if one.status == psutil.CONN_LISTEN:
                    with pytest.raises(OSError):
                        fetch(f"http://127.0.0.1:{one.laddr.port}/{path}", timeout=5)

    scheduler.signal(signal.SIGKILL)
    until(lambda: not list((lab.folder / ".dask-agent").iterdir()))


def test_every_way_in_finds_the_owners_keys(lab):
    port = free_port()
    lab.env |= {"DASK_AGENT__PLATFORM": "auto", "KUBERNETES_SERVICE_HOST": "x"}
    lab.agent("scheduler", "--tls", *LOCAL, "--port", port).logs("has this link")
    assert lab.call("doctor", f"127.0.0.1:{port}").returncode == 0
    lab.worker(f"tls://127.0.0.1:{port}")
    lab.agent("guard", "--", "dask", "worker", f"tcp://127.0.0.1:{port}", *LOCAL).logs("joined t")
    with dask_agent.connect(f"tcp://localhost:{port}") as client:
        assert len(client.nthreads()) == 2
    assert "needs --tls-ca-file" in lab.call("worker", f"tls://127.0.0.1:{port + 1}").stderr


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("scheduler --no-tls", {}),
        ("dask scheduler", {}),
        ("scheduler", {"DASK_AGENT__PLATFORM": "auto", "KUBERNETES_SERVICE_HOST": "x"}),
    ],
)
def test_where_it_stays_open(lab, line, env):
    port = free_port()
    lab.agent(*line.split(), *LOCAL, "--no-dashboard", "--port", port, env=env).logs("Scheduler at")
    assert lab.client(f"tcp://127.0.0.1:{port}").nthreads() == {}


def test_a_protocol_that_cannot_be_closed_is_refused(lab):
    assert "--no-tls" in lab.agent("scheduler", *LOCAL, "--protocol", "tcp").exits(2)


def test_a_task_that_no_worker_can_run_is_reported_once(lab):
    port = free_port()
    scheduler = lab.agent("scheduler", "--no-tls", *LOCAL, "--no-dashboard", "--port", port)
    lab.worker(f"127.0.0.1:{port}", "--resources", "DB=1")
    client = lab.client(f"127.0.0.1:{port}")
    with pytest.warns(UserWarning, match="asks for DB=2. On offer: .*DB=1") as caught:
        futures = client.map(abs, range(3), resources={"DB": 2})
        until(lambda: any("DB=2" in str(one.message) for one in caught))
    lab.worker(f"127.0.0.1:{port}", "--resources", "DB=2")
    assert client.gather(futures) == [0, 1, 2] and scheduler.log.count("no worker can run") == 1
