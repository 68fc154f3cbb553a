"""When `clear` exits 0, the copies are gone. And they expire, whoever is still running."""

import json
import os
import pty
import shutil
import subprocess
import time

import pytest

from pendra_vllm.admin.clear import clear
from pendra_vllm.ipc.client import KeeperClient
from pendra_vllm.ipc.connection import start_keeper
from pendra_vllm.ipc.home import locked
from pendra_vllm.ipc.protocol import Clear
from pendra_vllm.keeper.service import LINGER_SECONDS

from ..support.borrower import BLOCK, Borrower, keys_of
from ..support.hangs import hung_writes
from ..support.host import eventually, is_running

# While the file `fault` is in the home, the call that it names fails for one bin.
FAULTY_SCAN = """
import errno, os
from pendra_vllm.tiers.disk import folder
def failing(name, real):
    def call(*args):
        fault = os.environ["PENDRA_VLLM_HOME"] + "/fault"
        if os.path.exists(fault) and open(fault).read() == name:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*args)
    return call
for name in ("list_bins", "scan_bin", "_describe"):
    setattr(folder.Folder, name, failing(name, getattr(folder.Folder, name)))
"""


def saved_in(folder):
    return list(folder.rglob("*.kv"))


def save(host, model="a", salt=None, **variables):
    with Borrower(host, model, variables) as engine:
        engine.store(keys_of(salt, 4), salt=salt)
        host.settle()


def self_started(host):
    start_keeper(host.home)
    return host.keeper()


@pytest.mark.parametrize("with_keeper", [False, True])
@pytest.mark.parametrize("words", ["clear", "config set mode memory"])
def test_a_folder_that_only_an_engine_named_is_erased(host, tmp_path, words, with_keeper):
    self_started(host)
    save(host, PENDRA_KV_CACHE_DIR=str(folder := tmp_path / "engine's own"))
    host.stop_keeper()
    assert saved_in(folder) and str(folder) in host.run("status").stdout
    if with_keeper:
        host.start_keeper()
    assert str(folder) in host.run(*words.split()).stdout
    eventually(lambda: not saved_in(folder), 5 * (words != "clear"))


def test_a_home_that_does_not_exist_is_named(host, tmp_path):
    done = host.run("clear", check=False, PENDRA_VLLM_HOME=str(tmp_path / "mistyped"))
    assert (done.returncode, "PENDRA_VLLM_HOME" in done.stderr) == (1, True)
    assert not (tmp_path / "mistyped").exists()


def test_files_copied_in_under_a_running_keeper_are_erased(host, tmp_path):
    host.start_keeper()
    for salt in ("acme", "other"):
        save(host, salt=salt)
    shutil.copytree(host.cache_dir, tmp_path / "backup")
    host.run("clear")
    shutil.copytree(tmp_path / "backup", host.cache_dir, dirs_exist_ok=True)
    assert host.json("clear", "--salt", "acme")["disk_bytes"] // BLOCK == 4
    assert len(host.files()) == 1
    with Borrower(host) as engine:
        assert [engine.tiers(keys_of(salt, 4)) for salt in ("acme", "other")] == ["....", "dddd"]


@pytest.mark.parametrize("pattern", ["kv-state/*.sock", "kv-state/*.lock", "kv-state/*"])
def test_a_keeper_makes_its_socket_and_lock_again(host, pattern):
    keeper = host.start_keeper()
    save(host)
    for path in set(host.home.path.glob(pattern)) - {host.home.log_file}:
        path.unlink()
    erased = host.json("clear")
    assert (erased["ram_bytes"], erased["problems"], host.files()) == (4 * BLOCK, [], {})
    assert "already running" in host.run("keeper", check=False).stderr
    assert host.keeper() == keeper


@pytest.mark.parametrize("call", ["list_bins", "scan_bin", "_describe"])
def test_what_a_scan_cannot_read_is_shown_and_kept_and_tried_again(host, call):
    host.start_keeper()
    save(host, salt="acme")
    host.shut_down()
    (fault := host.home.path / "fault").write_text(call)
    host.start_keeper(before=FAULTY_SCAN)
    assert "Cache files can't be read (1): Input/output error" in host.run("status").stdout
    done = host.run("clear", "--salt", "other", check=False)
    assert (done.returncode, "can't be read" in done.stderr, len(host.files())) == (1, True, 1)
    fault.unlink()
    eventually(
        lambda: host.status().tiers["disk"].held_bytes and not host.status().unreadable_files
    )
    host.run("clear", "--salt", "acme")
    assert not host.files()


def test_clear_names_a_hung_write_and_exits_1(host):
    host.start_keeper(before="from pendra_vllm.tiers.disk import store; store.ERASE_SECONDS = 1")
    with Borrower(host) as engine, hung_writes(host, lambda: engine.store(keys_of("first", 1))):
        engine.store(keys_of("hangs", 4))
        done = host.run("clear", check=False)
        assert (done.returncode, "a write to the drive hangs" in done.stderr) == (1, True)
        assert engine.tiers(keys_of("hangs", 4)) == "...."


def test_clear_names_an_engine_that_has_no_keeper(host):
    client = KeeperClient(host.home, {"PENDRA_KV_KEEPER": "external"}, "scheduler", "alone")
    try:
        eventually(host.home.running_engines)
        done = host.run("clear", check=False)
        assert (done.returncode, f"pid {os.getpid()} has no keeper" in done.stderr) == (1, True)
    finally:
        client.close()
    assert "There were no copies" in host.run("clear").stdout


def test_the_keeper_stays_until_the_files_of_every_folder_have_expired(host, tmp_path):
    keeper = self_started(host)
    save(host, PENDRA_KV_RAM="off", PENDRA_KV_CACHE_DIR=str(earlier := tmp_path / "earlier"))
    eventually(lambda: not host.status().engines)
    save(host, PENDRA_KV_RAM="off", PENDRA_KV_TTL=f"{LINGER_SECONDS + 2}s")
    assert saved_in(earlier) and host.files()
    eventually(lambda: not is_running(keeper), 30)
    assert not saved_in(earlier) and not host.files()


def test_a_mode_written_by_hand_with_no_keeper_takes_every_models_files(host):
    self_started(host)
    save(host, "a")
    host.stop_keeper()
    host.home.settings_file.write_text("mode = memory\n")
    self_started(host)
    with Borrower(host, "b"):
        eventually(lambda: not host.files())
    assert "Deleting the disk copies of 'a'" in host.home.log_file.read_text()


def test_a_new_keeper_expires_nothing_before_its_engine_has_named_the_ttl(host):
    self_started(host)
    save(host)
    host.stop_keeper()
    for path in host.files():
        os.utime(path, (time.time() - 2 * 86_400,) * 2)
    self_started(host)
    eventually(lambda: host.status().tiers["disk"].held_bytes)
    time.sleep(0.5)
    with Borrower(host, variables={"PENDRA_KV_TTL": "168h"}) as engine:
        assert engine.tiers(keys_of(None, 4)) == "dddd"


def test_a_new_keeper_deletes_no_files_of_an_engine_that_has_yet_to_return(host):
    host.home.write_setting("mode", "memory")
    self_started(host)
    save(host, PENDRA_KV_CACHE="memory+nvme")
    host.stop_keeper()
    with locked(host.home.engine_file("a")):  # As a running engine holds it.
        self_started(host)
        with Borrower(host, "b"):
            time.sleep(0.5)
            with Borrower(host, variables={"PENDRA_KV_CACHE": "memory+nvme"}) as engine:
                eventually(lambda: engine.tiers(keys_of(None, 4)) == "dddd", 3)


@pytest.mark.parametrize("words", ["ttl 1s", "disk_cap 100KB", "mode off"])
def test_with_no_keeper_a_change_deletes_what_it_says(host, words):
    host.start_keeper()
    save(host)
    host.shut_down()
    if words == "mode off":
        host.home.write_setting("mode", "memory")
    for path in host.files():
        os.utime(path, (time.time() - 5,) * 2)
    assert "This deletes copies" in host.run("config", "set", *words.split()).stdout
    assert not host.files()


@pytest.mark.parametrize(
    ("file", "change"), [("disk_cap 100KB", "ttl 1h"), ("ttl 1s", "disk_cap 1500KB")]
)
def test_with_no_keeper_a_change_applies_no_other_setting(host, file, change):
    """An engine's variables may override that one."""
    host.start_keeper()
    for salt in "ab":
        save(host, salt=salt)
    host.shut_down()
    host.home.write_setting(*file.split())
    for path, age in zip(host.files(), (5, 7200), strict=True):
        os.utime(path, (time.time() - age,) * 2)
    host.run("config", "set", *change.split())
    assert len(host.files()) == 1


def test_with_no_keeper_clear_counts_each_file_once_on_a_slow_drive_too(host, monkeypatch):
    monkeypatch.setattr("pendra_vllm.tiers.disk.index.SLICE", 1)
    monkeypatch.setattr("pendra_vllm.tiers.disk.folders.CHORES_SECONDS", 0)
    host.start_keeper()
    for salt in "abc":
        save(host, salt=salt)
    held = host.status().tiers["disk"].held_bytes
    host.shut_down()
    erased = clear(host.home, Clear(thorough=True))
    assert (erased.disk_bytes, erased.problems, host.files()) == (held, [], {})


@pytest.mark.parametrize("with_keeper", [False, True])
def test_clear_names_a_folder_whose_drive_is_not_mounted(host, tmp_path, with_keeper):
    record = host.home.folder_record(folder := tmp_path / "mnt" / "kv")
    record.write_text(json.dumps([str(folder), str(folder.parent)]))
    if with_keeper:
        host.start_keeper(PENDRA_KV_CACHE_DIR=str(folder))
    done = host.run("clear", check=False)
    assert (done.returncode, f"{folder.parent} isn't mounted" in done.stderr) == (1, True)
    assert not folder.exists()
    record.unlink()
    host.run("clear")


def test_a_change_says_what_it_deletes_and_asks_at_a_terminal(host, tmp_path):
    def at_a_terminal(typed, *words):
        ours, theirs = pty.openpty()
        os.write(ours, typed)
        command = [host.programs / "pendra-vllm", "config", "set", *words]
        with open(ours), open(theirs) as terminal:
            options = {"stdin": terminal, "capture_output": True, "text": True, "timeout": 30}
            return subprocess.run(command, env=host.env, **options)

    host.start_keeper()
    save(host)
    for words in (["mode", "off"], ["disk_cap", "100KB"], ["cache_dir", str(tmp_path)]):
        done = at_a_terminal(b"n\n", *words)
        assert (done.returncode, f"on disk, in {host.cache_dir}" in done.stdout) == (1, True)
    assert "about 1 MiB in RAM" in at_a_terminal(b"n\n", "ram", "off").stdout
    assert host.home.read_file() == {"disk_cap": "4GB"} and host.files()
    assert "deletes" not in at_a_terminal(b"", "ttl", "48h").stdout
    assert "1 MiB on disk" in at_a_terminal(b"", "mode", "memory", "--yes").stdout
    assert "1 MiB in RAM" in at_a_terminal(b"y\n", "mode", "off").stdout
    eventually(lambda: not host.files() and not host.status().tiers["ram"].held_bytes)
