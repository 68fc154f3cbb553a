"""Reads one folder's files in threads, each by a deadline. The keeper's loop owns it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ...rules.rates import Rate
from ...rules.units import MIB
from ..base import Outcome, Transfer
from ..context import Context
from .folder import Run
from .index import FolderIndex

READ_SECONDS = 8.0  # For a read that has begun, or for one that queues while no other ends.
QUEUE_SECONDS = 30.0  # For one that queues behind a drive that works.
MAX_OVERDUE = 4  # With so many, the whole folder is a miss.


@dataclass(eq=False)
class _Read:
    index: FolderIndex
    run: Run
    transfer: Transfer
    ahead: bool
    asked_at: float
    began_at: float | None = None  # Set by its thread.


class Reader:
    def __init__(self, context: Context, tier_rate: Rate) -> None:
        self.drive_rate, self._tier_rate = Rate(context.clock), tier_rate
        self._running: set[_Read] = set()
        self._overdue: set[_Read] = set()  # Ended for their callers, but not for their threads.
        self._progress_at = -math.inf
        self._context = context

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def is_reading(self, run: Run) -> bool:
        return any(read.run is run for read in self._running | self._overdue)

    def is_behind(self, index: FolderIndex) -> bool:
        return sum(read.index is index for read in self._overdue) >= MAX_OVERDUE

    def without_overdue(
        self, index: FolderIndex, runs: Sequence[Run | None]
    ) -> Sequence[Run | None]:
        """A slow file may be a good one, so it stays. But nobody else waits for it meanwhile."""
        if not self._overdue:
            return runs
        late, is_behind = {read.run for read in self._overdue}, self.is_behind(index)
        return [None if is_behind or run in late else run for run in runs]

    def read(
        self, index: FolderIndex, run: Run, first: int, transfer: Transfer, ahead: bool
    ) -> None:
        def work() -> int:
            read.began_at, size = self._context.clock(), 0
            for shard, slots in transfer.slots().items():
                index.folder.read(run, shard, first, slots)
                size += sum(map(len, slots))
            return size

        self._running.add(read := _Read(index, run, transfer, ahead, self._context.clock()))
        self._context.jobs.run("read", work, partial(self._ended, read))

    def _ended(self, read: _Read, result: int | OSError) -> None:
        self._progress_at, outcome = self._context.clock(), Outcome.MISSING
        if isinstance(result, OSError):
            outcome = read.index.read_failed(read.run, result)
        elif result:
            self._tier_rate.record(result, read.asked_at)
            if result >= MIB:  # A shorter one shows only the latency.
                stored = read.run.size / (len(read.run.keys) * read.run.layout.block_bytes)
                self.drive_rate.record(int(result * stored), read.began_at or read.asked_at)
            read.index.was_read(read.run, read.ahead)
            outcome = Outcome.DONE
        if read in self._running:
            self._running.remove(read)
            read.transfer.end(outcome)
        self._overdue.discard(read)
        read.transfer.release()

    def check_deadlines(self) -> None:
        now = self._context.clock()
        for read in list(self._running):
            since = read.began_at or max(read.asked_at, self._progress_at)
            if now > min(since + READ_SECONDS, read.asked_at + QUEUE_SECONDS):
                self._context.stats.note_disk_error("stalled", TimeoutError("a read took too long"))
                self._running.remove(read)
                self._overdue.add(read)
                read.transfer.end(Outcome.UNAVAILABLE)
