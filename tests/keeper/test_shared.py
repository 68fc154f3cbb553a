"""A real keeper and the commands, with a real shared store."""

import pytest

from pendra_vllm.ipc import protocol as p

from ..support.borrower import Borrower, keys_of
from ..support.host import eventually
from ..support.stores import Valkey

KEYS = keys_of("a", 4)


@pytest.fixture
def store(tmp_path, host):
    with Valkey(tmp_path) as store:
        host.home.write_setting("key_file", "none")
        host.home.write_setting("shared", store.url)
        yield store


def is_up(engine):
    found = engine.connection.call(p.Lookup([], p.Reach.ANY), p.Found)
    return found.shared and found.shared.round_trip


def share(host, **options):
    with Borrower(host) as engine:
        eventually(lambda: is_up(engine))
        engine.store(KEYS, **options), host.settle()


def reset(engine):
    engine.connection.call(p.Clear("a", shared=True), p.Cleared)


def test_a_reset_that_the_store_missed_is_owed_to_it_alone_also_by_the_next_keeper(host, store):
    host.start_keeper(), share(host)
    with store.cut_off(), Borrower(host) as engine:
        reset(engine)
        host.keeper().kill()
    store.clients[0].execute_command("SWAPDB", 0, 1)  # The same names, at another address.
    host.start_keeper(PENDRA_KV_SHARED=f"{store.url}/1")
    with Borrower(host) as engine:
        eventually(lambda: is_up(engine))
        lookup = p.Lookup(KEYS, p.Reach.ANY, shared_from=0)
        assert engine.connection.call(lookup, p.Found).tiers == bytes([p.Tier.SHARED] * 4)
    host.stop_keeper(), store.clients[0].execute_command("SWAPDB", 0, 1)
    assert len(store.names()) == 4
    host.start_keeper()
    eventually(lambda: not store.names())


@pytest.mark.parametrize("variables", [{"PENDRA_KV_CACHE": "memory"}, {"PENDRA_KV_SHARED": "off"}])
def test_an_engine_that_may_not_share_neither_writes_nor_erases_there(host, store, variables):
    host.start_keeper(), share(host)
    with Borrower(host, variables=variables) as engine:
        engine.store(keys_of("b", 2)), host.settle()
        assert not is_up(engine)
        reset(engine), host.run("clear", "--shared", "--salt", "absent")
    assert len(store.names()) == 4


def test_clear_takes_what_earlier_keys_left_or_says_so_with_no_keeper_too(host, store, tmp_path):
    for letter in ("", "k", "o"):
        (key := tmp_path / f"key-{letter}").write_text(letter * 32)
        host.home.write_setting("key_file", str(key) if letter else "none")
        host.start_keeper(), share(host, salt="acme"), host.stop_keeper()
    assert len(store.names()) == 12
    done = host.run("clear", "--shared", "--salt", "acme", check=False)
    assert (done.returncode, "an earlier key" in done.stderr, len(store.names())) == (1, True, 4)
    assert (host.json("clear", "--shared")["shared_blocks"], store.names()) == (4, [])
    host.run("clear", "--shared", "--salt", "acme")


def test_commands_use_the_keepers_password_and_show_it_nowhere(host, store):
    host.start_keeper(), share(host)
    host.home.settings_file.unlink()
    eventually(lambda: host.status().vanished_settings)
    shown = [
        host.run(*x.split()) for x in ("doctor --quick", "status --json", "config set ttl 48h")
    ]
    assert "answers in" in shown[0].stdout and store.url in host.home.settings_file.read_text()
    assert not any(store.PASSWORD in done.stdout + done.stderr for done in shown)


def test_with_no_shared_store_neither_client_is_imported(host):
    barred = "import sys; sys.modules.update(valkey=None, mooncake=None, cryptography=None)"
    keeper = host.start_keeper(before=barred)
    with Borrower(host) as engine:
        engine.store(KEYS)
        assert (set(host.settle().tiers), len(host.files())) == ({"gpu", "ram", "disk"}, 1)
    assert not keeper.children()
