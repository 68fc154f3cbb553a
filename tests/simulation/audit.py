"""Recounts the keeper's books from the things themselves."""

from collections import Counter

from pendra_vllm.rules.privacy import Reach
from pendra_vllm.tiers.disk.index import footprint
from pendra_vllm.tiers.ram.ranking import KEPT


def values_of(keymap):
    return [value for part in keymap.parts for value in part.values()]


def audit(cache, disk):
    ram, leases, write_behind = cache.ram, cache.leases, cache.write_behind
    indexed = [block for pool in ram.pools.values() for block in values_of(pool.blocks)]
    assert Counter(indexed) == Counter(
        x for each in ram._ranking.oldest_first() for x in each.lowest_first()
    )
    assert ram.held == sum(block.pool.block_bytes for block in indexed)
    assert ram.mapped == sum(s.size for pool in ram.pools.values() for s in pool.owners)

    held_by, listed = Counter(), Counter()
    for block in indexed:
        held_by[block.salt] += block.pool.block_bytes
        is_kept = block.key in ram.kept.keys.get(block.pool.layout.namespace, ())
        assert (block.cohort.salt, block.cohort.holder == KEPT) == (block.salt, is_kept)
    for holding in ram.holdings():
        listed[holding.salt] += holding.size
    assert ram.held_by == held_by == listed
    for salt, queues in ram._ranking._by_salt.items():
        every = ram._ranking.queues.items()
        assert queues == {
            name: own for name, x in every if (own := [c for c in x if c.salt == salt])
        }

    places = disk.folders.places.values()
    closed = [*write_behind._queue, *(each.write for x in places for each in x.writer.writing)]
    pending = [*write_behind._gathering.values(), *closed]
    assert write_behind.pending_blocks == sum(len(run.blocks) for run in pending)
    assert all(
        block.reach is Reach.ANY and not block.missing for run in pending for block in run.blocks
    )
    assert write_behind._closed_runs == Counter(run.tag for run in closed)
    assert all(lease.is_waiting == (lease in leases.waiting) for lease in leases.held.values())
    reads = {read.transfer for x in places for read in x.reader._running | x.reader._overdue}
    lent = [*leases.held.values(), *leases.orphans]
    holders = [*pending, *lent, *reads]
    fills = [(block, read.shards) for read in reads for block in read.blocks]
    fills += [(block, 1 << lease.shard) for lease in lent for block in lease.filling.values()]
    filling = Counter()
    for block, shards in fills:
        assert not filling[block] & shards, "two fill one slot"
        filling[block] |= shards
    known = Counter(block for holder in holders for block in holder.blocks or ())
    known += Counter(block for _, blocks in cache.read_ahead.placed for block in blocks)
    for pool in ram.pools.values():
        assert pool.free_slots == sum(len(segment.free) for segment in pool.owners)
        for segment, owners in pool.owners.items():
            assert sorted(segment.free) == [i for i, block in enumerate(owners) if block is None]
            assert segment.leases == sum(block.leases for block in owners if block)
            for index, block in enumerate(owners):
                if block is not None:
                    assert (block.segment, block.index) == (segment, index)
                    assert block.leases if block.dropped else pool.blocks.get(block.key) is block
                    assert (block.leases, block.filling) == (known[block], filling[block])
                    assert not block.filling & ~block.missing, "a whole shard is being overwritten"

    for index in disk.folders.indexes:
        assert set(index.all_runs()) == set(index._by_use) == set(index._by_read)
        assert index.held == index._held_by.total()
        plain = [run for run in index._by_use if index.folder.wants_key and not run.encoding]
        assert set(index.plain) == set(plain)
        assert index.plain_bytes == sum(footprint(run.size) for run in plain)
        for salt, own in index._by_salt.items():
            assert set(own) == {run for run in index._by_use if run.salt == salt}
        assert index.held == sum(footprint(run.size) for run in index._by_use)
        assert all(run in index._by_use for runs in index.runs.values() for run in values_of(runs))
