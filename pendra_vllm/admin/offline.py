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
from ..ipc.drives import DriveStatus, KeyStatus, first_problem
from ..ipc.home import Home, own_variables
from ..keeper.drives import HomeDrives
from ..rules.settings import Settings, SettingsError, show_folders
from ..tiers.base import Erasure
from ..tiers.codec import Key
from ..tiers.context import Context, Lane, T, TierStats
from ..tiers.disk.folder import SUBFOLDER, runs_in
from ..tiers.disk.store import DiskStore
from ..tiers.keyring import read_key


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
    drives: list[DriveStatus] = []
    key: KeyStatus = KeyStatus()


def real_folders(home: Home, settings: Settings) -> dict[Path, Path]:
    """The name that the settings give each, by its real path."""
    found: dict[Path, Path] = {}
    for folder in home.cache_dirs(settings):
        found.setdefault(Path(os.path.realpath(folder)), folder)
    return found


def own_key(home: Home) -> Key | None:
    """By this shell's settings. Without it, encrypted files count as locked."""
    with contextlib.suppress(OSError, SettingsError):
        return read_key(path) if (path := home.key_file(home.settings(own_variables()))) else None
    return None


def _key_status(home: Home, settings: Settings) -> KeyStatus:
    key, problem, locked = None, None, list[int]()
    try:
        key = read_key(path) if (path := home.key_file(settings)) else None
    except OSError as error:
        problem = str(error)
    runs = (run for folder in known_folders(home) for run in runs_in(folder, key, locked))
    plain = sum(run.size for run in runs if not run.is_encrypted) * bool(path)
    return KeyStatus(str(path) if path else None, key is not None, problem, plain, len(locked))


def known_folders(home: Home) -> list[Path]:
    """By their real paths: those used before, and those that the settings name."""
    folders = HomeDrives(home, will_write=False).used_folders()
    for variables in ({}, own_variables()):
        with contextlib.suppress(SettingsError):  # Erasure mustn't wait for a file to be mended.
            folders += real_folders(home, home.settings(variables))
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


def held_elsewhere(home: Home, own: Iterable[Path | str]) -> dict[str, int]:
    real = set(map(os.path.realpath, own))
    others = (path for path in known_folders(home) if str(path) not in real)
    return {str(path): size for path in others if (size := saved_bytes(path)[0])}


def without_keeper(home: Home) -> NoKeeper:
    settings, drives, unreadable = home.settings(own_variables()), [], 0
    for folder in (folders := real_folders(home, settings).values()):
        held, failing = saved_bytes(folder)
        problem = f"Cache files can't be read ({failing:,})" if failing else None
        drives.append(DriveStatus(str(folder), held, problem=problem))
        unreadable += failing
    key, held = _key_status(home, settings), sum(drive.held_bytes for drive in drives)
    tiers = {"gpu": p.TierStatus(), "ram": p.TierStatus()}
    tiers["disk"] = p.TierStatus(held, problem=first_problem(drives, key))
    named, others = show_folders(home.cache_dirs(settings)), held_elsewhere(home, folders)
    return NoKeeper(settings.mode, named, tiers, unreadable, others, drives=drives, key=key)


class InlineJobs:
    def run(self, lane: Lane, work: Callable[[], T], then: Callable[[T | OSError], Any]) -> None:
        try:
            result: T | OSError = work()
        except OSError as error:
            result = error
        then(result)


@contextlib.contextmanager
def _opened(home: Home, folders: Iterable[Path]) -> Iterator[DiskStore]:
    context = Context(time.monotonic, time.time, InlineJobs(), TierStats())
    disk = DiskStore(context, HomeDrives(home, will_write=False), folders)
    keyring = disk.keyring
    keyring.key = own_key(home)  # With no path, so that nothing is encrypted or refused here.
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
        disk.folders.govern(replace(settings, ttl=ttl), home.cache_dirs(settings), False, True)
        while disk.has_work:
            disk.advance()
        if key != "ttl":
            disk.folders.size(ram)
        for index in disk.folders.indexes:
            index.retry(ttl)  # What can't be read expires too.
        while disk.expire(ttl)[1] or disk.has_work:
            disk.advance()
