"""Disk reads into leased slots, on the keeper's loop. The ranks of one load share each read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ..tiers.context import Tally
from ..tiers.disk import DiskTier, Outcome
from ..tiers.folder import Run
from ..tiers.ram import RamTier
from ..tiers.shelf import Copy

# In a smaller tier, what is read for a rank that lags might be gone again before it asks.
SHARED_FROM_BUFFERS = 32


class Waiter(Protocol):
    def wants_read(self) -> bool:
        """Asked in the reading thread, just before it begins."""

    def read_ended(self, read: "Read", outcome: Outcome) -> None: ...


@dataclass(eq=False)
class Read:
    disk: DiskTier
    run: Run
    copies: list[Copy]
    shards: int  # A bit for each.
    waiters: list[Waiter] = field(default_factory=list)


class Reads:
    def __init__(self, ram: RamTier, tally: Tally) -> None:
        self._ram = ram
        self._tally = tally
        self._by_copy: dict[Copy, list[Read]] = {}

    def start(self, disk: DiskTier, runs: dict[bytes, Run], copies: list[Copy], bit: int) -> None:
        """For those that lack this shard, and aren't getting it."""
        shards = -1 if self._ram.limit >= SHARED_FROM_BUFFERS * self._ram.buffer else bit
        lacking = [copy for copy in copies if copy.missing & ~copy.filling & bit]
        for run, first, span in _spans(lacking, runs, lambda c: c.missing & ~c.filling & shards):
            head = span[0]
            read = Read(disk, run, span, head.missing & ~head.filling & shards)
            self._ram.lease(span)  # The read may outlast the leases that asked for it.
            for copy in span:
                copy.filling |= read.shards
                self._by_copy.setdefault(copy, []).append(read)
            disk.read(run, first, partial(_slots, read), partial(self._ended, read))

    def of(self, copies: list[Copy], bit: int) -> set[Read]:
        reads = (read for copy in copies for read in self._by_copy.get(copy, ()))
        return {read for read in reads if read.shards & bit}

    def _ended(self, read: Read, outcome: Outcome) -> None:
        for copy in read.copies:
            copy.filling &= ~read.shards
            if outcome is Outcome.DONE:
                copy.missing &= ~read.shards
                copy.savable = True
            if others := [other for other in self._by_copy.pop(copy) if other is not read]:
                self._by_copy[copy] = others
        self._tally.journal.note(read.run.header.layout.namespace, (c.key for c in read.copies))
        self._ram.release(read.copies)
        for waiter in read.waiters:
            waiter.read_ended(read, outcome)


def _slots(read: Read) -> dict[int, list[memoryview]]:
    """In the reading thread: each shard's, or none if the read has been called off."""
    if read.waiters and not any(waiter.wants_read() for waiter in read.waiters):
        return {}
    shards = (shard for shard in range(read.shards.bit_length()) if read.shards >> shard & 1)
    return {shard: [copy.view(shard) for copy in read.copies] for shard in shards}


def _spans(
    copies: list[Copy], runs: dict[bytes, Run], shards_of: Callable[[Copy], int]
) -> Iterator[tuple[Run, int, list[Copy]]]:
    """Stretches that lie side by side in one file: the run, its first block, and the copies."""
    start = 0
    while start < len(copies):
        run, shards = runs[copies[start].key], shards_of(copies[start])
        first = run.header.keys.index(copies[start].key)
        end = start
        for key in run.header.keys[first:]:
            if end == len(copies) or copies[end].key != key or shards_of(copies[end]) != shards:
                break
            end += 1
        yield run, first, copies[start:end]
        start = end
