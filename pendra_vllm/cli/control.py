"""Orders for the keeper."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..keeper import protocol as p
from ..keeper.home import NO_KEEPER, Home, own_variables
from ..keeper.link import KeeperError, Link, call_keeper
from ..keeper.service import STOP_SECONDS
from ..tiers.context import Lane, T, Tally
from ..tiers.disk import DiskTier
from ..tiers.folder import SUBFOLDER, Folder


def _call(home: Home, message: p.Request, expected: type[p.M], timeout: float = 5) -> p.M | None:
    """None if no keeper is running."""
    try:
        return call_keeper(home, message, expected, timeout)
    except NO_KEEPER:
        return None


def fetch_status(home: Home) -> p.Status | None:
    return _call(home, p.GetStatus(), p.Status)


def reload(home: Home) -> bool:
    """Whether a keeper has taken the new settings."""
    return _call(home, p.Reload(), p.Done) is not None


def clear(home: Home, request: p.Clear) -> p.Cleared:
    cleared = _call(home, request, p.Cleared, timeout=600) or p.Cleared(0, 0)
    folder, status = home.cache_dir(home.settings(own_variables())), fetch_status(home)
    if status is None or Path(status.cache_dir) != folder:
        cleared.disk_bytes += erase_folder(folder, request)
    return cleared


class _InlineJobs:
    def run(self, lane: Lane, work: Callable[[], T], then: Callable[[T | OSError], Any]) -> None:
        then(work())


def erase_folder(cache_dir: Path, request: p.Clear) -> int:
    """For when no keeper holds the folder. Returns the bytes erased."""
    if not (cache_dir / SUBFOLDER).is_dir():
        return 0
    with contextlib.closing(Folder(cache_dir)) as folder:
        disk = DiskTier(folder, time.time, _InlineJobs(), Tally())
        disk.erase(lambda run: request.matches(run.header.layout, run.header.salt), "cleared")
        return disk.erased_bytes


def stop(home: Home) -> str:
    try:
        link = Link(home)  # With no greeting, so that it works on any version's keeper.
    except NO_KEEPER:
        return "No keeper is running."
    with contextlib.closing(link):
        link.ask(p.Stop())
        if not link.lost.wait(STOP_SECONDS + 5):
            raise KeeperError(f"the keeper doesn't stop. See {home.log_file}")
    return "The keeper has finished its writes and stopped."
