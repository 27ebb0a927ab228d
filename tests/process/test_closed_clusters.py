"""The owner's ways into a closed cluster: its record, and the dashboard's link."""

import re
import subprocess
import sys
from urllib.error import HTTPError
from urllib.parse import urljoin
from urllib.request import ProxyHandler, build_opener

import pytest
from distributed.dashboard.scheduler import applications

import dask_agent
from dask_agent.closed import records
from dask_agent.closed.finding import find
from dask_agent.identity import identify
from harness import until

OWNER = """
import asyncio, sys
from distributed import Scheduler
from dask_agent.closed.dashboard import closed_scheduler, dashboard_link, directions
from dask_agent.closed.keys import tls_security
from dask_agent.closed.records import Registration
async def main():
    owner = Registration()
    security = tls_security(owner.make_keys())
    local = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", protocol="tls", security=security)
    async with closed_scheduler(Scheduler, **local, **{options}) as scheduler:
        owner.publish(address=scheduler.address, job={job!r}, dashboard=dashboard_link(scheduler))
        print(directions(scheduler, "login"), "ready", sep="\\n")
        await scheduler.finished()
asyncio.run(main())
"""


@pytest.fixture
def owner(lab, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.folder))

    def start(job="", **options):
        return lab.start(sys.executable, "-c", OWNER.format(job=job, options=options)).logs("ready")

    return start


def get(url):
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=60) as response:
            return response.status, response.read().decode(errors="replace")
    except HTTPError as error:
        return error.code, error.read().decode() + str(error.headers)


def test_the_dashboard_loads_on_the_first_request_and_only_through_its_link(owner):
    process = owner(http_prefix="/dask/")
    with dask_agent.connect() as client:
        link = client.dashboard_link
        root, secret = re.fullmatch(
            r"(http://127.0.0.1:\d+)/dask/([\w-]{32})/status", link
        ).groups()
        port = root.rpartition(":")[2]
        assert (
            f"`ssh -N -L {port}:127.0.0.1:{port} -J login " in process.log and link in process.log
        )
        near = [
            "",
            "dask",
            "dask/",
            f"dask/{secret[:-1]}/status",
            f"dask/{secret}x/status",
            "%C3%A9" * 50,
        ]
        assert {get(f"{root}/{path}") for path in near} == {get(root)} and get(root)[0] == 404
        assert not client.run_on_scheduler(lambda: "bokeh.server" in sys.modules)

        status, page = get(link)
        [script, *_] = re.findall(r'src="([^"]*bokeh[^"]*)"', page)
        assert status == 200 and get(urljoin(link, script))[0] == 200
        for path in (".", "info", "json/identity.json", "../statics/css/base.css"):
            assert get(urljoin(link, path))[0] == 200
        others = [
            "/sitemap.json",
            "/metrics",
            "/health",
            "/info/main/logs.html",
            "/json/identity.json",
        ]
        for path in (*applications, *others, "/status/ws", "/static/js/bokeh.min.js"):
            assert get(root + path) == get(f"{root}/dask{path}") == get(root)
        assert get(f"{root}/dask/statics/../json/identity.json")[0] in (403, 404)
        assert secret not in str(client.scheduler_info()) + str(client.get_scheduler_logs())


def test_finding_a_cluster_and_purging_that_of_a_killed_owner(lab, owner):
    killed, _ = owner("7", dashboard=False), owner("8", scheduler_file="s.json")
    first, second = sorted(records.running(), key=lambda record: record.job)
    assert first.dashboard == "" and (first.owner, first.host) == (
        identify(killed.pid),
        second.host,
    )
    assert find(7) == find(first.address) == first
    assert find(lab.folder / "s.json") == second
    for where, message in (
        (None, "2 clusters are running"),
        ("9", "'9' is not the scheduler file"),
    ):
        with pytest.raises(LookupError, match=f"{message}.*job [78].*job [78]"):
            dask_agent.connect(where)

    killed.kill()
    assert records.running() == [second] and len(list(lab.folder.glob(".dask-agent/*/*.pem"))) == 2
    records.Registration()
    until(lambda: len(list(lab.folder.glob(".dask-agent/*"))) == 1)
    dask_agent.connect().shutdown()
    until(lambda: not list(lab.folder.glob(".dask-agent/*")))


def test_listing_imports_no_dask():
    code = "import sys, dask_agent.closed.records; assert not {'dask', 'cryptography'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
