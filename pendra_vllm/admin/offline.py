"""Reads and changes the cache folders where no keeper does, in the caller's thread."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..ipc import protocol as p
from ..ipc.home import Home, own_variables
from ..keeper.drives import HomeDrives
from ..rules.settings import Settings, SettingsError
from ..tiers.base import Erasure
from ..tiers.context import Context, Lane, T, TierStats
from ..tiers.disk.folder import SUBFOLDER
from ..tiers.disk.store import DiskStore


class NoKeeper(msgspec.Struct):
    """What is known without one, under the names that its status has."""

    mode: str
    cache_dir: str
    tiers: dict[str, p.TierStatus]
    unreadable_files: int
    other_folders: dict[str, int]
    engines: list[p.EngineStatus] = []
    keeper_pid: None = None
    pending_writes: None = None
    unified_memory: None = None
    settings_problem: None = None
    divergence_lost_tokens: None = None
    prompt_tokens: None = None
    token_hit_rate: None = None
    missed_tokens: None = None


def known_folders(home: Home) -> list[Path]:
    """By their real paths: those used before, and those that the settings name."""
    folders = HomeDrives(home, will_write=False).used_folders()
    for variables in ({}, own_variables()):
        with contextlib.suppress(SettingsError):  # Erasure mustn't wait for a file to be mended.
            folders.append(Path(os.path.realpath(home.cache_dir(home.settings(variables)))))
    return list(dict.fromkeys(folders))


def saved_bytes(folder: Path, before: float = float("inf")) -> tuple[int, int]:
    """Of the files last read before then, and how many files or folders can't be read."""
    size, errors = 0, list[OSError]()
    for at, _, names in os.walk(folder / SUBFOLDER, onerror=errors.append):
        for path in (Path(at, name) for name in names if name.endswith(".kv")):
            with contextlib.suppress(OSError):
                size += found.st_size if (found := path.stat()).st_mtime < before else 0
            errors += [] if os.access(path, os.R_OK) else [PermissionError()]
    return size, sum(not isinstance(e, FileNotFoundError | NotADirectoryError) for e in errors)


def held_elsewhere(home: Home, own: Path) -> dict[str, int]:
    others = (path for path in known_folders(home) if str(path) != os.path.realpath(own))
    return {str(path): size for path in others if (size := saved_bytes(path)[0])}


def without_keeper(home: Home) -> NoKeeper:
    settings = home.settings(own_variables())
    held, unreadable = saved_bytes(folder := home.cache_dir(settings))
    problem = f"Cache files can't be read ({unreadable:,})" if unreadable else None
    tiers = {"gpu": p.TierStatus(), "ram": p.TierStatus()}
    tiers["disk"] = p.TierStatus(held, problem=problem)
    return NoKeeper(settings.mode, str(folder), tiers, unreadable, held_elsewhere(home, folder))


class _InlineJobs:
    def run(self, lane: Lane, work: Callable[[], T], then: Callable[[T | OSError], Any]) -> None:
        try:
            result: T | OSError = work()
        except OSError as error:
            result = error
        then(result)


@contextlib.contextmanager
def _opened(home: Home, folders: Iterable[Path]) -> Iterator[DiskStore]:
    context = Context(time.monotonic, time.time, _InlineJobs(), TierStats())
    disk = DiskStore(context, HomeDrives(home, will_write=False), folders)
    try:
        yield disk
    finally:
        for index in disk.folders.indexes:
            index.folder.close()


def erase_folders(home: Home, folders: Iterable[Path], request: p.Clear) -> p.Cleared:
    with _opened(home, folders) as disk:
        disk.erase(erasure := Erasure(request.matches, "cleared", True, request.takes_all))
        while erasure.problems is None:
            disk.advance()
    return p.Cleared(0, erasure.erased_bytes, erasure.problems, erasure.places)


def trim_folders(home: Home, settings: Settings, key: str, ram: int) -> None:
    """To this one setting alone, since an engine's variables may override the others."""
    ttl = settings.ttl if key == "ttl" else float("inf")
    with _opened(home, known_folders(home)) as disk:
        disk.folders.govern(replace(settings, ttl=ttl), home.cache_dir(settings), False, True)
        while disk.has_work:
            disk.advance()
        if key != "ttl":
            disk.folders.size(ram)
        while disk.expire(ttl)[1] or disk.has_work:
            disk.advance()
