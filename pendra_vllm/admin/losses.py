"""What a change of the settings would delete, for `config set` and the console alike."""

import time
from collections import Counter
from pathlib import Path

from ..ipc.protocol import Clear
from ..rules.settings import Settings
from ..rules.units import show_duration, show_in_tiers, show_size
from . import inventory
from .effect import InEffect, has_moved, limits
from .offline import held_elsewhere, saved_bytes


def _past_share(effect: InEffect, limits: dict[str, int], share: float) -> list[int]:
    held = Counter[tuple[str, bytes]]()
    for row in inventory.fetch(effect.home, Clear()).rows:
        if row.salt is not None:
            held[row.tier, row.salt] += row.size
    return [
        sum(max(size - int(limit * share), 0) for (at, _), size in held.items() if at == tier)
        for tier, limit in limits.items()
    ]


def what_it_deletes(effect: InEffect, after: Settings) -> str | None:
    """In words. None if it deletes nothing."""
    before, status, folder = effect.settings, effect.status, effect.home.cache_dir(effect.settings)
    if status is not None:
        folder = Path(status.cache_dir)
    ram = (status.tiers["ram"].held_bytes or 0) if status else 0
    if status and status.indexed:
        disk, unreadable = status.tiers["disk"].held_bytes or 0, status.unreadable_files
    else:
        disk, unreadable = saved_bytes(folder)

    def in_folder(size: int, path: object = folder) -> str:
        return f"{show_size(size) if size else 'whatever is'} on disk, in {path}"

    parts = []
    ram_limit, disk_budget = limits(effect, after)
    may_have_files = before.mode == "memory+nvme" or status is None  # A keeper deletes leftovers.
    if may_have_files and after.mode not in (before.mode, "memory+nvme"):
        parts += [in_folder(disk)] if disk or unreadable else []
        parts += [in_folder(n, path) for path, n in held_elsewhere(effect.home, folder).items()]
    elif disk and has_moved(effect.home, before, after):
        parts.append(in_folder(disk))
    elif after.ttl < before.ttl and (stale := saved_bytes(folder, time.time() - after.ttl)[0]):
        parts.append(in_folder(stale))
    elif disk > disk_budget.limit < limits(effect, before)[1].limit:
        parts.append(f"about {in_folder(disk - disk_budget.limit)}")
    if ram and before.mode != "off" == after.mode:
        parts.append(f"{show_size(ram)} in RAM")
    elif ram > ram_limit < limits(effect, before)[0]:
        parts.append(f"about {show_size(ram - ram_limit)} in RAM")
    elif ram and after.ttl < before.ttl:
        parts.append(f"any of the {show_size(ram)} in RAM unused for {show_duration(after.ttl)}")
    if after.tenant_share < before.tenant_share:
        limits_now = {"ram": ram_limit, "disk": disk_budget.limit}
        if over := show_in_tiers(*_past_share(effect, limits_now, after.tenant_share)):
            parts.append(f"about {over}, of tenants that hold more than their share")
    return f"This deletes copies: {'; '.join(parts)}." if parts else None
