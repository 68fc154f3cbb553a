"""Reads from the store into leased slots, on the keeper's loop. A load's ranks share each read."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ...tiers.base import Extent, Outcome
from ...tiers.ram.pool import CachedBlock
from ...tiers.ram.tier import RamTier
from ...tiers.stores import Stores

# In a smaller tier, what is read for a rank that lags might be gone again before it asks.
SHARED_FROM_BUFFERS = 32


class Waiter(Protocol):
    def wants_read(self) -> bool:
        """Asked in the reading thread, just before it begins."""

    def read_ended(self, read: "Read", outcome: Outcome) -> None: ...


@dataclass(eq=False)
class Read:
    """A `Transfer`."""

    ram: RamTier
    by_block: dict[CachedBlock, list["Read"]]  # All reads that have yet to end.
    blocks: list[CachedBlock]
    shards: int  # A bit for each.
    waiters: list[Waiter] = field(default_factory=list)

    def slots(self) -> dict[int, list[memoryview]]:
        if self.waiters and not any(waiter.wants_read() for waiter in self.waiters):
            return {}
        shards = (shard for shard in range(self.shards.bit_length()) if self.shards >> shard & 1)
        return {shard: [block.view(shard) for block in self.blocks] for shard in shards}

    def end(self, outcome: Outcome) -> None:
        for block in self.blocks:
            if len(reads := self.by_block.pop(block)) > 1:
                self.by_block[block] = [other for other in reads if other is not self]
        if outcome is Outcome.DONE:
            self.ram.restored(self.blocks, self.shards)
        elif outcome is Outcome.UNAVAILABLE:  # The read may hang on, so free the keys.
            self.ram.drop_unfilled(self.blocks)
        for waiter in self.waiters:
            waiter.read_ended(self, outcome)

    def release(self) -> None:
        for block in self.blocks:
            block.end_fill(self.shards)
        self.ram.release(self.blocks)


class Reads:
    def __init__(self, ram: RamTier, store: Stores) -> None:
        self._ram, self._store = ram, store
        self._by_block: dict[CachedBlock, list[Read]] = {}

    def start(
        self, extents: dict[bytes, Extent], blocks: list[CachedBlock], bit: int, ahead: bool = False
    ) -> None:
        """For those that lack this shard, and aren't getting it."""
        is_roomy = self._ram.limit >= SHARED_FROM_BUFFERS * self._ram.buffer
        is_remote = any(extent.is_remote for extent in extents.values())  # It has whole blocks.
        mask = -1 if ahead or is_roomy or is_remote else bit
        for shards, alike in itertools.groupby(blocks, lambda block: block.lacks(mask)):
            for extent, first, own in _stretches(list(alike) if shards & bit else [], extents):
                read = Read(self._ram, self._by_block, own, shards)
                for block in own:
                    block.lease()  # The read may outlast the leases that asked for it.
                    block.begin_fill(shards)
                    self._by_block.setdefault(block, []).append(read)
                self._store.read(extent, first, read, ahead)

    def of(self, blocks: list[CachedBlock], bit: int) -> set[Read]:
        reads = (read for block in blocks for read in self._by_block.get(block, ()))
        return {read for read in reads if read.shards & bit}


def salts_of(extents: dict[bytes, Extent]) -> Iterator[dict[bytes, bytes]]:
    """Under the store's own objects for the keys, so that none is kept twice."""
    own = {key: key for extent in set(extents.values()) for key in extent.keys}
    yield {own[key]: extent.salt for key, extent in extents.items()}


def _stretches(
    blocks: list[CachedBlock], extents: dict[bytes, Extent]
) -> Iterator[tuple[Extent, int, list[CachedBlock]]]:
    """Blocks that lie side by side in one extent, with the place of the first."""
    start = 0
    while start < len(blocks):
        extent = extents[blocks[start].key]
        first, end = extent.keys.index(blocks[start].key), start
        for key in extent.keys[first:]:
            if end == len(blocks) or blocks[end].key != key:
                break
            end += 1
        yield extent, first, blocks[start:end]
        start = end
