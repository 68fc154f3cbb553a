"""What a change of the settings would delete, for `config set` and the console alike."""

import time
from pathlib import Path

from ..rules.settings import Settings
from ..rules.units import show_duration, show_size
from .effect import InEffect, has_moved, limits
from .offline import held_elsewhere, saved_bytes


def what_it_deletes(effect: InEffect, after: Settings) -> str | None:
    """In words. A change of mode is told even of empty tiers, which may fill before the answer."""
    before, status, folder = effect.settings, effect.status, effect.home.cache_dir(effect.settings)
    if status is not None:
        folder = Path(status.cache_dir)
    ram = (status.tiers["ram"].held_bytes or 0) if status else 0
    disk = (status.tiers["disk"].held_bytes or 0) if status else saved_bytes(folder)[0]

    def in_folder(size: int, path: object = folder) -> str:
        return f"{show_size(size, decimal=True)} on disk, in {path}"

    parts = []
    ram_limit, disk_budget = limits(effect, after)
    if before.mode == "memory+nvme" != after.mode:
        others = held_elsewhere(effect.home, folder)
        parts += [in_folder(disk), *(in_folder(n, path) for path, n in others.items())]
    elif disk and has_moved(effect.home, before, after):
        parts.append(in_folder(disk))
    elif after.ttl < before.ttl and (stale := saved_bytes(folder, time.time() - after.ttl)[0]):
        parts.append(in_folder(stale))
    elif disk > disk_budget.limit < limits(effect, before)[1].limit:
        parts.append(f"about {in_folder(disk - disk_budget.limit)}")
    if before.mode != "off" == after.mode:
        parts.append(f"{show_size(ram)} in RAM")
    elif ram > ram_limit < limits(effect, before)[0]:
        parts.append(f"about {show_size(ram - ram_limit)} in RAM")
    elif ram and after.ttl < before.ttl:
        parts.append(f"any of the {show_size(ram)} in RAM unused for {show_duration(after.ttl)}")
    return f"This deletes copies: {'; '.join(parts)}." if parts else None
