"""Hung drives, clock steps, passing errors and little memory: none costs a hit or a process."""

import contextlib
import logging
import os
import shutil
import time

import psutil
import pytest

from pendra_vllm.ipc import protocol as p
from pendra_vllm.ipc.client import KeeperClient
from pendra_vllm.ipc.connection import start_keeper
from pendra_vllm.ipc.home import Home
from pendra_vllm.rules.budgets import NO_BUFFER
from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.rules.privacy import Reach
from pendra_vllm.rules.units import GIB, MIB

from ..support.borrower import BLOCK, Borrower, keys_of
from ..support.cgroups import limited
from ..support.hangs import hung_writes
from ..support.host import eventually, is_running

HANGS = """
import os, sys, threading
flag = os.environ["PENDRA_VLLM_HOME"] + "/hang"
def hanging(real):
    def call(path, *args, **kwargs):
        if str(path).startswith(os.environ["PENDRA_VLLM_HOME"]) and os.access(flag, os.F_OK):
            threading.Event().wait()
        return real(path, *args, **kwargs)
    return call
for name in "stat lstat statvfs mkdir open listdir scandir utime unlink".split():
    setattr(os, name, hanging(getattr(os, name)))
"""
STEPS = """
import os, time
real, step = time.time, os.environ["PENDRA_VLLM_HOME"] + "/step"
time.time = lambda: real() + (float(os.readlink(step)) if os.path.islink(step) else 0)
"""


def test_a_hung_home_and_drive_freeze_no_ram_hit(host):
    keeper = host.start_keeper(before=HANGS)
    with Borrower(host) as engine:
        engine.store(keys_of("before", 4))
        host.settle()
        (host.home.path / "hang").touch()
        time.sleep(1.5)  # By then, each of its chores has met the hang.
        with Borrower(host, "b", {"PENDRA_KV_CACHE": "memory"}) as late:
            for each in (engine, late):
                each.store(keys := keys_of("after", 4))
                assert (each.tiers(keys), each.loads_right(keys)) == ("rrrr", True)
        assert engine.loads_right(keys_of("before", 4))
    keeper.kill()


def test_a_hung_write_keeps_only_its_own_slots_from_going_back(host):
    host.start_keeper(PENDRA_KV_DISK_WRITES="unlimited")
    with Borrower(host) as engine, hung_writes(host, lambda: engine.store(keys_of("first", 1))):
        for number in range(16):  # A few blocks that wait for the drive, in every segment.
            engine.store(keys_of(("queued", number), 2))
            engine.store(keys_of(number, 126), private=True)
        assert host.status().ram_mapped_bytes >= 512 * MIB
        host.run("config", "set", "ram", "1MiB")
        eventually(lambda: host.status().ram_mapped_bytes <= 128 * MIB, 5)


@pytest.mark.parametrize("seconds", [-600, 200_000])
def test_a_step_of_the_wall_clock_stalls_no_write_and_expires_no_copy(host, seconds):
    host.start_keeper(before=STEPS)
    with Borrower(host) as engine:
        engine.store(before := keys_of("before", 4))
        host.settle()
        engine.connection.call(
            p.Reserve([p.Span(keys := keys_of("gathered", 1), Reach.ANY, 7, 0, b"")]), p.Granted
        )
        engine.connection.call(p.Release(next(engine.connection._ids) - 1, True), p.Done)
        (host.home.path / "step").symlink_to(str(seconds))
        eventually(lambda: len(host.files()) == 2 and not host.status().pending_writes)
        assert engine.tiers(before + keys) == "rrrrr"
        eventually(
            lambda: all(abs(f.stat().st_mtime - time.time() - seconds) < 60 for f in host.files())
        )
    host.shut_down()
    host.start_keeper(before=STEPS)
    with Borrower(host) as engine:
        assert engine.tiers(before + keys) == "ddddd"


def test_a_read_that_runs_out_of_descriptors_deletes_nothing(host):
    host.start_keeper()
    with Borrower(host) as engine:
        for part in (keys := keys_of("kept", 8))[:4], keys[4:]:
            engine.store(part)
    host.shut_down()
    keeper, files = host.start_keeper(), host.files()
    with Borrower(host) as engine:
        engine.store(keys_of("makes a segment", 1), private=True)
        usual = keeper.rlimit(psutil.RLIMIT_NOFILE)
        keeper.rlimit(psutil.RLIMIT_NOFILE, (3, usual[1]))
        refusal = engine.connection.request(p.Fetch(keys, Reach.ANY))[1].result(20)
        keeper.rlimit(psutil.RLIMIT_NOFILE, usual)
        assert isinstance(refusal, p.Refused) and refusal.reason != p.DAMAGED
        eventually(lambda: "Too many open files" in (host.status().tiers["disk"].problem or ""))
        assert engine.loads_right(keys)
        assert (host.status().tiers["disk"].problem, host.files()) == (None, files)


def test_an_engine_without_disk_spares_the_files_of_one_that_is_still_loading(host):
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys_of("kept", 4))
        host.settle()
    with (
        Borrower(host, attach=False) as loading,
        Borrower(host, "a", {"PENDRA_KV_CACHE": "memory"}),
    ):
        time.sleep(0.5)
        loading.attach()
        time.sleep(0.5)
        assert len(host.files()) == 1


def test_what_the_last_engine_stored_just_before_it_left_is_saved(host):
    start_keeper(host.home)
    host.keeper()
    with Borrower(host) as engine:
        lease, answer = engine.connection.request(
            p.Reserve([p.Span(keys_of("last", 1), Reach.ANY, 7, 0, b"")])
        )
        answer.result(5)
        engine.connection.call(p.Release(lease, True), p.Done)
    host.settle()
    assert len(host.files()) == 1


def test_a_status_before_the_first_engine_leaves_the_days_writes_spent(host):
    variables = {"PENDRA_KV_DISK_WRITES": "4MiB"}
    written = []
    for start in range(2):
        start_keeper(host.home)
        eventually(host.status)
        with Borrower(host, variables=variables) as engine:
            engine.store(keys_of(start, 16))
            written.append(host.settle().disk_written_bytes // BLOCK)
        host.stop_keeper()
    assert written == [15, 0]


@pytest.mark.parametrize("lose", ["file", "text", "home"])
def test_settings_that_vanish_loosen_nothing_even_under_the_next_keeper(host, lose):
    def stays_private():
        eventually(lambda: client.connection)
        assert client.connection.call(p.Lookup([], Reach.ANY), p.Found).reach is Reach.PRIVATE

    client = KeeperClient(host.home, {"PENDRA_KV_KEEPER": "external"}, "scheduler", "engine")
    client.attach(p.Attach(SlotLayout("a", "a", "a", (BLOCK,))))
    with contextlib.closing(client):
        keeper = host.start_keeper()
        host.run("config", "set", "private", "all")
        stays_private()
        if lose == "home":
            shutil.rmtree(host.home.path, ignore_errors=True)
        else:
            host.home.settings_file.unlink() if lose == "file" else os.truncate(
                host.home.settings_file, 0
            )
        assert "gone or blank" in eventually(lambda: (s := host.status()) and s.settings_problem)
        stays_private()
        keeper.kill()
        eventually(lambda: not client.connection)
        host.start_keeper()
        stays_private()
        assert host.run("config", "get", "private").stdout == "all\n"
        host.run("config", "set", "ttl", "48h")
        assert host.home.read_file() == {"disk_cap": "4GB", "private": "all", "ttl": "48h"}
        for key in ("disk_cap", "private", "ttl"):
            host.run("config", "unset", key)
        assert client.connection.call(p.Lookup([], Reach.ANY), p.Found).reach > Reach.PRIVATE


def test_an_unwritable_home_gets_one_message_that_names_the_variable(tmp_path, caplog, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(logging.getLogger("vllm.pendra"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("vllm.pendra"), "propagate", False)
    with contextlib.closing(KeeperClient(Home(tmp_path / "file" / "home"), {}, "scheduler", "e")):
        time.sleep(4)
    (message,) = caplog.messages
    assert "PENDRA_VLLM_HOME" in message


def cgroup_of(size):
    return limited("memory", ("memory.limit_in_bytes", str(size)), ("memory.max", str(size)))


@pytest.mark.parametrize(("size", "saves"), [(GIB, True), (48 * MIB, False)])
def test_the_buffers_of_eight_workers_fit_a_small_sidecar(host, size, saves):
    with cgroup_of(size) as (words, _), host, contextlib.ExitStack() as stack:
        keeper = host.start_keeper(*words, before="import time")
        engines = [stack.enter_context(Borrower(host, str(n))) for n in range(8)]
        for engine in engines:  # Each holds on to all that it gets, as a slow step would.
            for part in range(8):
                engine.connection.request(
                    p.Reserve([p.Span(keys_of(part, 64), Reach.ANY, 0, 0, b"")])
                )
        time.sleep(2)
        status = host.status()
        assert is_running(keeper) and status.ram_mapped_bytes <= size // 2
        assert bool(status.ram_mapped_bytes > 128 * MIB) == saves
        assert (
            saves or status.tiers["disk"].problem == NO_BUFFER or status.ram_mapped_bytes < 8 * MIB
        )
        assert host.json("config", "get", "ram")["bytes"] == 0
        doctor = host.run("doctor", "--quick").stdout
        assert "0 B of" in doctor and "since memory is short" in doctor
        keeper.kill()


def test_files_on_tmpfs_come_out_of_the_ram_budget(host, tmp_path):
    folder = f"/dev/shm/test-{os.getpid()}-cache"
    host.home.write_setting("cache_dir", folder)
    host.home.write_setting("disk_cap", "2GB")
    with contextlib.ExitStack() as stack:
        words, _ = stack.enter_context(cgroup_of(3 * GIB // 2))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(host)
        keeper = host.start_keeper(*words)
        with Borrower(host) as engine:
            for number in range(100):  # 1.6 GiB.
                engine.store(keys := keys_of(number, 64))
                status = host.settle()
                assert status.ram_mapped_bytes + status.tiers["disk"].held_bytes <= GIB // 2
        assert is_running(keeper) and status.tiers["disk"].held_bytes > 100 * MIB
        shown = host.json("config")["settings"]
        limits = [host.status().tiers[tier].limit_bytes for tier in ("ram", "disk")]
        assert [shown[key]["bytes"] for key in ("ram", "disk_cap")] == pytest.approx(
            limits, rel=0.1
        )
        host.shut_down()
        host.start_keeper(*words)
        with Borrower(host) as engine:
            time.sleep(1)
            assert engine.loads_right(keys), "its own files are no pressure on the next keeper"
