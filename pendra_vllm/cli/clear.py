"""`pendra-vllm clear`: erases copies wherever they are, and says what it couldn't reach."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..keeper import protocol as p
from ..keeper.home import Home, own_variables
from ..rules.settings import SettingsError
from ..rules.units import show_size
from ..tiers.context import Lane, T, Tally
from ..tiers.disk import DiskTier, footprint
from ..tiers.folder import SUBFOLDER, Folder, Run
from . import control
from .output import printable

CLEAR_SECONDS = 3600.0  # The keeper gives up by itself on whatever makes no progress.
RETURN_SECONDS = 4.0  # For engines that have just lost their keeper.
MENDING_SECONDS = 0.6


class _InlineJobs:
    def run(self, lane: Lane, work: Callable[[], T], then: Callable[[T | OSError], Any]) -> None:
        try:
            result: T | OSError = work()
        except OSError as error:
            result = error
        then(result)


def known_folders(home: Home) -> list[Path]:
    """By their real paths: those used before, and those that the settings name."""
    folders = home.used_folders()
    for variables in ({}, own_variables()):
        with contextlib.suppress(SettingsError):  # Erasure mustn't wait for a file to be mended.
            folders.append(Path(os.path.realpath(home.cache_dir(home.settings(variables)))))
    return list(dict.fromkeys(folders))


def erase_folders(folders: Iterable[Path], request: p.Clear) -> p.Cleared:
    """Those that no keeper holds."""
    result = p.Cleared(0, 0)

    def takes(run: Run) -> bool:
        taken = request.matches(run.header.layout, run.header.salt)
        result.disk_bytes += footprint(run.size) * taken
        return taken

    for path in folders:
        result.folders.append(str(path))
        try:
            if (path / SUBFOLDER).is_dir():
                with contextlib.closing(Folder(path)) as folder:
                    disk = DiskTier(folder, time.time, time.time, _InlineJobs(), Tally())
                    list(disk.erase(takes, "cleared"))
                    disk.scanner.retry(math.inf if request.takes_all else -math.inf)
                    while disk.has_work:
                        disk.advance()
                    result.problems += disk.leftovers()
        except OSError as error:
            result.problems.append(f"Can't use {path}: {error.strerror or error}")
    return result


def _ask_keeper(home: Home, request: p.Clear) -> p.Cleared:
    """Again while an engine is unaccounted for, since it may be on its way back."""
    if not home.lock_file.exists():  # A keeper that has lost its lock and socket leaves no trace.
        time.sleep(MENDING_SECONDS)
    result, deadline = p.Cleared(0, 0), time.monotonic() + RETURN_SECONDS
    while True:
        result.add(control.call(home, request, p.Cleared, CLEAR_SECONDS) or p.Cleared(0, 0))
        reached = set(map(home.engine_file, result.engines))
        missing = [pid for file, pid in home.running_engines().items() if file not in reached]
        if not missing or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    result.problems += [
        f"the engine with pid {pid} has no keeper, so its pool may hold copies" for pid in missing
    ]
    return result


def clear(home: Home, request: p.Clear) -> p.Cleared:
    try:
        result = _ask_keeper(home, request)
    except OSError as error:
        result = p.Cleared(0, 0, [f"RAM and the engines can't be reached: {error}"])
    others = (path for path in known_folders(home) if str(path) not in result.folders)
    result.add(erase_folders(others, request))
    if not home.path.is_dir() and not result.disk_bytes:
        result.problems.append(
            f"there is no home at {home.path}. If the engines use another, set PENDRA_VLLM_HOME"
        )
    return result


def show(home: Home, request: p.Clear, result: p.Cleared, as_json: bool) -> None:
    if as_json:
        names = ("ram_bytes", "disk_bytes", "folders", "pools", "problems")
        print(json.dumps({"home": str(home.path)} | {n: getattr(result, n) for n in names}))
        return
    if result.ram_bytes or result.disk_bytes:
        disk = show_size(result.disk_bytes, decimal=True)
        print(f"Erased {show_size(result.ram_bytes)} from RAM and {disk} from disk.")
    elif not result.problems:
        print("There were no copies." if request.takes_all else "No copies match.")
    places = [f"the home {home.path}", *result.folders, *(f"the pool of {x}" for x in result.pools)]
    print("Looked in:", *(f"  {printable(place)}" for place in places), sep="\n")
