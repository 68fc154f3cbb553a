"""What only a store that others run, and can write to, must stand up to."""

import re
import signal
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.tiers.base import Erasure, Extent, Outcome, Scope
from pendra_vllm.tiers.shared import mooncake

from ..support.borrower import keys_of
from ..support.host import eventually
from ..support.stores import STORES, Cluster, Mooncake, Valkey
from .test_contract import LAYOUT, Blocks, begin_erasure, held, read, write


@pytest.fixture(params=STORES, ids=lambda kind: kind.__name__)
def server(request, running):
    return running(request.param)


def key_file(folder, letter="k"):
    (path := folder / letter).write_text(letter * 32)
    return path


@pytest.mark.parametrize("has_key", [True, False])
def test_no_changed_object_is_taken_and_the_next_write_replaces_it(server, join, tmp_path, has_key):
    rig, stranger = (
        join(server, x) for x in (key_file(tmp_path) if has_key else None, key_file(tmp_path, "o"))
    )
    write(stranger, "a", 1)
    (foreign,) = server.objects().values()
    assert held(rig, "a", 1) == 0
    server.empty()
    write(rig, "b", 1)
    ((own, swapped),) = server.objects().items()
    write(rig, "a", 1)
    ((name, good),) = (pair for pair in server.objects().items() if pair[0] != own)
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (0, 19, 30, 9000)]
    for value in (*flipped, good[:-1], good[:5], good + b"\0", good * 50, swapped, foreign):
        server.put(name, value)
        assert read(rig, keys_of("a", 1)).outcome is Outcome.CORRUPT
        eventually(lambda: name not in server.names())
        write(rig, "a", 1)
        assert read(rig, keys_of("a", 1)).is_right()
    assert rig.stats.shared_errors == {"damaged": 10}


@pytest.mark.parametrize("has_key", [True, False])
def test_a_key_hides_the_kv_and_no_block_hash_is_ever_a_name(server, join, tmp_path, has_key):
    write(join(server, key_file(tmp_path) if has_key else None), "a", salt=b"acme")
    names, values = " ".join(objects := server.objects()), b"".join(objects.values())
    keys = keys_of("a", 4)  # Which are the tests' KV too.
    assert [key in values for key in keys] == [not has_key] * 4
    assert not any(x in names for x in ("acme", "weights", *(key[:6].hex() for key in keys)))


def test_an_object_of_another_type_is_damaged(running, join):
    write(rig := join(server := running(Valkey)), "a", 1)
    server.remove(name := server.names()[0])
    server.clients[0].lpush(name, "x")
    assert (read(rig, keys_of("a", 1)).outcome, rig.store.status().problem) == (
        Outcome.CORRUPT,
        None,
    )


def test_an_object_evicted_after_the_lookup_is_missing_and_only_it_is_sent_again(server, join):
    write(rig := join(server), "a")
    sent, (extent, *_) = (
        rig.stats.shared_written_bytes,
        rig.store.contains("namespace", keys_of("a", 4)),
    )
    server.remove(extent.names[2])
    rig.store.read(extent, 0, blocks := Blocks(extent.keys, filled=False))
    assert (rig.until(lambda: blocks.outcome), held(rig, "a")) == (Outcome.MISSING, 3)
    write(other := join(server), "a")
    assert (other.stats.shared_written_bytes, held(rig, "a")) == (sent / 4, 4)


def test_an_erasure_takes_one_model_or_one_tenant_and_no_other_fleets(server, join, tmp_path):
    def erased(scope):
        other.store.erase(erasure := Erasure(lambda *_: True, "cleared", scope=scope))
        assert other.until(lambda: erasure.problems is not None) and not erasure.problems
        return erasure.erased_objects

    rig, other, stranger = (join(server, key_file(tmp_path, letter)) for letter in "kko")
    write(rig, "a", 1), write(rig, "b", 2, salt=b"acme"), write(stranger, "a", 8)
    blocks, layout = Blocks(keys_of("c", 4)), SlotLayout("other", "other", "m", LAYOUT.slot_bytes)
    blocks.extent = lambda: Extent(layout, b"", blocks.keys)
    rig.store.write(blocks, True)
    rig.until(lambda: blocks.is_released)
    scopes = Scope(salt=b"acme"), Scope(["other", "absent"]), Scope(namespace="other"), Scope()
    assert (list(map(erased, scopes)), held(stranger, "a", 8)) == ([2, 4, 0, 1], 8)


@pytest.mark.parametrize("kind", [Valkey, Mooncake])
def test_the_ttl_holds_in_the_store(running, join, kind):
    rig, began = join(server := running(kind), ttl="2s"), time.monotonic()
    assert write(rig, "a").outcome is Outcome.DONE and len(server.names()) == 4
    rig.until(lambda: time.sleep(0.1) or not server.names())
    assert time.monotonic() - began > 1 and held(rig, "a") == 0


@given(st.integers(0, 10**11), st.integers(-1100, 1100))
def test_a_sweep_takes_just_the_times_that_are_past(now, ahead):
    name = f"{max(now + ahead, 0):012}"
    assert bool(re.fullmatch(mooncake.up_to(now), name)) == (int(name) <= now)


def test_a_full_valkey_is_still_read_and_takes_writes_again_by_itself(running, join):
    write(rig := join(server := running(Valkey)), "a")
    with server.full():
        assert write(rig, "b").outcome is Outcome.UNAVAILABLE
        assert "takes no writes" in rig.store.status().problem
        assert read(rig, keys_of("a", 4)).is_right()
    rig.ahead += 3
    assert (write(rig, "b").outcome, rig.store.status().problem) == (Outcome.DONE, None)


def test_a_user_without_dangerous_commands_works_and_one_without_scan_only_cannot_erase(
    running, join
):
    (server := running(Valkey)).clients[0].execute_command(
        *"ACL SETUSER app on >word ~pendra* +@all -@dangerous -scan".split()
    )
    rig = join(server, url=f"valkey://app:word@127.0.0.1:{server.port}")
    write(rig, "a", salt=b"acme")
    erasure = begin_erasure(rig, b"acme")
    assert "permission" in rig.until(lambda: erasure.problems)[0]
    assert (write(rig, "b").outcome, held(rig, "a"), held(rig, "b")) == (Outcome.DONE, 0, 4)
    assert not rig.stats.shared_errors


def test_a_cluster_with_a_frozen_node_stays_down(running, join):
    rig, node = join(server := running(Cluster)), server.processes[1]
    node.send_signal(signal.SIGSTOP)
    try:
        assert (held(rig, "a", 30), rig.store.round_trip) == (0, None)
        rig.ahead, until = rig.ahead + 10, time.monotonic() + 0.5
        rig.until(lambda: rig.store.limit or time.monotonic() > until)
        assert rig.store.round_trip is None
    finally:
        node.send_signal(signal.SIGCONT)


def test_a_cluster_that_loses_a_node_is_a_miss(join, tmp_path):
    with Cluster(tmp_path) as server:
        write(rig := join(server), "a", 30)
        assert all(client.dbsize() for client in server.clients)
        (extent, *_) = rig.store.contains("namespace", keys_of("a", 30))
        server.processes[1].kill()
        rig.store.read(extent, 0, blocks := Blocks(extent.keys, filled=False))
        assert rig.until(lambda: blocks.outcome) is Outcome.UNAVAILABLE
        assert held(rig, "a", 30) == 0
        server.kill(), server.start(), rig.recover()
        assert write(rig, "a", 30).outcome is Outcome.DONE and held(rig, "a", 30) == 30
