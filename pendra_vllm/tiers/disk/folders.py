"""Opens, sizes and closes the cache folders, on the keeper's loop. Only threads touch a drive.

One folder is the disk tier. Any other that this home has used stays open while it holds copies,
so that they still expire and can be erased.
"""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from ...rules import budgets
from ...rules.budgets import Capacity, DiskBudget
from ...rules.settings import Settings
from ..base import Erasure
from ..context import Context
from ..kept import Kept
from .folder import Folder, FolderBusy
from .index import FolderIndex
from .writer import Writer

logger = logging.getLogger(__name__)

CHORES_SECONDS = 1.0
HUNG_SECONDS = 10.0
_Look = tuple[Capacity | None, Folder | None]  # No folder if it is absent, or has been replaced.


class Drives(Protocol):
    """These may hang."""

    def read(self, path: Path) -> Capacity | None: ...
    def open(self, path: Path, create: bool) -> Folder | None: ...


@dataclass(eq=False)
class Place:
    """A cache folder, by its real path."""

    path: Path
    index: FolderIndex | None = None
    drive: Capacity | None = None
    problem: str | None = None
    is_taken: bool = False  # By another keeper.
    unexplored: bool = True  # It isn't open, and may hold copies.
    erasures: list[Erasure] = field(default_factory=list)  # For when it opens.
    looking_since: float | None = None
    looked_at: float = -math.inf
    was_wanted: bool | None = None  # At the last look.
    held_then: int = 0  # As the drive was last read.

    @property
    def held(self) -> int:
        """Our own files must never pass for another program's: they would be evicted for it."""
        if self.index is None:
            return 0
        if self.drive and not self.index.indexed:
            return max(self.drive.total - self.drive.free, self.index.size)
        return max(self.index.size, self.held_then)


class Folders:
    def __init__(
        self, context: Context, drives: Drives, used: Iterable[Path], writer: Writer
    ) -> None:
        self.places = {path: Place(path) for path in used}
        self.indexes: list[FolderIndex] = []  # Of every open folder.
        self.kept = Kept()
        self.budget = DiskBudget(0, "")
        self.on_change: Callable[[], None] = lambda: None
        self._context, self._drives, self._writer = context, drives, writer
        self._current: Place | None = None  # Known once the setting's links have been followed.
        self._settings, self._wanted = Settings(), False
        self._cache_dir: Path | None = None
        self._resolving_since: float | None = None
        self._empties_current = False
        self._erasures: list[Erasure] = []  # For a folder that is being resolved.
        self._closing: list[FolderIndex] = []

    @property
    def index(self) -> FolderIndex | None:
        """The disk tier's."""
        return self._current.index if self._current else None

    @property
    def is_ready(self) -> bool:
        """Whether the disk tier has been opened, or found not to be usable."""
        if self._resolving_since is not None or (place := self._current) is None:
            return False
        return place.index is not None or place.was_wanted == self._wanted

    @property
    def is_exploring(self) -> bool:
        unexplored = (place.unexplored and not place.problem for place in self.places.values())
        return self._resolving_since is not None or any(unexplored)

    @property
    def is_indexed(self) -> bool:
        return self.is_ready and not self.is_exploring and all(x.indexed for x in self.indexes)

    @property
    def problem(self) -> str | None:
        since = self._resolving_since or (self._current and self._current.looking_since)
        if since and self._context.clock() - since > HUNG_SECONDS:
            return f"The drive of {self._cache_dir} doesn't answer"
        return self._current.problem if self._current else None

    @property
    def bytes_in_ram(self) -> int:
        """The disk tier's, if its drive is RAM. Until it is indexed, any of that may be ours."""
        return place.held if (place := self._place_in_ram()) else 0

    @property
    def ram_taken(self) -> int:
        """What the RAM tier must leave to the disk tier's files."""
        place = self._place_in_ram()
        return max(place.held, self.budget.limit * self._wanted) if place else 0

    def _place_in_ram(self) -> Place | None:
        place = self._current
        return place if place and place.index and place.drive and place.drive.in_memory else None

    def empty_if_moved(self) -> None:
        """Call before a new `cache_dir` that the user has set in place of this one."""
        self._empties_current = True

    def erase(self, erasure: Erasure) -> None:
        if self._resolving_since is not None:
            self._erasures.append(erasure)
        for place in self.places.values():
            if place.index is not None:
                place.index.erase(erasure)
            elif erasure.thorough or place.unexplored:
                place.erasures.append(erasure)
                place.unexplored, place.problem, place.looked_at = True, None, -math.inf
                self._look(place)

    def leftovers(self) -> Iterator[str]:
        """Why an erasure can't be shown to be whole."""
        if self._resolving_since is not None:
            yield "the cache folder's drive doesn't answer"
        for place in self.places.values():
            if place.index is None and (place.unexplored or place.is_taken):
                yield place.problem or f"the drive of {place.path} doesn't answer"
        for index in self.indexes:
            yield from index.leftovers()

    def govern(self, settings: Settings, cache_dir: Path, wanted: bool, keep_open: bool) -> None:
        """`wanted`: an engine may use the disk."""
        if self._current and (settings != self._settings or wanted != self._wanted):
            self._current.looked_at = -math.inf
        self._settings, self._wanted = settings, wanted
        if cache_dir != self._cache_dir:
            self._cache_dir, self._resolving_since = cache_dir, self._context.clock()
            resolve = partial(os.path.realpath, cache_dir)
            self._context.jobs.run("drive", resolve, partial(self._resolved, cache_dir))
        for place in self.places.values():
            index, in_use = place.index, place is self._current and (wanted or keep_open)
            in_use |= place.looking_since is not None  # A thread has its descriptor.
            if index and not (in_use or index.size or index.busy or index.scanner.unreadable):
                self._close(place)  # With nothing to expire, another keeper may have it.
            self._look(place)
        for index in [index for index in self._closing if not index.busy]:
            index.folder.close()
            self._closing.remove(index)
            self.indexes.remove(index)

    def _resolved(self, cache_dir: Path, real: str | OSError) -> None:
        if cache_dir != self._cache_dir:
            return
        path = cache_dir if isinstance(real, OSError) else Path(real)
        place = self.places.setdefault(path, Place(path, erasures=list(self._erasures)))
        if self._empties_current and (left := self.index) and place is not self._current:
            self._writer.cancel(erasure := Erasure(lambda *_: True, "moved"))
            left.erase(erasure)
        self._current, place.looked_at = place, -math.inf
        self._writer.forget_error()
        self._context.stats.journal.start_afresh()
        self._resolving_since, self._empties_current, self._erasures = None, False, []
        self._look(place)

    def _look(self, place: Place) -> None:
        now, in_use = self._context.clock(), place is self._current and self._wanted
        due = place.looking_since is None and now - place.looked_at >= CHORES_SECONDS
        # A folder that it has just left is still locked.
        leaving = any(index.folder.root.parent == place.path for index in self._closing)
        if not due or leaving or not (place.index or place.unexplored or place is self._current):
            return
        place.looking_since = place.looked_at = now
        if index := place.index:
            index.retry(self._settings.ttl)
            index.stamp()
        held, erasures, explore = index.size if index else 0, len(place.erasures), place.unexplored

        def look() -> _Look:
            drive = self._drives.read(place.path)
            if index is not None:
                return drive, index.folder if index.folder.is_intact() else None
            create = in_use and budgets.disk_budget(self._settings, drive, 0).limit > 0
            return drive, self._drives.open(place.path, create) if create or explore else None

        def looked(found: _Look | OSError) -> None:
            place.looking_since, place.is_taken = None, isinstance(found, FolderBusy)
            place.was_wanted, place.held_then = in_use, held
            if isinstance(found, OSError):
                self._failed(place, found)
            else:
                self._take(place, index, found, is_latest=len(place.erasures) == erasures)
            self.on_change()
            if place.looked_at == -math.inf:  # Something has changed meanwhile.
                self._look(place)

        self._context.jobs.run("drive", look, looked)

    def _failed(self, place: Place, error: OSError) -> None:
        problem = f"Can't use {place.path}: {error.strerror or error}"
        if problem != place.problem:
            logger.warning("%s.", problem)
        place.problem = problem
        if place.is_taken:  # Its copies are that keeper's now.
            place.unexplored, place.erasures = False, []

    def _take(self, place: Place, index: FolderIndex | None, look: _Look, is_latest: bool) -> None:
        """`is_latest`: no erasure has come since the look began."""
        (place.drive, folder), place.problem = look, None
        if index is not None:
            if index is place.index and folder is None:
                self._close(place)
                place.unexplored, place.looked_at = True, -math.inf
            return
        if folder is not None:
            place.index = FolderIndex(folder, self.kept, self._context)
            self.indexes.append(place.index)
            for erasure in place.erasures:
                place.index.erase(erasure)
            if not any(erasure.thorough for erasure in place.erasures):  # Which have begun a scan.
                place.index.scanner.scan()
        if folder is not None or is_latest:
            place.unexplored, place.erasures = False, []

    def _close(self, place: Place) -> None:
        assert place.index is not None
        logger.info("Leaving %s, with %d bytes in it.", place.index.folder.root, place.index.held)
        self._closing.append(place.index)
        place.index = None
        self._context.stats.journal.start_afresh()

    def size(self, ram: int) -> None:
        """`ram` is the budget that files on tmpfs come out of."""
        if (place := self._current) and self.is_ready:
            budget = budgets.disk_budget(self._settings, place.drive, place.held)
            self.budget = budgets.within_ram(budget, place.drive, ram)
            self._writer.set_budget(budgets.daily_writes(self._settings, place.drive))
            if place.index is not None:
                place.index.set_limit(self.budget.limit, self._settings.tenant_share)
