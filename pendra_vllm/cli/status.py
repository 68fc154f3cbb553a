"""`pendra-vllm status`: the breakdown by tier."""

import json
from datetime import datetime
from typing import Any

import msgspec
from rich import box
from rich.table import Table

from ..keeper import protocol as p
from ..keeper.home import Home, own_variables
from ..rules.units import show_size
from ..tiers.folder import SUBFOLDER
from .control import fetch_status
from .output import console, printable

_NAMES = {"gpu": "GPU pool", "ram": "RAM", "disk": "Disk"}


def _without_keeper(home: Home) -> dict[str, Any]:
    settings = home.settings(own_variables())
    folder = home.cache_dir(settings)
    tiers = {tier: p.TierStatus() for tier in _NAMES}
    tiers["disk"].held_bytes = sum(f.stat().st_size for f in folder.glob(f"{SUBFOLDER}/*/*/*.kv"))
    return {
        "keeper_pid": None,
        "mode": settings.mode,
        "cache_dir": str(folder),
        "pending_writes": None,
        "tiers": msgspec.to_builtins(tiers),
        "engines": [],
        "unified_memory": None,
    }


def read(home: Home) -> dict[str, Any]:
    if (status := fetch_status(home)) is None:
        return _without_keeper(home)
    return {name: msgspec.to_builtins(getattr(status, name)) for name in status.__struct_fields__}


def _count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _together(pool: dict[str, Any], ram: dict[str, Any]) -> dict[str, Any]:
    """Where the GPU shares the host's memory, the pool and the RAM tier are one row."""
    sums = ("held_bytes", "limit_bytes", "reused_tokens", "hits")
    both = {name: (pool[name] or 0) + (ram[name] or 0) for name in sums}
    lookups = max(pool["lookups"] or 0, ram["lookups"] or 0)
    return ram | both | {"lookups": lookups, "hits": min(both["hits"], lookups)}


def show(home: Home, as_json: bool) -> None:
    status = read(home)
    if as_json:
        print(json.dumps(status, indent=2))
        return
    out = console()
    if status["keeper_pid"] is None:
        out.print(f"Mode {status['mode']}. No keeper is running.")
    else:
        since = datetime.fromtimestamp(status["since"]).strftime("%Y-%m-%d %H:%M:%S")
        out.print(f"Mode {status['mode']}. Keeper pid {status['keeper_pid']}, up since {since}.")
    table = Table("Tier", box=box.SIMPLE_HEAD)
    for heading in ("Tokens reused", "Held", "Limit", "Hits of lookups"):
        table.add_column(heading, justify="right")
    notes = []
    rows = {name: status["tiers"][tier] for tier, name in _NAMES.items()}
    if status["unified_memory"]:
        rows = {"Memory": _together(rows.pop("GPU pool"), rows.pop("RAM")), **rows}
    for name, row in rows.items():
        sizes = [show_size(row[k], decimal=name == "Disk") for k in ("held_bytes", "limit_bytes")]
        hits = "-" if row["lookups"] is None else f"{row['hits']:,} of {row['lookups']:,}"
        table.add_row(name, _count(row["reused_tokens"]), *sizes, hits)
        notes += [f"{name} limit: {row['limit_source']}."] if row["limit_source"] else []
        notes += [f"{name}: {row['problem']}."] if row["problem"] else []
    out.print(table)
    notes.append(f"Cache folder: {status['cache_dir']}")
    if status["pending_writes"]:
        notes.append(f"{status['pending_writes']:,} blocks are waiting to be written.")
    if problem := status.get("settings_problem"):
        notes.append(f"The settings file is ignored until this is mended: {problem}")
    for engine in status["engines"]:
        density = ", ".join(filter(None, (engine["density"], engine["density_note"])))
        notes.append(
            f"Engine {engine['model']} (pid {engine['pid']}): {engine['mode']}, density {density}."
        )
    for note in notes:
        out.print(printable(note), soft_wrap=True)
