"""Saved copies are found by these digests. A change here makes every user's cache a miss."""

import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import xxhash

from pendra_vllm.engine.identity import digests
from pendra_vllm.engine.identity.digests import Stamp, digest_files
from pendra_vllm.ipc.home import Home, locked
from pendra_vllm.rules.keys import block_keys_of, digest_of, salt_digest

from ..support.host import eventually

PINNED = "f87765f861f04ad6b166cfb2fb13738a"


def test_the_digest_of_facts_is_pinned_whatever_their_order():
    pinned = "d6a0005ade09ed6335e0f5c8ca75b9f7"
    assert digest_of({"a": [1, 2.5, None], "b": {"x": True, "y": "\u00e9"}}) == pinned
    assert digest_of({"b": {"y": "\u00e9", "x": True}, "a": (1, 2.5, None)}) == pinned


def test_salt_digests_are_pinned():
    assert salt_digest("abc").hex() == "ba7816bf8f01cfea414140de5dae2223"  # SHA-256's test vector.
    assert salt_digest(None) == salt_digest("") == b""
    assert salt_digest("\ud800") != salt_digest("\ud801")  # JSON can carry half a pair.


def test_copy_keys_are_pinned():
    keys = [bytes(range(length)) + (258).to_bytes(4) for length in (32, 16)]
    assert [key.hex() for key in block_keys_of(keys)] == [
        "0c0d0e0f101112131415161718191a1b1c1d1e1f00000102",
        "000102030405060708090a0b0c0d0e0f00000102",
    ]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -math.inf)  # As if written long ago.
    (folder := tmp_path / "model").mkdir()
    (folder / "a.safetensors").write_bytes(bytes(range(256)) * 20_000)  # More than one read.
    (folder / "b.safetensors").write_bytes(b"weights")
    return folder


@pytest.fixture
def hashed(monkeypatch):
    stamps, original = [], digests._hash_file
    monkeypatch.setattr(digests, "_hash_file", lambda s: stamps.append(s) or original(s))
    return stamps


def digest(folder):
    return digest_files(map(Stamp.of, sorted(folder.iterdir())), Home(folder.parent / "home"))


def change_last_byte(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # Its clock ticks coarsely.
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_digest_of_files_is_pinned_wherever_their_folder_is(model):
    assert digest(model) == PINNED
    assert digest(model.rename(model.with_name("moved"))) == PINNED


def test_one_changed_byte_changes_it_though_size_and_mtime_dont(model):
    before = digest(model)
    change_last_byte(model / "a.safetensors")
    assert digest(model) != before


def test_a_remembered_file_is_not_hashed_again(model, hashed):
    assert digest(model) == digest(model)
    assert len(hashed) == 2


def test_a_fresh_file_is_not_remembered(model, hashed, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_SECONDS", math.inf)
    assert digest(model) == digest(model)
    assert len(hashed) == 4


def test_a_record_cut_short_is_not_trusted(model, hashed):
    before = digest(model)
    for record in (Home(model.parent / "home").state / "weights").iterdir():
        os.truncate(record, 10)
    assert digest(model) == before
    assert len(hashed) == 4


def test_it_hashes_without_a_usable_home(model):
    (model.parent / "file").touch()
    stamps = map(Stamp.of, sorted(model.iterdir()))
    assert digest_files(stamps, Home(model.parent / "file")) == digest(model)


def test_a_file_changed_since_it_was_loaded_has_no_digest(model, tmp_path):
    stamp = Stamp.of(model / "b.safetensors")
    change_last_byte(model / "b.safetensors")
    with pytest.raises(OSError, match="changed"):
        digest_files([stamp], Home(tmp_path / "home"))


@pytest.mark.parametrize(("ctime_ns", "hashings"), [(10**9 + 1, 1), (10**9, 2)])
def test_a_new_device_number_is_ignored_unless_the_times_are_made_up(
    model, hashed, monkeypatch, ctime_ns, hashings
):
    monkeypatch.setattr(Stamp, "is_current", lambda _: True)
    stamp = Stamp.of(model / "b.safetensors")._replace(ctime_ns=ctime_ns)
    for device in (1, 2):
        digest_files([stamp._replace(device=device)], Home(model.parent / "home"))
    assert len(hashed) == hashings


def test_a_twin_on_another_drive_is_not_mistaken_for_a_remembered_file(model, monkeypatch):
    monkeypatch.setattr(Stamp, "is_current", lambda _: True)
    stamp, home = Stamp.of(model / "b.safetensors"), Home(model.parent / "home")
    before = digest_files([stamp], home)
    change_last_byte(model / "b.safetensors")
    assert digest_files([stamp._replace(device=stamp.device + 1)], home) != before


def test_files_are_hashed_at_once(model, monkeypatch):
    both, original = threading.Barrier(2, timeout=10), digests._hash_file
    monkeypatch.setattr(digests, "_hash_file", lambda s: (both.wait(), original(s))[1])
    assert digest(model) == PINNED


def test_a_rank_takes_the_next_file_while_another_has_the_first(model, hashed, monkeypatch):
    monkeypatch.setattr(digests, "THREADS", 1)
    first, second = map(Stamp.of, sorted(model.iterdir()))
    (records := Home(model.parent / "home").state / "weights").mkdir(parents=True)
    with ThreadPoolExecutor() as pool:
        with locked(record := records / digests._record_name(first)):
            result = pool.submit(digest, model)
            eventually(lambda: hashed)
            record.write_text(xxhash.xxh3_128_hexdigest(Path(first.path).read_bytes()))
        assert (result.result(), hashed) == (PINNED, [second])


def test_any_error_in_a_thread_reaches_the_caller_as_an_oserror(model, monkeypatch):
    monkeypatch.setattr(digests, "_hash_file", lambda _: 1 / 0)
    with pytest.raises(OSError, match="division"):
        digest(model)


def test_hashing_does_not_keep_a_process_from_exiting(model):
    code = """
import pathlib, sys, threading
from pendra_vllm.engine.identity import digests as d
began, folder = threading.Barrier(3), pathlib.Path(sys.argv[1])
d._hash_file = lambda _: (began.wait(), threading.Event().wait())
d.in_background(lambda: d.digest_files(map(d.Stamp.of, folder.iterdir()), d.Home(folder.parent)))
began.wait()
"""
    subprocess.run([sys.executable, "-c", code, model], check=True, timeout=20)
