"""What every store below RAM must do. It is driven only through `tiers/base.py`."""

import mmap

import pytest

from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.tiers.base import Erasure, Extent, Outcome, Scope

from ..support.borrower import keys_of
from ..support.stores import STORES
from .rigs import RIGS
from .shared_rigs import SharedRig

SLOT = 8192
LAYOUT = SlotLayout("namespace", "weights", "model", (SLOT, SLOT))
DEADLINE = 60  # No call may take longer to end.


def content(key, shard):
    return (key + bytes([shard]) * 8) * (SLOT // 32)


class Blocks:
    """A `Transfer` and a `Write`, which checks the order of the store's calls."""

    def __init__(self, keys, salt=b"", position=0, shards=(0, 1), filled=True):
        self.keys, self.salt, self.position = tuple(keys), salt, position
        self.outcome, self.is_released = None, False
        self._slots = {shard: [memoryview(mmap.mmap(-1, SLOT)) for _ in keys] for shard in shards}
        for shard, slots in self._slots.items() if filled else ():
            for key, slot in zip(keys, slots, strict=True):
                slot[:] = content(key, shard)

    def extent(self):
        return Extent(LAYOUT, self.salt, self.keys)

    def slots(self):
        return self._slots

    def end(self, outcome):
        assert self.outcome is None
        self.outcome = outcome

    def release(self):
        assert self.outcome and not self.is_released
        self.is_released = True

    def is_right(self):
        wanted = {shard: [content(key, shard) for key in self.keys] for shard in self._slots}
        return self._slots == wanted


everywhere = pytest.mark.parametrize("start", RIGS + STORES, indirect=True)
# The cap, the order of eviction and the expiry of a shared store are its own.
on_disk_only = pytest.mark.parametrize("start", RIGS, indirect=True)


@pytest.fixture
def start(request, tmp_path, running):
    """Each call restarts it, on the same contents."""
    rigs, server = [], running(request.param) if request.param in STORES else None

    def start(**limits):
        while rigs:
            rigs.pop().close()
        rigs.append(SharedRig(server) if server else request.param(tmp_path, **limits))
        return rigs[0]

    yield start
    rigs.pop().close()


def begin_write(rig, name, count=4, **options):
    write = Blocks(keys_of(name, count), **options)
    write.taken, write.cause = rig.until(lambda: rig.store.write(write, urgent=True))
    return write


def write(rig, name, count=4, **options):
    write = begin_write(rig, name, count, **options)
    rig.until(lambda: write.is_released or not write.taken)
    return write


def held(rig, name, count=4, **options):
    rig.look_up(LAYOUT, keys_of(name, count))
    return sum(map(bool, rig.store.contains(LAYOUT.namespace, keys_of(name, count), **options)))


def begin_read(rig, keys, **options):
    (extent, *_) = rig.store.contains(LAYOUT.namespace, keys)
    rig.store.read(
        extent, extent.keys.index(keys[0]), read := Blocks(keys, filled=False, **options)
    )
    return read


def read(rig, keys, **options):
    rig.look_up(LAYOUT, keys)
    read = begin_read(rig, keys, **options)
    rig.until(lambda: read.is_released)
    return read


def begin_erasure(rig, salt=None):
    erasure = Erasure(lambda _, own: salt in (None, own), "cleared", True, scope=Scope(salt=salt))
    rig.store.erase(erasure)
    return erasure


def erase(rig, speed=0):
    erasure = begin_erasure(rig)
    rig.until(lambda: erasure.problems is not None, speed)
    return erasure


@everywhere
def test_what_is_written_is_found_and_read_back_also_after_a_restart(start):
    rig, keys = start(), keys_of("a", 4)
    assert (held(rig, "a"), write(rig, "a", salt=b"salt").outcome) == (0, Outcome.DONE)
    for restarts in (False, True):
        rig = start() if restarts else rig
        rig.look_up(LAYOUT, keys)
        found = rig.store.contains(LAYOUT.namespace, [*keys, b"absent"])
        assert [extent and extent.salt for extent in found] == [b"salt"] * 4 + [None]
        assert not any(rig.store.contains("another namespace", keys))
        listed = [key for part in range(256) for key in rig.store.keys(LAYOUT.namespace, part)]
        assert sorted(listed) == sorted(keys)
        for part in (read(rig, keys), read(rig, keys[1:3], shards=[1])):
            assert (part.outcome, part.is_right()) == (Outcome.DONE, True)
        assert rig.store.read_rate and sum(x.size for x in rig.store.holdings()) >= 8 * SLOT
        assert rig.store.status().held_bytes >= 8 * SLOT * rig.is_local


@everywhere
def test_a_read_that_is_called_off_is_missing_and_costs_nothing(start):
    write(rig := start(), "a")
    assert (read(rig, keys_of("a", 4), shards=[]).outcome, held(rig, "a")) == (Outcome.MISSING, 4)


@everywhere
def test_a_corrupt_copy_is_told_and_deleted(start):
    write(rig := start(), "a")
    rig.flip_a_byte()
    assert (read(rig, keys_of("a", 4)).outcome, held(rig, "a")) == (Outcome.CORRUPT, 0)
    rig.until(lambda: not rig.at_rest())


@everywhere
def test_a_failure_is_unavailable_and_deletes_nothing(start):
    write(rig := start(), "a")
    with rig.failing():
        calls = [begin_read(rig, keys_of("a", 4)), begin_write(rig, "b")]
        rig.until(lambda: all(call.is_released for call in calls))
        assert {call.outcome for call in calls} == {Outcome.UNAVAILABLE}
        assert (held(rig, "a"), held(rig, "b")) == (4 * rig.is_local, 0)
        assert rig.store.status().problem
    rig.ahead += DEADLINE
    rig.recover()
    assert read(rig, keys_of("a", 4)).is_right() and write(rig, "b").outcome is Outcome.DONE
    assert rig.store.status().problem is None


@everywhere
def test_a_hang_ends_each_call_by_its_deadline_but_keeps_the_slots(start):
    write(rig := start(), "a")
    with rig.hanging():
        began, calls = rig.now(), [begin_read(rig, keys_of("a", 4)), begin_write(rig, "b")]
        rig.until(lambda: all(call.outcome for call in calls), speed=1)
        assert rig.now() - began < DEADLINE and rig.store.status().problem
        assert {(call.outcome, call.is_released) for call in calls} == {
            (Outcome.UNAVAILABLE, False)
        }
        assert (held(rig, "a"), held(rig, "a", readable=True)) == (4 * rig.is_local, 0)
    rig.until(lambda: all(call.is_released for call in calls))
    rig.recover()
    assert held(rig, "a", readable=True) == 4


@everywhere
def test_an_erasure_takes_what_matches_at_once_and_for_good(start):
    write(rig := start(), "a", salt=b"acme"), write(rig, "b")
    with rig.hanging():
        in_flight = begin_write(rig, "c", salt=b"acme")
        erasure, found = begin_erasure(rig, b"acme"), rig.store.contains
        assert (any(found(LAYOUT.namespace, keys_of("a", 4))), erasure.problems) == (False, None)
    rig.until(lambda: erasure.problems is not None)
    assert (erasure.problems, in_flight.is_released) == ([], True)
    assert erasure.places and (erasure.erased_bytes >= 8 * SLOT or erasure.erased_objects == 8)
    assert [keys_of(name, 1)[0] in rig.at_rest() for name in "abc"] == [False, True, False]
    rig = start()
    assert [held(rig, name) for name in "abc"] == [0, 4, 0]


@pytest.mark.parametrize("fault", ["failing", "hanging"])
@everywhere
def test_an_erasure_that_cannot_show_that_nothing_is_left_fails(start, fault):
    write(rig := start(), "a")
    with getattr(rig, fault)():
        began = rig.now()
        assert erase(rig, speed=0.2 * rig.is_local).problems and rig.now() - began < DEADLINE
    rig.until(lambda: not rig.at_rest(), speed=0.1)
    rig.recover()
    assert erase(rig).problems == []


@on_disk_only
def test_it_keeps_to_its_cap_and_what_is_touched_goes_last(start):
    rig = start(cap="1MiB")
    for number in range(40):
        assert write(rig, number).outcome is Outcome.DONE
        rig.store.touch(LAYOUT.namespace, keys_of(0, 4))
        assert len(rig.at_rest()) <= rig.store.limit == 2**20
    assert [held(rig, number) for number in (0, 1, 39)] == [4, 0, 4]
    long = write(rig, "long", 100)
    assert (long.cause, held(rig, "long", 100)) == ("too_long", long.taken) and long.taken


@on_disk_only
def test_it_keeps_to_its_write_budget_and_says_how_much_it_can_take(start):
    rig = start(writes="2MiB")
    assert rig.store.write_share == 1
    assert [write(rig, number).cause for number in range(40)][-1] == "write_budget"
    assert write(rig, "new").taken == 0 and rig.store.write_share < 0.05
    assert rig.stats.disk_written_bytes <= 2**21


@on_disk_only
def test_reading_ahead_puts_no_expiry_off_until_the_copy_is_used(start):
    rig = start()
    for name in "abc":
        write(rig, name)
    rig.store.touch(LAYOUT.namespace, keys_of("b", 4))
    recent = [extent for extent, _ in rig.store.recent(LAYOUT.namespace)]
    assert [list(extent.keys) for extent in recent] == [keys_of(name, 4) for name in "bca"]
    assert not rig.store.recent("another")
    rig.ahead += 100
    for extent in recent:
        rig.store.read(extent, 0, blocks := Blocks(extent.keys, filled=False), ahead=True)
        assert rig.until(lambda blocks=blocks: blocks.is_released) and blocks.is_right()
    rig.store.was_read(LAYOUT.namespace, keys_of("c", 4))
    rig.store.expire(50)
    assert [held(rig, name) for name in "abc"] == [0, 0, 4]


@on_disk_only
def test_a_copy_expires_unless_it_is_read_and_a_discarded_one_goes(start):
    rig = start()
    for name in "abc":
        write(rig, name)
    rig.store.discard(LAYOUT.namespace, keys_of("c", 1), "damaged")
    rig.ahead += 100
    read(rig, keys_of("a", 4))
    rig.store.touch(LAYOUT.namespace, keys_of("b", 4))
    (expired,), more = rig.store.expire(50)
    assert (list(expired.keys), more) == (keys_of("b", 4), False)
    assert [held(rig, name) for name in "abc"] == [4, 0, 0]
