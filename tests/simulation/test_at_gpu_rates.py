"""What the keeper's logic must do, and not do, to keep up with several ranks."""

import itertools
import os
from collections import Counter
from unittest.mock import patch

import pytest

from pendra_vllm.ipc import protocol as p
from pendra_vllm.keeper.cache import leases, sharing
from pendra_vllm.rules.budgets import Capacity, Intake, RamBudget
from pendra_vllm.rules.privacy import Reach
from pendra_vllm.rules.units import GIB, KIB
from pendra_vllm.tiers.base import Erasure
from pendra_vllm.tiers.context import SLICE
from pendra_vllm.tiers.disk.folder import Run
from pendra_vllm.tiers.ram import segment

from ..support.borrower import keys_of
from .engines import LAYOUTS, Worker
from .world import World


@pytest.fixture
def world(tmp_path):
    with (
        patch("pendra_vllm.tiers.ram.tier.segment_bytes", lambda *_: 256 * KIB),
        patch("pendra_vllm.rules.budgets.BUFFER_PER_WORKER", 160 * KIB),
    ):
        world = World(0, tmp_path, Counter())
        for worker in world.engines.pop():
            world.service.disconnect(worker.peer)
            worker.close()
        world.service.disconnect(world.schedulers.popitem()[1].peer)
        world.spare, world.now = GIB, world.now + 60
        world.engines = [[Worker(world.service, LAYOUTS[1], s, {}, world.counts) for s in (0, 1)]]
        set_to(world, ram="512MiB", disk_cap="1GB")
        world.come_to_rest()
        yield world
        world.close()


def set_to(world, **settings):
    world.file |= settings
    world.reload()


def store(world, keys, private=False):
    for worker in world.engines[0]:
        worker.borrow(p.Reserve([p.Span(keys, Reach.PRIVATE if private else Reach.ANY, 1, 0, b"")]))


def run_jobs(world):
    while world.jobs.unstarted or world.jobs.unreported:
        world.run_job()


def test_ranks_share_one_read_and_no_event_looks_at_the_loads_that_wait(world):
    prompts = [keys_of(number, 4) for number in range(20)]
    for keys in prompts:
        store(world, keys)
        world.come_to_rest()
    world.cache.ram.erase(Erasure(lambda *_: True, "cleared"))
    world.come_to_rest()
    for keys in prompts:
        for worker in world.engines[0]:
            worker.borrow(p.Fetch(keys, Reach.ANY))
    jobs, serve = Counter(), leases.Leases._serve
    with patch.object(leases.Leases, "_serve", autospec=True, side_effect=serve) as spy:
        while world.jobs.unstarted:
            jobs[world.jobs.unstarted[0][0]] += 1
            world.jobs.start(0)
            world.jobs.report(0)
            world.service.advance()
    assert jobs["read"] == len(prompts)
    assert all(loan.slots for _, loan in world.loans())
    assert spy.call_count <= 3 * len(world.loans())


def test_with_no_ram_tier_a_slow_first_rank_leaves_the_next_its_time(world):
    set_to(world, ram="off")
    for worker in world.engines[0]:
        worker.borrow(p.Reserve([p.Span(keys_of("slow", 8), Reach.ANY, 1, 0, b"")]))
        run_jobs(world)
        world.now += 2.5
        world.finish(*world.loans()[0])
    world.come_to_rest()
    assert world.counts["blocks written"] == 8


def test_in_a_small_tier_each_rank_reads_only_its_own_shard(world):
    store(world, keys := keys_of("small", 4))
    world.come_to_rest()
    world.cache.ram.erase(Erasure(lambda *_: True, "cleared"))
    set_to(world, ram="1MiB")
    world.engines[0][0].borrow(p.Fetch(keys, Reach.ANY))
    run_jobs(world)
    assert [block.missing for block in world.engines[0][0].peer.pool.held(keys)] == [0b10] * 4


def test_a_worker_gets_no_segment_and_no_slot_before_the_keeper_has_faulted_it_in(world):
    worker = world.engines[0][0]
    known = set(worker.segments)
    store(world, keys_of("fresh", 100))
    assert (set(worker.segments), [loan.slots for _, loan in world.loans()]) == (known, [None] * 2)
    run_jobs(world)
    assert [len(loan.slots) for _, loan in world.loans()] == [100] * 2


def test_steady_stores_get_a_second_of_memory_ahead_and_one_burst_gets_none():
    steady, burst = Intake(), Intake()
    burst.next_second(0)
    burst.slots = 1000
    for tick in range(20):
        steady.slots += 400
        ahead = steady.next_second(tick * 0.2), burst.next_second(tick * 0.2)
        assert ahead[1] == 0
    assert ahead[0] == pytest.approx(2000, abs=1)


def test_what_a_slow_worker_has_yet_to_unpin_is_no_pressure_and_no_room(world):
    store(world, keys_of("pinned", 400), private=True)
    world.come_to_rest()
    ram, pinned = world.cache.ram, world.cache.ram.mapped
    limits = []
    # Another program eats into the margin. What we give back stays taken, being pinned.
    memory = Capacity(10 * GIB, GIB - pinned // 3)
    world.read_memory = lambda: memory
    with patch.object(RamBudget, "SLACK", 0):
        for _ in range(int(5 * sharing.UNPIN_SECONDS)):
            world.now += 1
            world.service.tick()
            world.housekeep()
            run_jobs(world)
            limits.append(ram.limit)
    assert set(limits) == {pinned - pinned // 3}
    assert ram.unreturned == pinned - ram.mapped > 0
    ram.limit = pinned
    assert not ram.grow(world.engines[0][0].peer.pool)


@pytest.mark.parametrize("chore", ["clear", "half", "expiry"])
def test_no_slice_of_a_large_chore_handles_more_than_a_few_thousand_blocks(world, chore):
    def evicted():
        return sum(sum(tier.values()) for tier in world.cache.stats.evictions.values())

    cache, worker, blocks = world.cache, world.engines[0][0], 40_000
    ram, pool = cache.ram, worker.peer.pool
    with patch("pendra_vllm.tiers.ram.tier.segment_bytes", lambda *_: 8 * 1024 * KIB):
        assert ram.make_room(pool, blocks)
    ram.add(pool, [dict.fromkeys(keys := keys_of("many", blocks), b"")])
    for block in pool.held(keys):
        block.landed(pool.all_shards)
    for start in range(0, blocks, 16):
        own, name = tuple(keys[start : start + 16]), f"{start // 2048}/{start}.kv"
        run = Run(pool.layout, b"", own, b"", name, 200_000, world.now, world.now)
        world.disk.folders.indexes[0].add(run)
    counts = [evicted()]
    if chore == "clear":
        worker.call(p.Clear(thorough=True))
    elif chore == "half":
        set_to(world, ram="234MiB", disk_cap="250MB")
    else:
        world.now += 2 * 86_400
        world.service.tick()
    while counts.append(evicted()) or world.service.governor.has_work:
        world.service.housekeep()
    assert counts[-1] - counts[0] >= blocks * (1 if chore == "half" else 2)
    assert max(b - a for a, b in itertools.pairwise(counts)) <= 3 * SLICE


def test_a_shard_is_first_touched_from_its_own_nodes_cores():
    """Which places it there, though Docker refuses `mbind`."""
    usual, seen = os.sched_getaffinity(0), []
    nodes = {0: segment.Node(0, [max(usual)]), 1: segment.Node(1, [10**4])}
    piece = segment.Segment(1, 4, [4096] * 3, nodes)
    with patch.object(segment, "_use_huge_pages", lambda *_: seen.append(os.sched_getaffinity(0))):
        for part in piece.pieces():
            piece.fault_in(*part)
    assert (seen, os.sched_getaffinity(0)) == ([{max(usual)}, usual, usual], usual)
    assert piece.resident_bytes() == piece.size
    piece.close()
