"""`key_file` for the disk, on a real keeper."""

import os
import time

import pytest

from pendra_vllm.admin import config, inventory, offline
from pendra_vllm.admin.clear import clear
from pendra_vllm.ipc import descriptions
from pendra_vllm.ipc.protocol import Clear
from pendra_vllm.rules.keys import salt_digest
from pendra_vllm.rules.settings import SettingsError

from ..support.borrower import Borrower, keys_of
from ..support.host import eventually

MODEL = "canary-model"


@pytest.fixture
def key(tmp_path):
    (path := tmp_path / "key").write_text("right" * 8)
    return path


def change(host, name, value):
    """Returns what it would have asked."""
    config.change(host.home, name, value and str(value), (asked := []).append)
    return " ".join(asked)


def save(host, engine, name, **options):
    engine.store(keys := keys_of(name, 4), **options)
    host.settle()
    return keys


def is_readable(host, *secrets):
    files = [path for path in host.home.path.rglob("*") if path.is_file()]
    return any(secret in path.read_bytes() for path in files for secret in secrets)


def test_copies_from_before_the_key_are_encrypted_and_a_wrong_key_deletes_none(host, key):
    host.home.write_setting("ram", "off")
    config_of = {"model": {"config": {"base_model": MODEL}}}
    descriptions.record(
        host.home, "n", descriptions.Description(config_of, descriptions.Blocks(0, 1, 1))
    )
    host.start_keeper()
    with Borrower(host, MODEL) as engine:
        old = save(host, engine, "old", salt="acme")
        secrets = [MODEL.encode(), salt_digest("acme"), *old]
        assert all(is_readable(host, secret) for secret in secrets)
        assert change(host, "key_file", key) == ""
        eventually(
            lambda: (s := host.status()).key.is_at_hand and s.indexed and s.drives[0].held_bytes
        )
        new = save(host, engine, "new")
        eventually(lambda: not host.status().key.unencrypted_bytes and len(host.files()) == 2)
        eventually(lambda: not is_readable(host, *secrets, *new))
    host.shut_down()

    assert len(inventory.fetch(host.home, Clear()).rows) == 2
    key.write_text("wrong" * 8)
    assert "2 cache files were saved under another key" in host.run("ls").stdout
    files = host.files()
    host.start_keeper()
    with Borrower(host, MODEL) as engine:
        assert engine.tiers(old + new) == "." * 8
        assert "another key" in host.status().tiers["disk"].problem
        (problem,) = clear(host.home, Clear(salt=salt_digest("other"), thorough=True)).problems
        assert "2 files" in problem and host.files() == files
        key.write_text("right" * 8)
        eventually(lambda: engine.tiers(old + new) == "d" * 8)
        assert engine.loads_right(old + new) and not host.status().tiers["disk"].problem
        assert not any(host.status().disk_errors.values())

        assert "unreadable" in change(host, "key_file", None)
        eventually(lambda: host.status().key.locked_files == 2)
        assert "on disk" in change(host, "mode", "memory")
        eventually(lambda: not host.files())


def test_with_no_keeper_the_commands_use_the_key(host, key):
    (short := key.with_name("short")).write_text("abc")
    for bad in (short, key.with_name("absent")):
        with pytest.raises(SettingsError, match="The key file"):
            change(host, "key_file", bad)
    change(host, "key_file", key)
    host.start_keeper()
    with Borrower(host) as engine:
        for salt in "abcd":
            save(host, engine, salt, salt=salt)
    host.shut_down()
    assert not clear(host.home, Clear(salt=salt_digest("a"), thorough=True)).problems
    assert len(host.files()) == 3 and offline.without_keeper(host.home).key.is_at_hand
    assert "unreadable" in change(host, "key_file", "none")
    assert offline.without_keeper(host.home).key.locked_files == 3
    assert clear(host.home, Clear(salt=salt_digest("b"), thorough=True)).problems
    os.utime(next(iter(host.files())), (time.time() - 7200,) * 2)
    change(host, "ttl", "1h")
    assert len(host.files()) == 2
    assert not clear(host.home, Clear(thorough=True)).problems and not host.files()


def test_nothing_is_written_without_the_key_that_was_asked_for(host, key):
    host.start_keeper()
    with Borrower(host, variables={"PENDRA_KV_KEY_FILE": str(key)}) as engine:
        assert engine.tiers(save(host, engine, "own key")) == "rrrr"
        assert "copies stay in RAM" in host.status().tiers["disk"].problem
        content = key.read_text()
        key.unlink()
        host.home.write_setting("key_file", str(key))
        eventually(lambda: "Nothing is saved" in host.status().tiers["disk"].problem)
        save(host, engine, "no key")
        assert not host.files()
        key.write_text(content)
        eventually(lambda: (s := host.status()).key.is_at_hand and not s.tiers["disk"].problem)
        eventually(lambda: save(host, engine, time.time()) and host.files())
        assert not is_readable(host, *keys_of("own key", 4))
