"""Disk format 2: what only the disk does with a key, and when it packs."""

import errno
import itertools
import os
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest

from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.rules.units import KIB, PAGE
from pendra_vllm.tiers.base import Erasure
from pendra_vllm.tiers.codec import Damaged, Key, Packing
from pendra_vllm.tiers.disk import runfile

from ..support.borrower import keys_of
from .rigs import DiskRig
from .test_contract import held, read, write

KEY = Key(b"k" * 32)
LAYOUT = SlotLayout("namespace", "weights", "model", (768 * KIB, PAGE))


def bf16(size):
    values = np.random.default_rng().normal(size=size // 2).astype("<f4").view("<u2")[1::2]
    return memoryview(values.tobytes())


def reread(path, key, shard, first, count):
    size = path.stat().st_size
    with path.open("rb") as file:
        header, encoding = runfile.read_header(file.fileno(), size, key)
    slots = [memoryview(bytearray(header.layout.slot_bytes[shard])) for _ in range(count)]
    runfile.read_encoded(path, header, encoding, size, shard, first, slots)
    return slots


@pytest.mark.parametrize(("key", "packs"), [(KEY, False), (KEY, True), (None, True)])
def test_any_stretch_of_an_encoded_file_comes_back(tmp_path, key, packs):
    path, keys = tmp_path / "1.kv", tuple(keys_of("a", 7))
    shards = [[bf16(size) for _ in keys] for size in LAYOUT.slot_bytes]
    *_, size = runfile.write_encoded(path, LAYOUT, b"", keys, shards, key, packs)
    most = runfile.file_size(LAYOUT, b"", keys, encoded=True)
    assert path.stat().st_size == size and (size < 0.75 * most if packs else size == most)
    for shard, (first, count) in itertools.product((0, 1), [(0, 7), (1, 5), (6, 1)]):
        assert reread(path, key, shard, first, count) == shards[shard][first : first + count]


def test_a_changed_file_is_damaged_and_only_another_key_is_locked(tmp_path):
    layout, keys = SlotLayout("namespace", "weights", "model", (PAGE,)), tuple(keys_of("a", 2))
    shards, paths = [[bf16(PAGE), bf16(PAGE)]], [tmp_path / "1.kv", tmp_path / "2.kv"]
    for path in paths:
        runfile.write_encoded(path, layout, b"", keys, shards, KEY, False)
    good, twin = (each.read_bytes() for each in paths)
    for key in (None, Key(b"o" * 32)):
        with pytest.raises(runfile.Locked):
            reread(path, key, 0, 0, 2)
    places = [*range(200), PAGE - 1, PAGE, 2 * PAGE + 15, 3 * PAGE + 31]
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in places]
    for content in [*flipped, good[:-PAGE], good + bytes(PAGE), good[:PAGE] + twin[PAGE:]]:
        path.write_bytes(content)
        with pytest.raises(Damaged):
            reread(path, KEY, 0, 0, 2)


@pytest.fixture
def rig(tmp_path):
    (tmp_path / "key").write_text("k" * 32)
    yield (rig := DiskRig(tmp_path, cap="1MiB"))
    rig.close()


def set_a_key(rig, tmp_path):
    rig.key_file = tmp_path / "key"
    folders = rig.store.folders
    rig.until(lambda: folders.is_scanned and folders.serving[0][1].folder.key)
    return folders.serving[0][1]


def test_what_is_written_plain_to_a_drive_measured_as_quick_comes_back(rig, tmp_path):
    rig.store.folders.current[0].reader.drive_rate.record(10**15, rig.now() - 1)
    write(rig, "plain")
    ((run, _),) = rig.store.recent("namespace")
    assert (run.encoding, run.size) == (None, next(tmp_path.rglob(run.name)).stat().st_size)
    assert read(rig, keys_of("plain", 4)).is_right()


@pytest.mark.parametrize(("code", "is_charged"), [(errno.EROFS, False), (errno.ENOSPC, True)])
def test_a_failed_write_spends_the_budget_only_if_it_may_have_worn_the_drive(
    tmp_path, code, is_charged
):
    with (
        closing(DiskRig(tmp_path, writes="100MiB")) as rig,
        patch.object(runfile, "write_run", side_effect=OSError(code, os.strerror(code))) as failing,
    ):
        write(rig, "failed")
        spent = rig.store.folders.current[0].writer.budget.spent
    assert (failing.call_count, spent > 0) == (1, is_charged)


def test_only_a_drive_measured_as_slow_is_packed_and_a_key_refuses_what_had_none(rig, tmp_path):
    with patch.object(Packing, "pays", lambda *_: True):
        write(rig, "unmeasured")
        rig.store.folders.current[0].reader.drive_rate.record(1000, rig.now() - 1)
        write(rig, "packed")
    runs = [run for run, _ in rig.store.recent("namespace")]
    assert [(bool(run.encoding), run.size < 64 * KIB) for run in runs] == [
        (True,) * 2,
        (False,) * 2,
    ]
    assert read(rig, keys_of("packed", 4)).is_right()
    set_a_key(rig, tmp_path)
    assert (held(rig, "unmeasured"), held(rig, "packed")) == (4, 0)
    assert len(list(tmp_path.rglob(runs[0].name))) == 0


def test_a_full_folder_is_encrypted_within_its_cap_and_keeps_its_order_and_times(rig, tmp_path):
    def listed():
        return [(run.keys, run.read_at) for run, _ in rig.store.recent("namespace")]

    def is_done():
        assert index.room >= 0
        return not (index.plain or index.busy)

    def files():
        return list(tmp_path.rglob("*.kv"))

    for number in range(20):
        write(rig, number)
    rig.store.folders.stop_encrypting()
    index, newest = set_a_key(rig, tmp_path), max(map(os.path.getmtime, files()))
    before, rig.store.folders.may_encrypt = listed(), True
    rig.ahead += 100
    rig.until(is_done, speed=0.05)
    after = listed()
    assert after == before[: len(after)] and len(after) >= len(before) - 2
    assert max(map(os.path.getmtime, files())) == pytest.approx(newest, abs=1)
    assert not any(keys[0] in rig.at_rest() for keys, _ in before)
    assert all(read(rig, keys).is_right() for keys, _ in after)


def test_an_erasure_takes_a_file_that_is_being_encrypted(rig, tmp_path):
    write(rig, "a")
    rig.store.folders.stop_encrypting()
    index = set_a_key(rig, tmp_path)
    with rig.hanging():
        rig.store.folders.may_encrypt = True
        rig.until(lambda: index.encrypting)
        rig.store.erase(erasure := Erasure(lambda *_: True, "cleared", True))
    rig.until(lambda: erasure.problems is not None)
    assert (erasure.problems, rig.at_rest(), index.size) == ([], b"", 0)
