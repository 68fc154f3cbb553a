"""Writes run files in threads, within the cap and the day's budget. The keeper's loop owns it."""

import math
from dataclasses import dataclass
from functools import partial

from ...rules.budgets import WriteBudget
from ...rules.units import KIB
from ..base import Erasure, Extent, Outcome, Write
from ..context import Context
from .folder import Run
from .index import FolderIndex, footprint
from .runfile import MAX_RUN_BLOCKS, Header, file_size

WRITES_AT_ONCE = 2
WRITE_SECONDS = 10.0
PAUSE_AFTER_ERROR_SECONDS = 2.0
WRITES_SPENT = "The day's write budget (disk_writes) is nearly spent, so fewer copies are saved"


@dataclass(eq=False)
class _Writing:
    write: Write
    index: FolderIndex
    run: Run
    is_overdue: bool = False
    is_cancelled: bool = False


class Writer:
    def __init__(self, context: Context) -> None:
        self.budget = WriteBudget()
        self.writing: list[_Writing] = []
        self._error: str | None = None  # Of the last write.
        self._paused_until = -math.inf
        self._clock, self._jobs, self._stats = context.clock, context.jobs, context.stats

    @property
    def has_cancelled(self) -> bool:
        return any(each.is_cancelled for each in self.writing)

    @property
    def problem(self) -> str | None:
        hangs = any(each.is_overdue for each in self.writing)
        return self._error or ("A write to the drive hangs" if hangs else None)

    @property
    def budget_problem(self) -> str | None:
        return WRITES_SPENT if self.budget.share(self._clock()) < 0.1 else None

    @property
    def allowance(self) -> float:
        return 0 if self.problem else self.budget.allowance(self._clock())

    def forget_error(self) -> None:
        self._error = None

    def set_budget(self, daily: float) -> None:
        self.budget.daily = daily

    def write(self, index: FolderIndex, write: Write, may_wait: bool) -> tuple[int, str] | None:
        """`may_wait`: reads are under way, and go first."""
        if len(self.writing) == WRITES_AT_ONCE:
            # Behind a hung drive, the queue would keep half of the RAM tier from newer copies.
            return (0, "backlog") if all(each.is_overdue for each in self.writing) else None
        if may_wait or not index.indexed:
            return None
        blocks, cause = self._affordable(index, write, extent := write.extent())
        if blocks <= 0:
            return 0, cause
        layout, keys = extent.layout, extent.keys[:blocks]
        size = file_size(layout, extent.salt, keys)
        own = sum(footprint(x.run.size) for x in self.writing if x.run.salt == extent.salt)
        if index.shrink_share(extent.salt, footprint(size) + own):
            return None
        more = index.shrink(footprint(size) + sum(footprint(x.run.size) for x in self.writing))
        if index.room < footprint(size):
            return None if more or index.busy else (0, "error")  # Undeletable files take it.
        self.budget.spend(size)
        now = self._clock()
        run = Run(layout, extent.salt, keys, b"", index.begin_file(size), size, now, now)
        self.writing.append(writing := _Writing(write, index, run))
        shards = [slots[:blocks] for slots in write.slots().values()]
        work = partial(index.folder.write, run.name, layout, extent.salt, keys, shards)
        self._jobs.run("write", work, partial(self._ended, writing))
        return len(keys), cause

    def _affordable(self, index: FolderIndex, write: Write, extent: Extent) -> tuple[int, str]:
        if (now := self._clock()) < self._paused_until or not index.scanner.is_measured:
            return 0, "error"
        block, header = extent.layout.block_bytes, 64 * KIB if len(extent.keys) > 64 else 8 * KIB
        # Past this many blocks, a prompt's tail would push out its own head.
        fits = int((index.tenant_limit - header) * 0.95) // block - write.position
        allowed = (min(self.budget.allowance(now), 2**60) - header) // block
        return min((min(fits, MAX_RUN_BLOCKS), "too_long"), (int(allowed), "write_budget"))

    def _ended(self, writing: _Writing, header: Header | OSError) -> None:
        self.writing.remove(writing)
        run, now, failed = writing.run, self._clock(), isinstance(header, OSError)
        if isinstance(header, OSError):
            self._stats.note_disk_error("write", header)
            self._error = f"Can't write to the cache folder: {header.strerror or header}"
            self._paused_until = now + PAUSE_AFTER_ERROR_SECONDS
        else:
            self._error = None
            self._stats.disk_written_bytes += run.size
            run.checksums, run.used_at, run.read_at = header.checksums, now, now
        writing.index.end_file(run, exists=not failed, keep=not writing.is_cancelled)
        if not writing.is_overdue:
            writing.write.end(Outcome.UNAVAILABLE if failed else Outcome.DONE)
        writing.write.release()

    def cancel(self, erasure: Erasure) -> None:
        for each in self.writing:
            each.is_cancelled |= erasure.matches(each.run.layout, each.run.salt)

    def check_deadlines(self) -> None:
        for each in self.writing:
            if not each.is_overdue and self._clock() > each.run.used_at + WRITE_SECONDS:
                each.is_overdue = True
                each.write.end(Outcome.UNAVAILABLE)
