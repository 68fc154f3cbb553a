"""`pendra-vllm ls`: what is held, by model, tenant, tier and age."""

import contextlib
import json

import msgspec
from rich import box
from rich.table import Column, Table

from ..admin import inventory, shared
from ..admin.control import fetch_status
from ..admin.offline import without_keeper
from ..ipc import protocol as p
from ..ipc.drives import KeyStatus, show_drive, show_key
from ..ipc.home import Home
from ..rules.settings import SettingsError
from ..rules.units import printable
from .output import console


def _as_json(group: inventory.Group, row: p.Held) -> dict[str, object]:
    ages = zip([*p.AGES, None], row.by_age, strict=True)
    return {
        "model": group.layout.name,
        "namespace": group.layout.namespace,
        "tenant": None if row.salt is None else row.salt.hex(),
        "tier": row.tier,
        "held_bytes": row.size,
        "kept_bytes": row.kept,
        "by_age": [{"under_seconds": seconds, "bytes": size} for seconds, size in ages],
        "usable": group.is_usable,
        "differs": group.why_not,
    }


def print_groups(groups: list[inventory.Group]) -> None:
    out = console()
    for group in groups:
        out.print(printable(f"{group.layout.name}. {inventory.verdict(group)}."), soft_wrap=True)
        columns = (Column(heading, justify="right") for heading in inventory.HEADINGS[1:])
        table = Table("Tenant", "Tier", *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
        for row in group.rows:
            table.add_row(inventory.tenant(row), *inventory.cells(row))
        out.print(table)


def show(home: Home, which: p.Clear, as_json: bool) -> None:
    groups = inventory.groups(home, found := inventory.fetch(home, which))
    drives, key = [], KeyStatus()
    with contextlib.suppress(SettingsError):  # The copies are listed all the same.
        status = fetch_status(home) or without_keeper(home)
        drives, key = status.drives, status.key
    if as_json:
        rows = [_as_json(group, row) for group in groups for row in group.rows]
        facts = {"copies": rows, "indexed": found.is_indexed, "drives": drives, "key": key}
        print(json.dumps(msgspec.to_builtins(facts), indent=2))
        return
    print_groups(groups)
    if groups:
        print("Ages are since the last use. A tenant is a salt's digest: --salt finds one.")
    else:
        print("There are no copies." if which.takes_all else "No copies match.")
    for line in [*map(show_drive, drives if len(drives) > 1 else ()), *show_key(key)]:
        print(printable(line))
    if store := shared.address(home):
        print(f"Of the shared store at {printable(store)}, this is what was lately sent or found.")
    if not found.is_indexed:
        print("The keeper has yet to read all of the cache folder, so there may be more.")
