"""Writes one folder's files in threads, within its cap and budget. The keeper's loop owns it."""

import errno
import math
from dataclasses import dataclass
from functools import partial

from ...rules.budgets import WriteBudget
from ...rules.rates import Rate
from ...rules.units import KIB
from ..base import Erasure, Extent, Outcome, Write
from ..codec import TAG_BYTES, Packing
from ..context import Context
from .folder import Run
from .index import FolderIndex, footprint
from .runfile import MAX_RUN_BLOCKS, file_size

WRITES_AT_ONCE = 2
WRITE_SECONDS = 10.0
FILL = 0.95  # Of a cap, the share that one prompt may take.
PAUSE_AFTER_ERROR_SECONDS = 2.0
SHUNNED_SECONDS = 30.0  # After an error, while another drive works.
MID_WRITE_ERRORS = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # They may cost wear.
WRITES_SPENT = "The day's write budget (disk_writes) is nearly spent, so fewer copies are saved"


@dataclass(eq=False)
class _Writing:
    write: Write
    index: FolderIndex
    run: Run
    is_overdue: bool = False
    is_cancelled: bool = False


class Writer:
    def __init__(self, context: Context, drive_rate: Rate) -> None:
        self.budget = WriteBudget()  # The folders on one drive share it.
        self._drive_rate, self._packing = drive_rate, Packing(context.clock)
        self.writing: list[_Writing] = []
        self._error: str | None = None  # Of the last write.
        self._paused_until = -math.inf
        self._clock, self._jobs, self._stats = context.clock, context.jobs, context.stats

    @property
    def has_cancelled(self) -> bool:
        return any(each.is_cancelled for each in self.writing)

    @property
    def is_full(self) -> bool:
        """Of writes that can be expected to end."""
        return len(self.writing) == WRITES_AT_ONCE and not self.problem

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

    @property
    def is_due_for_a_try(self) -> bool:
        """Only a write can show that a drive works again."""
        is_rested = self._clock() > self._paused_until + SHUNNED_SECONDS
        return bool(self._error) and is_rested and not self.writing

    def set_budget(self, daily: float) -> None:
        self.budget.daily = daily

    def share_budget(self, budget: WriteBudget) -> None:
        budget.recall(self.budget.spent, self.budget.spent_at)
        self.budget = budget

    def forget_error(self) -> None:
        self._error = None

    def write(
        self, index: FolderIndex, write: Write, share: tuple[int, str], may_wait: bool
    ) -> tuple[int, str] | None:
        """`share`: what it can afford. `may_wait`: reads are under way, and go first."""
        if len(self.writing) == WRITES_AT_ONCE:
            # Behind a hung drive, the queue would keep half of the RAM tier from newer copies.
            return (0, "backlog") if all(each.is_overdue for each in self.writing) else None
        if may_wait or not index.indexed:
            return None
        (blocks, cause), extent = share, write.extent()
        if blocks <= 0:
            return 0, cause
        layout, keys = extent.layout, extent.keys[:blocks]
        rate = self._drive_rate.recent()
        size = file_size(layout, extent.salt, keys, encoded=bool(index.folder.key or rate))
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

        def work() -> Run:
            packs = rate and self._packing.pays(layout.namespace, shards[0][0], rate)
            return index.folder.write(run, shards, bool(packs))

        self._jobs.run("write", work, partial(self._ended, writing))
        return len(keys), cause

    def affordable(self, index: FolderIndex, extent: Extent, tail_room: int) -> tuple[int, str]:
        """How many blocks, and why no more. `tail_room`: what the tier has past their head."""
        if (now := self._clock()) < self._paused_until or not index.scanner.is_measured:
            return 0, "error"
        block, header = extent.layout.block_bytes, 64 * KIB if len(extent.keys) > 64 else 8 * KIB
        # Past this many blocks, a prompt's tail would push out its own head.
        fits = int(min(index.tenant_limit * FILL, tail_room) - header * FILL) // block
        block += TAG_BYTES * len(extent.layout.slot_bytes)
        allowed = (min(self.budget.allowance(now), 2**60) - header) // block
        return min((min(fits, MAX_RUN_BLOCKS), "too_long"), (int(allowed), "write_budget"))

    def account(self, planned: Run, result: Run | OSError) -> Run | None:
        """For a write that has ended. Returns its run, unless it failed."""
        if isinstance(result, OSError):
            self._stats.note_disk_error("write", result)
            self._error = f"Can't write to the cache folder: {result.strerror or result}"
            self._paused_until = self._clock() + PAUSE_AFTER_ERROR_SECONDS
            if result.errno not in MID_WRITE_ERRORS:
                self.budget.spend(-planned.size)
            return None
        self._error = None
        self._stats.disk_written_bytes += result.size
        self.budget.spend(result.size - planned.size)
        return result

    def _ended(self, writing: _Writing, result: Run | OSError) -> None:
        self.writing.remove(writing)
        if run := self.account(writing.run, result):
            run.used_at = run.read_at = self._clock()
        writing.index.end_file(writing.run, run, keep=not writing.is_cancelled)
        if not writing.is_overdue:
            writing.write.end(Outcome.DONE if run else Outcome.UNAVAILABLE)
        writing.write.release()

    def cancel(self, erasure: Erasure) -> None:
        for each in self.writing:
            each.is_cancelled |= erasure.matches(each.run.layout, each.run.salt)

    def check_deadlines(self) -> None:
        for each in self.writing:
            if not each.is_overdue and self._clock() > each.run.used_at + WRITE_SECONDS:
                each.is_overdue = True
                each.write.end(Outcome.UNAVAILABLE)
