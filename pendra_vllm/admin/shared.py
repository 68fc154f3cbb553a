"""Reaches the shared store from a command, where no keeper does. It blocks its caller."""

import contextlib
import time
from collections.abc import Iterator

from ..ipc import protocol as p
from ..ipc.home import Home
from ..keeper.erasure import scope_of
from ..rules.settings import Settings
from ..tiers.base import Erasure
from ..tiers.context import Context, TierStats
from ..tiers.keyring import Keyring
from ..tiers.shared.store import SharedStore
from . import inventory
from .effect import in_effect
from .offline import InlineJobs


@contextlib.contextmanager
def opened(home: Home, settings: Settings, to_erase: bool = False) -> Iterator[SharedStore]:
    context = Context(time.monotonic, time.time, InlineJobs(), TierStats())
    (keyring := Keyring(context)).follow(home.key_file(settings))
    store = SharedStore(context, keyring, *(home.shared_record() if to_erase else ()))
    store.govern(settings)
    try:
        store.advance()
        yield store
    finally:
        store.govern(Settings())


def address(home: Home) -> str | None:
    """Of the store that this host uses, without its password."""
    with contextlib.suppress(OSError, ValueError):
        shared = in_effect(home, broken_ok=True).settings.shared
        return None if shared == "off" else str(shared)
    return None


def weights_of(home: Home, request: p.Clear) -> list[str]:
    """The store knows a model only by its weights, so ask before the local copies are gone."""
    found = inventory.fetch(home, p.Clear(model_names=request.model_names))
    layouts = [*found.in_use, *(row.layout for row in found.rows)]
    return sorted({layout.weights for layout in layouts if request.matches_model(layout)})


def finish_erasure(home: Home, request: p.Clear, result: p.Cleared) -> None:
    """Adds to `result` what a keeper hasn't done."""
    if request.model_names and not request.weights:
        result.problems.append(
            "this host has no engine or copy of that model, so it can't name it in the shared "
            "store. Run this where it is served, or without --model"
        )
    elif not any(place.startswith("the shared store") for place in result.folders):
        erasure = Erasure(request.matches, "cleared", thorough=True, scope=scope_of(request))
        with opened(home, in_effect(home).settings, to_erase=True) as store:
            store.erase(erasure)
            while erasure.problems is None:
                store.advance()
        problems, count = erasure.problems, erasure.erased_objects
        result.add(p.Cleared(0, 0, problems, erasure.places, shared_blocks=count))
