"""Releases that share a protocol work together. One that doesn't is replaced, or left alone."""

import contextlib
import logging
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pendra_vllm
from pendra_vllm.ipc import client as clients
from pendra_vllm.ipc import protocol as p
from pendra_vllm.ipc.client import KeeperClient

from ..support.borrower import BLOCK, Borrower, keys_of
from ..support.host import eventually


def release(folder, protocol=p.VERSION):
    """The variables under which a process runs a later release."""
    package = shutil.copytree(Path(pendra_vllm.__file__).parent, folder / "later" / "pendra_vllm")
    for name, old, new in (
        ("__init__.py", f'"{pendra_vllm.__version__}"', '"9.9.9"'),
        ("ipc/protocol.py", f'VERSION = "{p.VERSION}"', f'VERSION = "{protocol}"'),
    ):
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new))
    return {"PYTHONPATH": str(package.parent)}


def start_as_an_engine_would(host, variables):
    command = [sys.executable, "-P", "-m", "pendra_vllm.keeper"]
    subprocess.run(command, env=host.env | variables, stderr=subprocess.DEVNULL, check=True)
    eventually(host.home.socket_file.exists)


@pytest.fixture
def starts(monkeypatch):
    """An entry for each keeper that a client starts."""
    starts, start = [], clients.start_keeper
    monkeypatch.setattr(clients, "start_keeper", lambda home: starts.append(1) or start(home))
    return starts


def test_engines_and_commands_work_with_another_releases_keeper(host, tmp_path):
    host.start_keeper(**release(tmp_path))
    with Borrower(host) as engine:
        engine.store(keys := keys_of("shared", 4))
        assert engine.loads_right(keys)
    assert host.json("status")["keeper_version"] == "9.9.9"
    host.run("config", "set", "ttl", "48h")
    assert host.json("clear")["ram_bytes"] == 4 * BLOCK


@pytest.mark.parametrize("kind", ["self-started", "service"])
def test_only_a_self_started_keeper_of_another_protocol_is_replaced(host, tmp_path, kind, starts):
    later = release(tmp_path, "later")
    if kind == "service":
        old = subprocess.Popen([host.programs / "pendra-vllm", "keeper"], env=host.env | later)
        eventually(host.home.socket_file.exists)
    else:
        start_as_an_engine_would(host, later)
    with Borrower(host, version="later") as engine:
        engine.store(keys := keys_of("old", 4))
    with contextlib.closing(KeeperClient(host.home, {}, "scheduler", "new")) as client:
        if kind == "service":
            assert not client.wait_until_connected(3)
            assert len(starts) == 1
            assert "speaks protocol later" in host.run("status", check=False).stderr
            host.run("config", "set", "ttl", "48h")
            host.run("stop")
            assert old.wait(5) == 0
        assert client.wait_until_connected(20)
        with Borrower(host) as engine:
            eventually(lambda: engine.tiers(keys) == "dddd")


def test_an_engine_upgraded_under_starts_no_keeper_and_stops_none(
    host, tmp_path, monkeypatch, caplog, starts
):
    later = release(tmp_path, "later")
    monkeypatch.setattr(logging.getLogger("vllm.pendra"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("vllm.pendra"), "propagate", False)
    with contextlib.closing(KeeperClient(host.home, {}, "scheduler", "old")) as client:
        assert client.wait_until_connected(20)
        monkeypatch.setenv("PYTHONPATH", later["PYTHONPATH"])
        assert "still attached" in host.run("stop", **later).stdout
        eventually(lambda: "Restart this engine" in caplog.text)
        count = len(starts)
        assert not host.home.has_keeper()
        start_as_an_engine_would(host, later)
        pid = host.json("status", **later)["keeper_pid"]
        time.sleep(3)
        assert (len(starts), host.json("status", **later)["keeper_pid"]) == (count, pid)
