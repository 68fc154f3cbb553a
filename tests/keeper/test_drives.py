"""Several drives in `cache_dir`, on a real keeper."""

import json

import pytest

from pendra_vllm.admin import offline
from pendra_vllm.console.meters import meters
from pendra_vllm.ipc.protocol import Fetch
from pendra_vllm.rules.privacy import Reach
from pendra_vllm.rules.units import MIB

from ..support.borrower import Borrower, keys_of
from ..support.host import eventually
from .test_key_file import change

# Each folder passes for a drive, which hangs while it has a file named so.
OWN_DRIVES = """
import dataclasses, time
from pendra_vllm import host
from pendra_vllm.tiers.disk import reader, writer
from pendra_vllm.tiers.disk.folder import Folder
host.read_drive = lambda x, real=host.read_drive: dataclasses.replace(real(x), device=hash(x))
reader.READ_SECONDS = writer.WRITE_SECONDS = 1.5
def hanging(real):
    def call(folder, *args):
        while (folder.root.parent / "hung").exists():
            time.sleep(0.02)
        return real(folder, *args)
    return call
Folder.read, Folder.write = hanging(Folder.read), hanging(Folder.write)
"""


@pytest.fixture
def folders(host, tmp_path):
    host.home.write_setting("ram", "off")
    host.home.write_setting("cache_dir", str(tmp_path / "one"))
    return tmp_path / "one", tmp_path / "two"


def counts(folders):
    return [len(list(folder.rglob("*.kv"))) for folder in folders]


def save(host, engine, name, count=4):
    engine.store(keys := keys_of(name, count))
    host.settle()
    return keys


def test_a_drive_is_added_shares_the_work_and_is_taken_out(host, folders):
    host.home.write_setting("disk_cap", "64MiB")
    host.home.write_setting("disk_writes", "1GiB")
    host.start_keeper(before=OWN_DRIVES)
    with Borrower(host) as engine:
        first = save(host, engine, "first")
        assert change(host, "cache_dir", f"{folders[0]}, {folders[1]}") == ""
        eventually(lambda: host.status().tiers["disk"].limit_bytes == 128 * MIB)
        long = save(host, engine, "long", 320)  # More than either holds.
        assert min(counts(folders)) >= 2 and not host.status().skipped_stores["disk"]
    status = host.json("status")
    assert status["cache_dir"] == f"{folders[0]},{folders[1]}"
    assert [drive["limit_bytes"] for drive in status["drives"]] == [64 * MIB] * 2
    host.shut_down()
    record = json.loads((host.home.state / "disk-writes.json").read_text())
    assert all(16 * MIB < record[str(folder)][0] < 64 * MIB for folder in folders)
    assert all(drive.held_bytes for drive in offline.without_keeper(host.home).drives)
    assert f"Cache folder {folders[1]} holds" in host.run("status").stdout

    host.start_keeper(before=OWN_DRIVES)
    with Borrower(host) as engine:
        assert engine.tiers(first + long) == "d" * 324 and engine.loads_right(long)
        staying, asked = counts(folders)[1], change(host, "cache_dir", folders[1])
        assert str(folders[0]) in asked and str(folders[1]) not in asked
        eventually(lambda: counts(folders) == [0, staying])


def test_a_drive_that_fails_costs_only_its_own_copies(host, folders):
    def the_other_goes_on(name, files):
        eventually(lambda: all(engine.tiers(keys) == "...." for keys in prompts[::2]))
        assert all(engine.loads_right(keys) for keys in prompts[1::2])
        for number in range(4):
            save(host, engine, (name, number))
        status = eventually(lambda: (s := host.status()).drives[0].problem and s)
        assert counts(folders)[1] == files and not status.drives[1].problem
        assert str(folders[0]) in status.tiers["disk"].problem
        assert any(status.drives[0].problem in meter.note for meter in meters(status))

    def it_comes_back():
        eventually(lambda: all(engine.tiers(keys) == "dddd" for keys in prompts[::2]))

    host.home.write_setting("cache_dir", ",".join(map(str, folders)))
    host.start_keeper(before=OWN_DRIVES)
    with Borrower(host) as engine:
        prompts = [save(host, engine, number) for number in range(20)]
    assert counts(folders) == [10, 10]
    host.shut_down()
    host.start_keeper(before=OWN_DRIVES)
    with Borrower(host) as engine:
        (folders[0] / "hung").touch()
        for keys in prompts[::2]:  # More reads than a drive has threads.
            engine.connection.request(Fetch(keys, Reach.ANY))
        the_other_goes_on("hung", 14)
        (folders[0] / "hung").unlink()
        it_comes_back()
    host.shut_down()
    host.start_keeper(before=OWN_DRIVES)
    with Borrower(host) as engine:
        host.home.folder_record(folders[0]).write_text(json.dumps([str(folders[0])] * 2))
        away = folders[0].rename(folders[0].with_name("away"))
        the_other_goes_on("unmounted", 18)
        away.rename(folders[0])
        it_comes_back()


def test_folders_on_one_drive_share_its_cap_and_lose_nothing(host, folders, tmp_path):
    (tmp_path / "link").symlink_to(folders[0])
    host.start_keeper()
    with Borrower(host) as engine:
        keys = save(host, engine, "first")
        named = [folders[1], folders[0], tmp_path / "link", folders[0]]
        assert change(host, "cache_dir", ",".join(map(str, named))) == ""
        eventually(lambda: (s := host.status()).indexed and len(s.drives) == 2)
        save(host, engine, "second")
        assert host.status().tiers["disk"].limit_bytes == 4 * 10**9
        assert counts(folders) == [2, 0] and engine.loads_right(keys)
