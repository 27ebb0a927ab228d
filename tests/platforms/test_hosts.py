"""Across several hosts without Slurm: the network itself, and stand-ins for LSF."""

import json
import shutil
import sys

import pytest

from harness import AGENT, ROOT, until
from hosts import PRELUDE, Hosts

QUICK_TCP = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s"}  # the least that Dask allows


@pytest.fixture
def hosts(lab):
    return Hosts(lab)


def test_the_dashboards_link_names_an_address_that_other_hosts_reach(lab, hosts):
    scheduler = lab.start(*hosts.on("head"), AGENT, "scheduler", "--tls").logs("ssh -N -L")
    host = scheduler.log.split("Scheduler at:")[1].split()[0].split(":")[1]
    assert host != "//0.0.0.0" and f"this link: http:{host}:8787/" in scheduler.log


def test_cut_network_is_a_loss_unless_it_mends_in_time(lab, hosts):
    scheduler = lab.scheduler(host="head", on=hosts.on("head"))
    impatient, patient = (
        lab.start(
            *hosts.on(name),
            AGENT,
            "worker",
            scheduler.address,
            "--name",
            name,
            *flags,
            env=QUICK_TCP,
        ).logs("joined t")
        for name, flags in (("n1", ["--death-timeout", 4]), ("n2", []))
    )
    hosts.ip("head", "link set to-n1 down", "link set to-n2 down")
    assert "lost the scheduler" in impatient.exits(11)
    patient.logs("Stopping worker")
    hosts.ip("head", "link set to-n2 up")
    patient.logs("1 worker joined", times=2)


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ([], "10.213.0.1"),
        (["--interface", "ib0,eth0"], "10.213.0.1"),
        (["--interface", "10.213.9.0/24"], "10.213.9.1"),
    ],
)
def test_which_address_a_worker_takes(lab, hosts, flags, address):
    hosts.ip(
        "n1",
        "link add ib0 type bridge",
        "link add other type bridge",
        "address add 10.213.9.1/24 dev other",
    )
    hosts.ip("n1", "link set other up")
    scheduler = lab.scheduler(host="head", on=hosts.on("head"))
    lab.start(*hosts.on("n1"), AGENT, "worker", scheduler.address, *flags).logs(
        f"worker at: {'tcp://' + address + ':00000':>26}"[:-5]
    )


def test_doctor_sees_that_there_is_no_way_back(lab, hosts):
    scheduler = lab.scheduler(host="head", on=hosts.on("head"))
    doctor = lab.start(*hosts.on("n1"), AGENT, "doctor", scheduler.address, "--host", "127.0.0.1")
    assert "way back" in doctor.exits(10)


def bsub(lab, hosts, script):
    """Run a job to its end. Returns its status and output."""
    hosts.lsf(lab)
    with lab.write("job", script).open() as stdin:
        lab.start("bsub", stdin=stdin)
    [status] = until(lambda: [path for path in lab.folder.glob("lsf/*.status") if path.read_text()])
    output = status.with_suffix(".out").read_text()
    print(output)
    return int(status.read_text()), output


def test_the_bsub_example(lab, hosts):
    shutil.copytree(ROOT / "examples", lab.folder, dirs_exist_ok=True)
    status, output = bsub(lab, hosts, (ROOT / "examples/job.bsub").read_text())
    assert status == 0 and output.count("files, on 6 workers") == 1


def test_two_runs_in_one_job_do_not_meet(lab, hosts):
    run = "blaunch dask-agent run -- python -c 'import distributed as d; print(len(d.Client().nthreads()), \"in\")'"
    status, output = bsub(lab, hosts, f"#BSUB -n 3\n{run}\n{run}")
    assert status == 0 and output.count("3 in\n") == 2


@pytest.mark.parametrize(
    ("launch", "flags", "threads"),
    [
        ("blaunch", "", [1, 1, 1, 1, 1]),
        ("blaunch -z 'n1 n2 n3'", "", [1, 2, 1]),
        ("blaunch -z 'n1 n2 n3'", "--tasks-per-host 1", [2, 2, 1]),
    ],
)
def test_blaunch_by_slot_and_by_host(lab, hosts, launch, flags, threads):
    bsub(
        lab,
        hosts,
        f"#BSUB -n 5\n{launch} sh -c 'dask-agent plan --json {flags} >plan-$LSF_PM_TASKID'",
    )
    plans = [json.loads(path.read_text()) for path in sorted(lab.folder.glob("plan-*"))]
    assert [plan["workers"][0]["nthreads"] for plan in plans] == threads
    assert len({plan["workers"][0]["name"] for plan in plans}) == len(threads)
    assert ("--tasks-per-host 1" in str(plans[0]["notes"])) == (not flags)


def test_lsf_cluster_over_two_hosts_and_bkill(lab, hosts):
    hosts.lsf(lab)
    code = """
from dask_agent.jobqueue import LSFCluster
options = dict(memory="1GB", lsf_units="mb", scheduler_options=dict(host="head", dashboard_address=None))
with LSFCluster(4, nodes=2, cores=2, processes=2, **options) as cluster, Client(cluster) as client:
    client.wait_for_workers(4)
    assert cluster.observed == cluster.plan
    assert sorted(client.run(lambda: os.uname().nodename).values()) == ["n1", "n1", "n2", "n2"]
    intact = hold(client)
    [job] = cluster.workers.values()
    cluster.scale(jobs=2)
    client.wait_for_workers(8)
    subprocess.check_call(["bkill", job.job_id])
    assert len(client.nthreads()) == 4 and intact()
"""
    script = lab.start(*hosts.on("head"), sys.executable, lab.write("client.py", PRELUDE + code))
    assert script.popen.wait(120) == 0
