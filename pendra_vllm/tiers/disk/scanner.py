"""Finds the files of a folder that its index lacks. The keeper's loop owns it."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from ..context import Context
from .folder import Folder, Run, Scan

_LISTING = ""  # Stands for the folder itself, among its bins.
LOCKED_RETRY_SECONDS = 300.0


class Scanner:
    def __init__(self, folder: Folder, is_known: Callable[[str], bool], context: Context) -> None:
        self.found: deque[Run] = deque()  # With their times by the wall clock.
        self.unreadable: dict[str, Scan] = {}  # By bin. They are tried again, and stay.
        self._running = 0
        self._folder, self._is_known = folder, is_known
        self._jobs, self._stats = context.jobs, context.stats
        self._clock, self._retried_at = context.clock, context.clock()

    @property
    def backlog(self) -> int:
        return self._running + len(self.found)

    @property
    def unreadable_bytes(self) -> int:
        return sum(scan.unreadable_bytes for scan in self.unreadable.values())

    @property
    def locked(self) -> int:
        return sum(scan.locked for scan in self.unreadable.values())

    @property
    def is_measured(self) -> bool:
        """Otherwise nothing says how much of the cap is left."""
        return all(scan.is_measured for scan in self.unreadable.values())

    def scan(self, stale_before: float = -math.inf) -> None:
        """A file that can't be read is deleted only if it is older than that."""

        def listed(bins: list[str] | OSError) -> None:
            if isinstance(bins, OSError):
                self._scanned(_LISTING, bins)
                return
            self._running -= 1
            self.unreadable = {name: s for name, s in self.unreadable.items() if name in bins}
            self._scan_bins(bins, stale_before)

        self._running += 1
        self._jobs.run("chores", self._folder.list_bins, listed)

    def retry(self, stale_before: float) -> None:
        if self._running:
            return
        if _LISTING in self.unreadable:
            self.scan(stale_before)
        elif self._clock() - self._retried_at > LOCKED_RETRY_SECONDS:
            self._retried_at = self._clock()
            self._scan_bins(list(self.unreadable), stale_before)
        else:  # Under a wrong key that would be every file, each second.
            bins = self.unreadable.items()
            due = [n for n, x in bins if x.unreadable > x.locked or x.oldest < stale_before]
            self._scan_bins(due, stale_before)

    def _scan_bins(self, bins: Iterable[str], stale_before: float) -> None:
        for name in bins:
            self._running += 1
            work = partial(self._folder.scan_bin, name, self._is_known, stale_before)
            self._jobs.run("chores", work, partial(self._scanned, name))

    def _scanned(self, name: str, scan: Scan | OSError) -> None:
        self._running -= 1
        if isinstance(scan, OSError):
            scan = Scan(unreadable=1, is_measured=False, error=scan)
        self._stats.disk_errors["damaged"] += scan.damaged
        self.found += scan.runs
        scan.runs = []
        is_new = self.unreadable.pop(name, None) is None
        if scan.error:
            self.unreadable[name] = scan
            if is_new and scan.unreadable > scan.locked:
                self._stats.note_disk_error("read", scan.error)
