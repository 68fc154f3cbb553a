"""The panels that need more than the status: the advice, recent requests and the inventory."""

import functools
import time
from typing import NamedTuple

from ..admin import advice, inventory, reasons
from ..ipc import protocol as p
from ..ipc.home import Home

REQUESTS, TENANT_ROWS = 10, 8
SCAN_SECONDS = 20  # With no keeper, an inventory reads every file's header.


class Advice(NamedTuple):
    by_tier: dict[str, list[advice.Row]]
    notes: list[advice.Note]


def _advice(home: Home) -> Advice | None:
    if (seen := advice.fetch_advice(home)) is None:
        return None
    by_tier: dict[str, list[advice.Row]] = {}
    for row in advice.rows(seen):
        by_tier.setdefault(row.tier, []).append(row)
    return Advice(by_tier, advice.notes(seen))


def _groups(home: Home) -> list[inventory.Group]:
    return inventory.groups(home, inventory.fetch(home, p.Clear(), may_be_old=True))


@functools.lru_cache(1)
def _saved_groups(home: Home, saved_bytes: int | None, period: float) -> list[inventory.Group]:
    return _groups(home)


def panels(
    home: Home, has_keeper: bool, saved_bytes: int | None, is_operator: bool
) -> dict[str, object]:
    """Request ids and tenants are only for a visitor with the token."""
    requests, groups = None, None
    if is_operator and has_keeper:
        requests, groups = reasons.recent_requests(home, "", REQUESTS) or [], _groups(home)
    elif is_operator:
        requests, groups = [], _saved_groups(home, saved_bytes, time.monotonic() // SCAN_SECONDS)
    return {
        "advised": _advice(home) if has_keeper else None,
        "requests": requests,
        "groups": groups,
    }
