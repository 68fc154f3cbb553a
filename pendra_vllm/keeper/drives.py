"""Opens, sizes and closes the cache folders, on the keeper's loop. Only threads touch a drive.

One folder is the disk tier. Any other that this home has used stays open while it holds copies,
so that they still expire and can be erased.
"""

import logging
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..rules import budgets
from ..rules.budgets import Capacity, DiskBudget
from ..rules.settings import Settings
from ..tiers.disk import DiskTier, Doomed
from ..tiers.folder import SUBFOLDER, Folder, FolderBusy
from .cache import Cache
from .readings import Readings

logger = logging.getLogger(__name__)

CHORES_SECONDS = 1.0
HUNG_SECONDS = 10.0


@dataclass(eq=False)
class Place:
    """A cache folder, by its real path."""

    path: Path
    disk: DiskTier | None = None
    drive: Capacity | None = None
    problem: str | None = None
    is_taken: bool = False  # By another keeper.
    unexplored: bool = True  # It isn't open, and may hold copies.
    erasures: list[tuple[Doomed, str]] = field(default_factory=list)  # For when it opens.
    looking_since: float | None = None
    looked_at: float = float("-inf")
    was_wanted: bool | None = None  # At the last look.
    held_then: int = 0  # As the drive was last read.


class _Look(NamedTuple):
    drive: Capacity | None
    folder: Folder | None  # None if it is absent, or no longer the one that is open.


class Drives:
    def __init__(self, cache: Cache, readings: Readings) -> None:
        self.places = {path: Place(path) for path in readings.used_folders}
        self.current: Place | None = None  # Known once the setting's links have been followed.
        self.budget = DiskBudget(0, "")
        self._cache, self._readings = cache, readings
        self._settings, self._wanted, self._configured = Settings(), False, False
        self._cache_dir: Path | None = None
        self._resolving_since: float | None = None
        self._empties_current = False
        self._erasures: list[tuple[Doomed, str]] = []  # For a folder that is being resolved.
        self._closing: list[DiskTier] = []

    @property
    def is_ready(self) -> bool:
        """Whether the disk tier has been opened, or found not to be usable."""
        place = self.current
        if self._resolving_since is not None or place is None:
            return False
        return place.disk is not None or place.was_wanted == self._wanted

    @property
    def is_exploring(self) -> bool:
        unexplored = (place.unexplored and not place.problem for place in self.places.values())
        return self._resolving_since is not None or any(unexplored)

    @property
    def problem(self) -> str | None:
        since = self._resolving_since or (self.current and self.current.looking_since)
        if since and self._cache.clock() - since > HUNG_SECONDS:
            return f"The drive of {self._cache_dir} doesn't answer"
        return self.current.problem if self.current else None

    @property
    def bytes_in_ram(self) -> int:
        """The disk tier's, if its drive is RAM. Until it is indexed, any of that may be ours."""
        return self._held(place) if (place := self._place_in_ram()) else 0

    @property
    def ram_taken(self) -> int:
        """What the RAM tier must leave to the disk tier's files."""
        place = self._place_in_ram()
        return max(self._held(place), self.budget.limit * self._wanted) if place else 0

    def _place_in_ram(self) -> Place | None:
        place = self.current
        return place if place and place.disk and place.drive and place.drive.in_memory else None

    def empty_if_moved(self) -> None:
        """Call before a new `cache_dir` that the user has set in place of this one."""
        self._empties_current = True

    def erase(self, doomed: Doomed, cause: str, thorough: bool) -> None:
        """In every folder. If `thorough`, they are searched for files that came from elsewhere."""
        if self._resolving_since is not None:
            self._erasures.append((doomed, cause))
        for place in self.places.values():
            if place.disk is not None:
                self._cache.slices.add(place.disk.erase(doomed, cause))
            elif thorough or place.unexplored:
                place.erasures.append((doomed, cause))
                place.unexplored, place.problem, place.looked_at = True, None, float("-inf")
                self._look(place)

    def govern(self, settings: Settings, configured: bool, wanted: bool) -> None:
        """`wanted`: an engine may use the disk. Unless `configured`, the sizes aren't known."""
        if self.current and (settings != self._settings or wanted != self._wanted):
            self.current.looked_at = float("-inf")
        self._settings, self._configured, self._wanted = settings, configured, wanted
        if (cache_dir := self._readings.home / settings.cache_dir) != self._cache_dir:
            self._cache_dir, self._resolving_since = cache_dir, self._cache.clock()
            resolve = partial(os.path.realpath, cache_dir)
            self._cache.jobs.run("drive", resolve, partial(self._resolved, cache_dir))
        is_needed = wanted or self._cache.saver.pending_blocks
        for place in self.places.values():
            disk, in_use = place.disk, place is self.current and is_needed
            if disk and not (in_use or disk.size or disk.busy or disk.scanner.unreadable):
                self._close(place)  # With nothing to expire, another keeper may have it.
            self._look(place)
        for disk in list(self._closing):
            if not disk.busy and not self._cache.saver.is_writing_to(disk):
                disk.folder.close()
                self._closing.remove(disk)
                self._cache.disks.remove(disk)

    def _resolved(self, cache_dir: Path, real: str | OSError) -> None:
        if cache_dir != self._cache_dir:
            return
        path = cache_dir if isinstance(real, OSError) else Path(real)
        if path not in self.places:
            self.places[path] = Place(path, erasures=list(self._erasures))
        left, self.current = self.current, self.places[path]
        if left is not self.current:
            self._cache.saver.cancel(lambda _: True)
            self._cache.saver.disk = self.current.disk
            if left and left.disk and self._empties_current:
                self._cache.slices.add(left.disk.erase(lambda _: True, "moved"))
        self._resolving_since, self._empties_current, self._erasures = None, False, []
        self.current.looked_at = float("-inf")
        self._look(self.current)

    def _look(self, place: Place) -> None:
        now, in_use = self._cache.clock(), place is self.current and self._wanted
        due = place.looking_since is None and now - place.looked_at >= CHORES_SECONDS
        # A folder that it has just left is still locked.
        leaving = any(disk.folder.root.parent == place.path for disk in self._closing)
        if not due or leaving or not (place.disk or place.unexplored or place is self.current):
            return
        place.looking_since = place.looked_at = now
        if disk := place.disk:
            disk.retry(self._settings.ttl)
            disk.stamp()
        work = partial(self._read, place.path, disk, in_use, place.unexplored)
        held, erasures = disk.size if disk else 0, len(place.erasures)

        def looked(look: _Look | OSError) -> None:
            place.looking_since, place.is_taken = None, isinstance(look, FolderBusy)
            place.was_wanted, place.held_then = in_use, held
            if isinstance(look, OSError):
                self._failed(place, look)
            else:
                self._take(place, disk, look, is_latest=len(place.erasures) == erasures)
            self._cache.on_disk_change()
            self._look(place)

        self._cache.jobs.run("drive", work, looked)

    def _read(self, path: Path, disk: DiskTier | None, in_use: bool, explore: bool) -> _Look:
        """In a thread."""
        drive = self._readings.read_drive(path)
        if disk is not None:
            return _Look(drive, disk.folder if disk.folder.is_intact() else None)
        has_room = budgets.disk_budget(self._settings, drive, 0).limit > 0
        if (in_use and has_room) or (explore and (path / SUBFOLDER).is_dir()):
            return _Look(drive, self._readings.open_folder(path))
        return _Look(drive, None)

    def _failed(self, place: Place, error: OSError) -> None:
        problem = f"Can't use {place.path}: {error.strerror or error}"
        if problem != place.problem:
            logger.warning("%s.", problem)
        place.problem = problem
        if place.is_taken:  # Its copies are that keeper's now.
            place.unexplored, place.erasures = False, []

    def _take(self, place: Place, disk: DiskTier | None, look: _Look, is_latest: bool) -> None:
        """`is_latest`: no erasure has come since the look began."""
        cache, place.drive, place.problem = self._cache, look.drive, None
        if disk is not None:
            if disk is place.disk and look.folder is None:
                self._close(place)
                place.unexplored, place.looked_at = True, float("-inf")
        elif look.folder is not None:
            place.disk = DiskTier(
                look.folder, cache.clock, cache.wall_clock, cache.jobs, cache.tally
            )
            cache.disks.append(place.disk)
            if place is self.current:
                cache.saver.disk = place.disk
            for erasure in place.erasures:
                cache.slices.add(place.disk.erase(*erasure))
            place.unexplored, place.erasures = False, []
        elif is_latest:
            place.unexplored, place.erasures = False, []

    def _close(self, place: Place) -> None:
        assert place.disk is not None
        logger.info("Leaving %s, with %d bytes in it.", place.disk.folder.root, place.disk.held)
        if place.disk is self._cache.disk:
            self._cache.saver.cancel(lambda _: True)
            self._cache.saver.disk = None
        self._closing.append(place.disk)
        place.disk = None

    def _held(self, place: Place) -> int:
        """Our own files must never pass for another program's: they would be evicted for it."""
        if place.disk is None:
            return 0
        if place.drive and not place.disk.indexed:
            return max(place.drive.total - place.drive.free, place.disk.size)
        return max(place.disk.size, place.held_then)

    def size(self, ram: int) -> None:
        """`ram` is the budget that files on tmpfs come out of."""
        if not self._configured or (place := self.current) is None or not self.is_ready:
            return
        budget = budgets.disk_budget(self._settings, place.drive, self._held(place))
        self.budget = budgets.within_ram(budget, place.drive, ram)
        self._cache.saver.budget.daily = budgets.daily_writes(self._settings, place.drive)
        if place.disk is not None:
            place.disk.limit, place.disk.is_sized = self.budget.limit, True
