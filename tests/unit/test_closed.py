"""Keys and records of closed clusters."""

import os
import ssl
import time
from pathlib import Path

import dask.config
from distributed.security import Security

from dask_agent.closed import records
from dask_agent.closed.finding import find
from dask_agent.closed.keys import throwaway_keys, tls_config


def test_one_file_of_keys_serves_every_role(tmp_path):
    (tmp_path / "keys").write_bytes(throwaway_keys())
    with dask.config.set(tls_config(tmp_path / "keys")):
        security = Security()
    assert security.require_encryption
    for role in ("scheduler", "worker", "client"):
        assert security.get_listen_args(role)["ssl_context"].verify_mode == ssl.CERT_REQUIRED
    assert throwaway_keys() != throwaway_keys()


def test_a_record_from_another_host_counts_while_it_is_kept_fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    owner = records.Registration()
    keys = Path(owner.make_keys(tmp_path))
    assert records.running() == []  # it has no address yet
    owner.publish(address="tls://far:1", owner="another host/1/1")
    assert records.running() == [owner.record]

    def silent_for(seconds):
        os.utime(owner.folder, (time.time() - seconds,) * 2)
        records.purge()

    silent_for(3600)
    assert records.running() == [] and keys.exists()
    silent_for(8 * 86400)
    assert not keys.exists() and not owner.folder.exists()


def test_a_damaged_record_hides_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    damaged, whole = records.Registration(), records.Registration()
    whole.publish(address="tls://here:1")
    for content in ("", "[]", '{"address": "tls://old:1"}'):
        (damaged.folder / "cluster.json").write_text(content)
        assert find() == whole.record
