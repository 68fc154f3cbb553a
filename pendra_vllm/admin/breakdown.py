"""Puts each tier's figures into words, for `status` and the console alike."""

from datetime import datetime
from typing import NamedTuple

import msgspec

from ..ipc.protocol import EngineStatus, TierStatus
from ..rules.units import show_count, show_size

NAMES = {"gpu": "GPU pool", "ram": "RAM", "disk": "Disk", "shared": "Shared"}
HEADINGS = ("Tokens reused", "Held", "Limit", "Hits of lookups", "Time saved")


class Row(NamedTuple):
    tier: str
    name: str
    cells: list[str]  # One for each heading.
    status: TierStatus


def show_time(moment: float) -> str:
    return datetime.fromtimestamp(moment).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def show_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    length, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
    return f"{seconds / length:,.1f} {unit}"


def whereabouts(engine: EngineStatus) -> str:
    return f"pid {engine.pid}" + f", port {engine.port}" * bool(engine.port)


def total(*values: float | None) -> float | None:
    """None only if none of them was measured."""
    measured = [value for value in values if value is not None]
    return sum(measured) if measured else None


def _together(pool: TierStatus, ram: TierStatus) -> TierStatus:
    names = ("held_bytes", "limit_bytes", "reused_tokens", "hits", "saved_seconds")
    sums = {name: total(getattr(pool, name), getattr(ram, name)) for name in names}
    both = msgspec.structs.replace(ram, **sums)
    if both.hits is not None:  # A request may have asked both, and hit in both.
        both.lookups = max(pool.lookups or 0, ram.lookups or 0)
        both.hits = min(both.hits, both.lookups)
    return both


def rows(tiers: dict[str, TierStatus], unified_memory: bool) -> list[Row]:
    """Where the GPU shares the host's memory, the pool and the RAM tier are one row."""
    named = {tier: (name, tiers[tier]) for tier, name in NAMES.items() if tier in tiers}
    if unified_memory:
        named["ram"] = "Memory", _together(named.pop("gpu")[1], tiers["ram"])
    found = []
    for tier, (name, of) in named.items():
        sizes = [show_size(x) for x in (of.held_bytes, of.limit_bytes)]
        hits = "-" if of.lookups is None else f"{of.hits:,} of {of.lookups:,}"
        cells = [show_count(of.reused_tokens), *sizes, hits, show_seconds(of.saved_seconds)]
        found.append(Row(tier, name, cells, of))
    return found
