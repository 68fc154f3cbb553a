"""The disk tier's rules, on a real keeper."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import time

import pytest

from pendra_vllm.ipc import protocol as p
from pendra_vllm.keeper.cache.leases import WAIT_SECONDS
from pendra_vllm.rules.privacy import Reach
from pendra_vllm.rules.units import MIB
from pendra_vllm.tiers.disk.folder import SUBFOLDER

from ..support.borrower import BLOCK, Borrower, keys_of
from ..support.host import Host, eventually


def saved_after_restart(host, *prompts, model="a"):
    host.shut_down()
    host.start_keeper()
    with Borrower(host, model) as engine:
        return [engine.tiers(keys) for keys in prompts]


def test_writes_keep_within_the_days_budget_across_a_restart(host):
    host.home.write_setting("disk_writes", "20MiB a day")
    prompts = [keys_of(number, 24) for number in range(6)]
    host.start_keeper()
    with Borrower(host) as engine:
        for keys in prompts[:5]:
            engine.store(keys)
            host.settle()
        status = host.settle()
        assert status.skipped_stores["disk"] == {
            "write_budget": 120 - status.disk_written_bytes // BLOCK
        }
        assert status.disk_written_bytes < 15 * MIB, "some is kept for what proves its worth"
        for keys in prompts[1:5] * 3:  # Each goes on for three more turns.
            engine.use(keys[:-1] + keys_of(time.time(), 30), reused=23, worked=True)
        assert 19 * MIB < host.settle().disk_written_bytes <= 20 * MIB
    found = saved_after_restart(host, *prompts)
    assert found[0] == "d" * 24
    assert [tiers.rstrip(".").strip("d") for tiers in found] == [""] * 6, "heads before tails"
    with Borrower(host) as engine:
        engine.store(prompts[5])
        assert host.settle().disk_written_bytes == 0


def test_an_ended_requests_blocks_are_written_without_waiting_for_more(host):
    host.start_keeper(
        before="import pendra_vllm.keeper.cache.write_behind as w\nw.GATHER_SECONDS = 1e6"
    )
    with Borrower(host) as engine:
        engine.store_after_the_end(keys_of("ended", 100))  # In two leases.
        eventually(lambda: host.status().disk_written_bytes >= 100 * BLOCK)
    assert len(host.files()) == 1


def test_a_prompt_longer_than_the_cap_keeps_its_head(host):
    host.home.write_setting("disk_cap", "16MiB")
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys := keys_of("long", 200))
        assert host.settle().skipped_stores["disk"]["too_long"] > 136
    (tiers,) = saved_after_restart(host, keys)
    assert tiers.startswith("d" * 48)
    assert tiers.lstrip("d").strip(".") == ""


def test_the_order_of_use_survives_a_restart(host):
    old, new = keys_of("old", 32), keys_of("new", 32)
    host.start_keeper()
    with Borrower(host) as engine:
        for keys in (old, new):
            engine.store(keys)
            host.settle()
        engine.use(old)  # As a hit in the pool.
    host.shut_down()
    host.home.write_setting("disk_cap", "12MiB")
    host.start_keeper()
    eventually(lambda: host.status().evictions["disk"])
    assert saved_after_restart(host, old, new) == ["d" * 32, "." * 32]


def test_a_copy_served_from_memory_leaves_the_disk_until_real_work_is_done(host):
    host.home.write_setting("ttl", "2s")
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys := keys_of("busy", 8))
        written = host.settle().disk_written_bytes
        eventually(lambda: engine.use(keys) or not host.files())
        engine.use(keys)
        assert host.settle().disk_written_bytes == written
        assert engine.tiers(keys) == "r" * 8
        engine.use(keys, worked=True)
        assert host.settle().disk_written_bytes == 2 * written


@pytest.fixture
def small_drive(tmp_path):
    """1.1 GB, so that little more than the 1 GB that is kept free is left."""
    (drive := tmp_path / "drive").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1100000000", "none", drive]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield drive
    subprocess.run(["umount", "--lazy", drive], check=True)


def test_it_shrinks_when_something_else_fills_the_drive(host, small_drive):
    host.home.write_setting("cache_dir", str(small_drive))
    host.start_keeper()
    with Borrower(host) as engine:
        prompts = [keys_of(number, 32) for number in range(8)]
        for keys in prompts:
            engine.store(keys)
            host.settle()
        assert host.status().tiers["disk"].held_bytes > 64 * MIB
        with (small_drive / "another program's").open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, 80 * 10**6)
        eventually(lambda: shutil.disk_usage(small_drive).free >= 10**9)
        assert 0 < host.status().tiers["disk"].limit_bytes < 21 * 10**6
    assert saved_after_restart(host, prompts[0], prompts[-1]) == ["." * 32, "d" * 32]


def test_an_automatic_cap_under_8_gb_leaves_the_tier_off_and_says_why(host, small_drive):
    host.home.write_setting("cache_dir", str(small_drive))
    host.home.write_setting("disk_cap", "0")
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys := keys_of("small", 4))
        assert engine.tiers(keys) == "rrrr"
        assert "under 8 GB" in host.run("status").stdout
    assert not list(small_drive.iterdir())


def test_a_second_keeper_on_one_folder_waits_its_turn(host, tmp_path):
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys := keys_of("first", 4))
        host.settle()
    with Host(tmp_path / "second") as second:
        second.start_keeper(PENDRA_KV_CACHE_DIR=str(host.cache_dir))
        with Borrower(second) as engine:
            assert "another keeper is using it" in second.status().tiers["disk"].problem
            assert engine.tiers(keys) == "...."
            host.shut_down()
            eventually(lambda: engine.tiers(keys) == "dddd")
            assert engine.loads_right(keys)


def test_a_new_cache_folder_applies_live_and_the_old_one_is_emptied(host, tmp_path):
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys_of("before", 4))
        host.settle()
        host.run("config", "set", "cache_dir", tmp_path / "fast")
        eventually(lambda: not host.files())
        engine.store(keys := keys_of("after", 4))
        host.settle()
    assert not host.files()
    assert saved_after_restart(host, keys) == ["dddd"]


def test_it_recovers_when_its_folder_is_removed(host):
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys_of("before", 4))
        host.settle()
        shutil.rmtree(host.cache_dir)
        eventually(lambda: host.status().tiers["disk"].held_bytes == 0 and host.cache_dir.exists())
        engine.store(keys := keys_of("after", 4))
    assert saved_after_restart(host, keys) == ["dddd"]


def test_a_file_deleted_just_before_its_eviction_is_no_error_and_can_be_saved_again(host):
    host.home.write_setting("disk_cap", "16MiB")
    host.home.write_setting("ram", "off")
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys := keys_of("deleted", 8))
        host.settle()
        time.sleep(1.5)  # Past the stamping of its last use, which would notice the loss first.
        (path,) = host.files()
        path.unlink()
        for number in range(8):
            engine.store(keys_of(number, 8))
            host.settle()
        assert engine.tiers(keys) == "." * 8
        engine.store(keys)
        status = host.settle()
        assert engine.loads_right(keys)
        assert (status.evictions["disk"].keys(), any(status.disk_errors.values())) == ({"full"}, 0)
        assert status.tiers["disk"].held_bytes > 12 * MIB, "its room came free"


def test_a_damaged_prompt_is_stored_afresh_while_a_read_of_it_still_hangs(host):
    keys = keys_of("damaged", 4)
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys)
    assert saved_after_restart(host, keys) == ["dddd"]
    (path,) = host.files()
    path.unlink()
    os.mkfifo(path)
    with Borrower(host) as engine:
        _, stuck = engine.connection.request(p.Fetch(keys, Reach.ANY))
        time.sleep(0.5)
        engine.connection.notify(p.Invalidate(keys))
        engine.store(keys)
        assert (engine.tiers(keys), engine.loads_right(keys)) == ("rrrr", True)
        assert isinstance(stuck.result(WAIT_SECONDS + 5), p.Refused)
        assert host.settle().tiers["disk"].held_bytes > 4 * BLOCK, "the fresh copy stays"
    host.keeper().kill()


def test_reads_that_run_late_cost_no_file_and_nobody_queues_behind_them(host):
    prompts = [keys_of(number, 2) for number in range(10)]
    host.start_keeper()
    with Borrower(host) as engine:
        for keys in prompts:
            engine.store(keys)
    assert saved_after_restart(host, *prompts) == ["dd"] * 10
    files = host.files()
    with contextlib.ExitStack() as holds, Borrower(host) as engine:
        holds.callback(signal.signal, signal.SIGIO, signal.signal(signal.SIGIO, signal.SIG_IGN))
        with contextlib.ExitStack() as slow:
            for path in files:  # Opening a leased file blocks until its holder lets go.
                fcntl.fcntl(slow.enter_context(path.open("r+b")), fcntl.F_SETLEASE, fcntl.F_WRLCK)
            answers = [
                engine.connection.request(p.Fetch(keys, Reach.ANY))[1] for keys in prompts[:9]
            ]
            assert {type(answer.result(WAIT_SECONDS + 5)) for answer in answers} == {p.Refused}
            assert (engine.tiers(prompts[9]), engine.loads_right(prompts[9])) == ("..", False)
            assert "far behind" in host.status().tiers["disk"].problem
        eventually(lambda: [engine.tiers(keys) for keys in prompts] == ["dd"] * 10)
        assert all(map(engine.loads_right, prompts))
    assert host.files() == files


def test_a_store_outwaits_the_long_step_that_holds_the_buffer(host):
    host.home.write_setting("ram", "off")
    host.start_keeper()
    with Borrower(host) as engine:
        first, answer = engine.connection.request(
            p.Reserve([p.Span(keys_of("step", 512), Reach.ANY, 0, 0, b"")])
        )
        assert isinstance(answer.result(5), p.Granted)
        _, waiting = engine.connection.request(
            p.Reserve([p.Span(keys_of("next step", 8), Reach.ANY, 0, 512, b"")])
        )
        time.sleep(WAIT_SECONDS + 0.5)
        engine.connection.notify(p.Release(first, True))
        assert isinstance(waiting.result(20), p.Granted)


def test_a_later_format_and_unfinished_files_are_reclaimed(host):
    store = host.cache_dir / SUBFOLDER
    for name in ("v2/bin/1.kv", "v1/bin/1.new", "../beside.kv"):
        (store / name).parent.mkdir(parents=True, exist_ok=True)
        (store / name).write_text("left over")
    host.start_keeper()
    assert [path.name for path in host.files()] == ["beside.kv"]


def test_an_engine_in_another_mode_deletes_only_its_own_models_copies(host):
    host.start_keeper()
    keys = keys_of("same prompt", 4)
    for model in "ab":
        with Borrower(host, model) as engine:
            engine.store(keys)
            host.settle()
    time.sleep(0.2)
    with Borrower(host, "a", {"PENDRA_KV_CACHE": "memory"}) as engine:
        eventually(lambda: len(host.files()) == 1)
        assert engine.tiers(keys) == "rrrr"
    assert saved_after_restart(host, keys, model="b") == ["dddd"]


def test_the_cap_holds_over_restarts_and_folders_stay_small(host):
    host.home.write_setting("disk_cap", "48MiB")
    for start in range(2):
        keeper = host.start_keeper()
        with Borrower(host) as engine:
            for number in range(3 * 48 * MIB // BLOCK):
                engine.store(keys_of((start, number), 1))
            assert host.settle().disk_written_bytes >= 3 * 48 * MIB
            sizes = [path.stat().st_blocks * 512 for path in host.cache_dir.rglob("*")]
            assert 40 * MIB < sum(sizes) <= 48 * MIB
            assert max(len(names) for _, _, names in os.walk(host.cache_dir)) <= 128
        keeper.kill()
        eventually(lambda: host.status() is None)
