"""Opens, sizes and closes the cache folders, on the keeper's loop. Only threads touch a drive.

The folders that `cache_dir` names are the disk tier. Any other that this home has used stays open
while it holds copies, so that they still expire and can be erased.
"""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from ...rules import budgets
from ...rules.budgets import Capacity, DiskBudget, WriteBudget
from ...rules.rates import Rate
from ...rules.settings import Settings
from ..base import Erasure
from ..context import Context, Jobs
from ..kept import Kept
from ..keyring import Keyring
from .folder import Folder, FolderBusy
from .index import FolderIndex
from .place import HUNG_SECONDS, Place

logger = logging.getLogger(__name__)

CHORES_SECONDS = 1.0
KEY_SECONDS = 2.0  # How long a folder waits for the key file before it opens without.
RATE_VALID_SECONDS = 30.0
_Look = tuple[Capacity | None, Folder | None]  # No folder if it is absent, or has been replaced.


class Drives(Protocol):
    """These may hang."""

    def read(self, path: Path) -> Capacity | None: ...
    def open(self, path: Path, create: bool) -> Folder | None: ...


class Folders:
    def __init__(
        self, context: Context, drives: Drives, used: Iterable[Path], own_jobs: Callable[[], Jobs]
    ) -> None:
        self.places: dict[Path, Place] = {}
        self.named: dict[Path, Place | None] = {}  # None until its links have been followed.
        self.current: list[Place] = []  # Those of them that are known, each once.
        self.indexes: list[FolderIndex] = []  # Of every open folder.
        self.kept, self.keyring = Kept(), Keyring(context)
        self.read_rate = Rate(context.clock, RATE_VALID_SECONDS)
        self.may_encrypt = True
        self.on_change: Callable[[], None] = lambda: None
        self._context, self._drives, self._own_jobs = context, drives, own_jobs
        self._settings, self._wanted = Settings(), False
        self._named_at = self._had_key_at = context.clock()
        self._write_budgets: dict[object, WriteBudget] = {}  # By device.
        self._to_empty: list[Place] = []  # Unless they turn out to be named still.
        self._erasures: list[Erasure] = []  # For the folders that are being resolved.
        self._closing: list[FolderIndex] = []
        for path in used:
            self._place(path)

    def _place(self, path: Path) -> Place:
        if path not in self.places:
            context = self._context._replace(jobs=self._own_jobs())
            place = self.places[path] = Place(path, context, self.read_rate)
            place.erasures += self._erasures
        return self.places[path]

    @property
    def serving(self) -> list[tuple[Place, FolderIndex]]:
        """The disk tier's open folders."""
        return [(place, place.index) for place in self.current if place.index is not None]

    @property
    def is_scanned(self) -> bool:
        return bool(serving := self.serving) and all(index.indexed for _, index in serving)

    @property
    def _is_resolving(self) -> bool:
        return None in self.named.values()

    def _is_ready(self, place: Place) -> bool:
        return place.index is not None or place.was_wanted == self._wanted

    @property
    def is_ready(self) -> bool:
        """Whether each folder of the disk tier has been opened, or found not to be usable."""
        return bool(self.named) and all(x and self._is_ready(x) for x in self.named.values())

    @property
    def is_exploring(self) -> bool:
        unexplored = (place.unexplored and not place.problem for place in self.places.values())
        return self._is_resolving or any(unexplored)

    @property
    def is_indexed(self) -> bool:
        return self.is_ready and not self.is_exploring and all(x.indexed for x in self.indexes)

    def unresolved_problem(self, name: Path) -> str | None:
        hangs = self._context.clock() - self._named_at > HUNG_SECONDS
        return f"The drive of {name} doesn't answer" if hangs else None

    @property
    def bytes_in_ram(self) -> int:
        """The disk tier's, on drives that are RAM. Until it is indexed, any of that may be ours."""
        return sum(place.held for place in self.current if place.is_in_ram)

    @property
    def ram_taken(self) -> int:
        """What the RAM tier must leave to the disk tier's files."""
        limits = sum(place.budget.limit for place in self.current if place.is_in_ram)
        return max(self.bytes_in_ram, limits * self._wanted)

    def stop_encrypting(self) -> None:
        self.may_encrypt = False

    def empty_if_moved(self) -> None:
        """Call before a new `cache_dir` that the user has set in place of this one."""
        self._to_empty += self.current

    def erase(self, erasure: Erasure) -> None:
        if self._is_resolving:
            self._erasures.append(erasure)
        for place in self.places.values():
            self._erase_at(place, erasure)

    def _erase_at(self, place: Place, erasure: Erasure) -> None:
        place.writer.cancel(erasure)
        if place.index is not None:
            place.index.erase(erasure)
        elif erasure.thorough or place.unexplored:
            place.erasures.append(erasure)
            place.unexplored, place.problem, place.looked_at = True, None, -math.inf
            self._look(place)

    def leftovers(self) -> Iterator[str]:
        """Why an erasure can't be shown to be whole."""
        if self._is_resolving:
            yield "the cache folder's drive doesn't answer"
        for place in self.places.values():
            if place.index is None and (place.unexplored or place.is_taken):
                yield place.problem or f"the drive of {place.path} doesn't answer"
        for index in self.indexes:
            yield from index.leftovers()

    def has_key_of(self, index: FolderIndex) -> bool:
        wants_key = self.keyring.path is not None
        return index.folder.key is self.keyring.key and index.folder.wants_key == wants_key

    def govern(
        self, settings: Settings, cache_dirs: Sequence[Path], wanted: bool, keep_open: bool
    ) -> None:
        """`wanted`: an engine may use the disk."""
        if settings != self._settings or wanted != self._wanted:
            for place in self.current:
                place.looked_at = -math.inf
        self._settings, self._wanted = settings, wanted
        if not self.keyring.is_pending:
            self._had_key_at = self._context.clock()
        if list(dict.fromkeys(cache_dirs)) != list(self.named):
            self._rename(cache_dirs)
        for place in self.places.values():
            if (index := place.index) is None or place.looking_since is not None:
                continue  # A thread has its descriptor.
            in_use = place in self.current and (wanted or keep_open)
            if not self.has_key_of(index):
                self._reopen(place)
            elif not (in_use or index.size or index.busy or index.scanner.unreadable):
                self._close(place)  # With nothing to expire, another keeper may have it.
        for index in [index for index in self._closing if not index.busy]:
            index.folder.close()
            self._closing.remove(index)
            self.indexes.remove(index)
        for place in self.places.values():
            self._look(place)

    def _rename(self, names: Sequence[Path]) -> None:
        new = [name for name in dict.fromkeys(names) if name not in self.named]
        self.named = {name: self.named.get(name) for name in names}
        self._named_at = self._context.clock()
        self._follow_names()
        for name in new:
            resolve = partial(os.path.realpath, name)
            self._context.jobs.run("drive", resolve, partial(self._resolved, name))

    def _resolved(self, name: Path, real: str | OSError) -> None:
        if name in self.named:
            place = self.named[name] = self._place(
                name if isinstance(real, OSError) else Path(real)
            )
            place.looked_at = -math.inf
            place.writer.forget_error()
            self._follow_names()
            self._look(place)

    def _follow_names(self) -> None:
        self.current = list(dict.fromkeys(filter(None, self.named.values())))
        self._context.stats.journal.start_afresh()
        if not self._is_resolving:
            left, self._to_empty, self._erasures = set(self._to_empty) - set(self.current), [], []
            for place in (place for place in left if place.index):
                self._erase_at(place, Erasure(lambda *_: True, "moved", takes_all=True))

    def _look(self, place: Place) -> None:
        now, is_current = self._context.clock(), place in self.current
        in_use = is_current and self._wanted
        due = place.looking_since is None and now - place.looked_at >= CHORES_SECONDS
        # A folder that it has just left is still locked.
        leaving = any(index.folder.root.parent == place.path for index in self._closing)
        if not due or leaving or not (place.index or place.unexplored or is_current):
            return
        if self.keyring.is_pending and now - self._had_key_at < KEY_SECONDS:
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

        place.context.jobs.run("drive", look, looked)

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
            if index is place.index and (folder is None or not self.has_key_of(index)):
                self._reopen(place)
            return
        if folder is not None:
            folder.key, folder.wants_key = self.keyring.key, self.keyring.path is not None
            place.index = FolderIndex(folder, self.kept, place.context)
            place.writer.share_budget(self._write_budgets.setdefault(place.device, WriteBudget()))
            self.indexes.append(place.index)
            for erasure in place.erasures:
                place.index.erase(erasure)
            if not any(x.thorough or x.takes_all for x in place.erasures):  # Which begin a scan.
                place.index.scanner.scan()
        if folder is not None or is_latest:
            place.unexplored, place.erasures = False, []

    def _reopen(self, place: Place) -> None:
        assert place.index is not None
        place.erasures += place.index.binding  # They may match what couldn't be read till now.
        self._close(place)
        place.unexplored, place.looked_at, place.was_wanted = True, -math.inf, None

    def _close(self, place: Place) -> None:
        assert place.index is not None
        logger.info("Leaving %s, with %d bytes in it.", place.index.folder.root, place.index.held)
        self._closing.append(place.index)
        place.index = None
        self._context.stats.journal.start_afresh()

    def size(self, ram: int) -> None:
        """`ram` is the budget that files on tmpfs come out of."""
        drives: dict[object, list[Place]] = {}
        for place in filter(self._is_ready, self.current):
            drives.setdefault(place.device if place.index else place.path, []).append(place)
        ram //= max(sum(first.is_in_ram for first, *_ in drives.values()), 1)
        for places in drives.values():
            self._size_drive(places, ram)
        for place in (place for place in self.places.values() if place.index):
            place.writer.set_budget(budgets.daily_writes(self._settings, place.drive))

    def _size_drive(self, places: list[Place], ram: int) -> None:
        """The fullest of its folders is written. The others still serve, out of the same cap."""
        sizes = {place: place.index.size if place.index else 0 for place in places}
        main = max(places, key=sizes.__getitem__)
        budget = budgets.disk_budget(self._settings, main.drive, sum(x.held for x in places))
        budget = budgets.within_ram(budget, main.drive, ram)
        shares = DiskBudget(0, f"it is only read, since it is on one drive with {main.path}")
        for place in places:
            place.budget, place.is_written = budget if place is main else shares, place is main
            others = sum(sizes.values()) - sizes[main] if place is main else 0
            if place.index is not None:
                place.index.set_limit(max(budget.limit - others, 0), self._settings.tenant_share)
