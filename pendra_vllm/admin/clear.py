"""Erases copies wherever they are, and says what it couldn't reach. It blocks its caller."""

import time

from ..ipc import protocol as p
from ..ipc.home import Home
from . import control, inventory
from .offline import erase_folders, known_folders

CLEAR_SECONDS = 3600.0  # The keeper gives up by itself on whatever makes no progress.
RETURN_SECONDS = 4.0  # For engines that have just lost their keeper.
MENDING_SECONDS = 0.6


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


def namespaces_in_use(home: Home) -> list[str]:
    """Raises if a running engine hasn't said which is its own."""
    starting = set(home.running_engines("starting").values())  # First, as the engine goes on.
    found = inventory.fetch(home, p.Clear(namespace=""))  # Which lists nothing.
    attached = set(map(home.engine_file, found.engines))
    unknown = {pid for file, pid in home.running_engines().items() if file not in attached}
    if pids := sorted(starting | unknown | set(map(str, found.starting))):
        raise OSError(
            f"Nothing was erased: the engine with pid {', '.join(pids)} is still starting, or has "
            "no keeper, so nobody can tell which copies it will use."
        )
    return [layout.namespace for layout in found.in_use]


def clear(home: Home, request: p.Clear) -> p.Cleared:
    try:
        result = _ask_keeper(home, request)
    except OSError as error:
        result = p.Cleared(0, 0, [f"RAM and the engines can't be reached: {error}"])
    others = (path for path in known_folders(home) if str(path) not in result.folders)
    result.add(erase_folders(home, others, request))
    if not home.path.is_dir() and not result.disk_bytes:
        result.problems.append(
            f"there is no home at {home.path}. If the engines use another, set PENDRA_VLLM_HOME"
        )
    return result
