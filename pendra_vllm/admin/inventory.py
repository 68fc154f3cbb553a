"""What is held, with a keeper or without, for `ls`, `clear` and the console. It blocks."""

import itertools
import time
from typing import NamedTuple

from ..ipc import descriptions
from ..ipc import protocol as p
from ..ipc.home import Home
from ..keeper.insight.inventory import Rows
from ..rules.keys import SlotLayout
from ..rules.units import show_duration, show_size
from ..tiers.disk.folder import runs_in
from ..tiers.disk.index import holding_of
from . import breakdown, control
from .offline import known_folders, own_key

WALK_SECONDS, INDEXING_SECONDS = 60.0, 30.0
AGES = [*(f"Under {show_duration(age)}" for age in p.AGES), "Older"]
HEADINGS = ["Tier", "Held", "Kept", *AGES]


class Group(NamedTuple):
    """The copies of one namespace."""

    layout: SlotLayout
    is_usable: bool
    why_not: str | None
    rows: list[p.Held]


def fetch(home: Home, which: p.Clear, may_be_old: bool = False) -> p.Inventory:
    request, deadline = p.GetInventory(which, may_be_old), time.monotonic() + INDEXING_SECONDS
    while found := control.call(home, request, p.Inventory, WALK_SECONDS):
        if found.is_indexed or may_be_old or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    found, rows = found or p.Inventory([], [], [], [], [], True), Rows(which, time.time())
    for folder in known_folders(home):
        if str(folder) not in found.folders:
            rows.add("disk", map(holding_of, runs_in(folder, own_key(home))))
            found.folders.append(str(folder))
    found.rows += rows.finish()
    return found


def groups(home: Home, inventory: p.Inventory) -> list[Group]:
    """Those in use first. In each, the largest tenant first."""
    found, sizes = [], {(x.layout.namespace, x.salt): x.size for x in reversed(inventory.rows)}

    def order(row: p.Held) -> tuple[object, ...]:
        size = 0 if row.salt is None else sizes[row.layout.namespace, row.salt]
        return row.layout.namespace, -size, row.salt or b"", list(breakdown.NAMES).index(row.tier)

    by_namespace = itertools.groupby(
        sorted(inventory.rows, key=order), lambda x: x.layout.namespace
    )
    for namespace, own in by_namespace:
        layout, why_not = (rows := list(own))[0].layout, None
        if not (is_usable := any(x.namespace == namespace for x in inventory.in_use)):
            running = next((x for x in inventory.in_use if x.is_same_model(layout)), None)
            why_not = descriptions.what_differs(home, layout, running) if running else None
        found.append(Group(layout, is_usable, why_not, rows))
    return sorted(found, key=lambda group: (not group.is_usable, group.layout.name))


def verdict(group: Group) -> str:
    if group.is_usable:
        return "A running engine can use these"
    if group.why_not:
        return f"Its running engine can't use these: {group.why_not}"
    return "No running engine can use these"


def tenant(row: p.Held) -> str:
    """Only a digest of each salt is kept."""
    return "all others" if row.salt is None else row.salt.hex()[:8] or "no salt"


def cells(row: p.Held) -> list[str]:
    """One for each heading."""
    sizes = (show_size(size) if size else "0" for size in (row.size, row.kept, *row.by_age))
    return [breakdown.NAMES[row.tier], *sizes]
