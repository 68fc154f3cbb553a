"""Recounts the keeper's books from the things themselves."""

from collections import Counter

from pendra_vllm.tiers.disk import footprint


def audit(cache):
    ram, leases, saver = cache.ram, cache.leases, cache.saver
    indexed = [copy for shelf in ram.shelves.values() for copy in shelf.copies.values()]
    assert Counter(indexed) == Counter(ram._ranking.lowest_first(0))
    assert ram.held == sum(copy.shelf.block_bytes for copy in indexed)
    assert ram.mapped == sum(s.size for shelf in ram.shelves.values() for s in shelf.owners)

    pending = [*saver._gathering.values(), *saver._queue, *saver._writing]
    assert saver.pending_blocks == sum(len(run.copies) for run in pending)
    assert all(copy.savable and not copy.missing for run in pending for copy in run.copies)
    assert saver._closed_runs == Counter(run.chain for run in (*saver._queue, *saver._writing))
    assert all(lease.is_waiting == (lease in leases.waiting) for lease in leases.held.values())
    reads = {read for reads in leases._reads._by_copy.values() for read in reads}
    lent = [*leases.held.values(), *leases.orphans]
    holders = [*pending, *lent, *reads]
    fills = [(copy, read.shards) for read in reads for copy in read.copies]
    fills += [(copy, 1 << lease.shard) for lease in lent for copy in lease.filling.values()]
    filling = Counter()
    for copy, shards in fills:
        assert not filling[copy] & shards, "two fill one slot"
        filling[copy] |= shards
    known = Counter(copy for holder in holders for copy in holder.copies or ())
    for shelf in ram.shelves.values():
        assert shelf.free_slots == sum(len(segment.free) for segment in shelf.owners)
        for segment, owners in shelf.owners.items():
            assert sorted(segment.free) == [i for i, copy in enumerate(owners) if copy is None]
            assert segment.leases == sum(copy.leases for copy in owners if copy)
            for index, copy in enumerate(owners):
                if copy is not None:
                    assert (copy.segment, copy.index) == (segment, index)
                    assert copy.leases if copy.dropped else shelf.copies.get(copy.key) is copy
                    assert (copy.leases, copy.filling) == (known[copy], filling[copy])
                    assert not copy.filling & ~copy.missing, "a whole shard is being overwritten"

    for disk in cache.disks:
        assert set(disk._runs()) == disk._by_use.keys()
        assert disk._by_use.keys() == disk._by_read.keys()
        assert disk.held == sum(footprint(run.size) for run in disk._by_use)
        assert all(run in disk._by_use for runs in disk._index.values() for run in runs.values())
