"""One cache folder, with its own threads, cap and queues. The keeper's loop owns it."""

import math
from pathlib import Path

from ...rules.budgets import Capacity, DiskBudget
from ...rules.rates import Rate
from ..base import Erasure
from ..context import Context
from .encrypter import Encrypter
from .index import FolderIndex
from .reader import Reader
from .writer import Writer

HUNG_SECONDS = 10.0
READS_BEHIND = "Reads from the drive hang, or are far behind"


class Place:
    def __init__(self, path: Path, context: Context, tier_rate: Rate) -> None:
        self.path, self.context = path, context  # Its real path.
        self.reader = Reader(context, tier_rate)
        self.writer = Writer(context, self.reader.drive_rate)
        self.encrypter = Encrypter(context, self.reader, self.writer)
        self.index: FolderIndex | None = None
        self.drive: Capacity | None = None
        self.budget = DiskBudget(0, "")
        self.is_written = False  # Of the folders on one drive, only one is.
        self.turn = 0.0  # The lowest is written next.
        self.problem: str | None = None
        self.is_taken = False  # By another keeper.
        self.unexplored = True  # It isn't open, and may hold copies.
        self.erasures: list[Erasure] = []  # For when it opens.
        self.looking_since: float | None = None
        self.looked_at = -math.inf
        self.was_wanted: bool | None = None  # At the last look.
        self.held_then = 0  # As the drive was last read.

    @property
    def device(self) -> object:
        """The same for all folders on one file system."""
        return self.drive.device if self.drive and self.drive.device is not None else self.path

    @property
    def held(self) -> int:
        """Our own files must never pass for another program's: they would be evicted for it."""
        if self.index is None:
            return 0
        if self.drive and not self.index.indexed:
            return max(self.drive.total - self.drive.free, self.index.size)
        return max(self.index.size, self.held_then)

    @property
    def is_in_ram(self) -> bool:
        return bool(self.index and self.drive and self.drive.in_memory)

    @property
    def outage(self) -> str | None:
        """Why it can't be counted on to take a write."""
        if self.looking_since and self.context.clock() - self.looking_since > HUNG_SECONDS:
            return f"The drive of {self.path} doesn't answer"
        behind = READS_BEHIND if self.index and self.reader.is_behind(self.index) else None
        return self.problem or self.writer.problem or behind

    @property
    def trouble(self) -> str | None:
        unreadable, error = self.index.unreadable() if self.index else (0, None)
        failing = f"Cache files can't be read ({unreadable:,}): {error.strerror}" if error else None
        return self.outage or self.budget.problem or failing or self.writer.budget_problem
