"""Puts the reasons for misses into words, for `status`, `requests` and the console alike."""

from collections.abc import Mapping
from typing import NamedTuple

from ..ipc import protocol as p
from ..ipc.home import Home
from ..rules.reasons import MEANINGS
from . import control

TIERS = {"gpu": "pool", "ram": "RAM", "disk": "disk", "shared": "shared"}


class Row(NamedTuple):
    reason: str
    tokens: int
    share: float  # Of all prompt tokens.
    meaning: str


def rows(missed: Mapping[str, int] | None, prompt_tokens: int | None) -> list[Row]:
    """The largest first."""
    counts = sorted((missed or {}).items(), key=lambda each: -each[1])
    return [Row(x, n, n / (prompt_tokens or n), MEANINGS.get(x, "")) for x, n in counts if n]


def show_parts(tokens: Mapping[str, int]) -> str:
    """Such as "1,024 pool, 96 RAM"."""
    largest_first = sorted(tokens.items(), key=lambda each: -each[1])
    return ", ".join(f"{n:,} {TIERS.get(name, name)}" for name, n in largest_first) or "0"


def recent_requests(home: Home, id: str, most: int) -> list[p.Served] | None:
    """The newest first. None if no keeper is running."""
    reply = control.call(home, p.GetServed(p.short_id(id), most), p.NoteServed)
    return reply.requests if reply else None
