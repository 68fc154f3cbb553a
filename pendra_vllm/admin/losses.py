"""What a change of the settings would delete, for `config set` and the console alike."""

import contextlib
import time
from collections import Counter
from pathlib import Path

from ..ipc.protocol import Clear
from ..rules.settings import Settings
from ..rules.units import show_duration, show_in_tiers, show_size
from ..tiers.disk.folder import runs_in
from ..tiers.keyring import read_key
from . import inventory
from .effect import InEffect, folders_left, limits
from .offline import held_elsewhere, known_folders, real_folders, saved_bytes


def _past_share(effect: InEffect, limits: dict[str, int], share: float) -> list[int]:
    held = Counter[tuple[str, bytes]]()
    for row in inventory.fetch(effect.home, Clear()).rows:
        if row.salt is not None:
            held[row.tier, row.salt] += row.size
    return [
        sum(max(size - int(limit * share), 0) for (at, _), size in held.items() if at == tier)
        for tier, limit in limits.items()
    ]


def _in_folder(size: int, path: object) -> str:
    return f"{show_size(size) if size else 'whatever is'} on disk, in {path}"


def _lost_with_the_key(effect: InEffect, after: Settings) -> str | None:
    key, locked = None, list[int]()
    with contextlib.suppress(OSError):
        key = read_key(path) if (path := effect.home.key_file(after)) else None
    runs = [run for folder in known_folders(effect.home) for run in runs_in(folder, key, locked)]
    packed = sum(run.size for run in runs if key and run.encoding and not run.is_encrypted)
    parts = [f"This deletes copies: {show_size(packed)} on disk, compressed with no key."] * bool(
        packed
    )
    if locked:
        parts.append(
            f"This leaves {show_size(sum(locked))} of copies on disk unreadable. They stay until "
            "they expire, and hit again if their key is put back."
        )
    return " ".join(parts) or None


def _lost_on_disk(effect: InEffect, after: Settings) -> list[str]:
    home, before, status = effect.home, effect.settings, effect.status
    folders = [Path(x.folder) for x in status.drives] if status else []
    folders = folders or list(real_folders(home, before).values())
    if status and status.indexed:
        held = {Path(x.folder): (x.held_bytes, status.unreadable_files) for x in status.drives}
    if not (status and status.indexed) or status.key.locked_files:
        held = {folder: saved_bytes(folder) for folder in folders}
    may_have_files = before.mode == "memory+nvme" or status is None  # A keeper deletes leftovers.
    if may_have_files and after.mode not in (before.mode, "memory+nvme"):
        parts = [_in_folder(size, path) for path, (size, bad) in held.items() if size or bad]
        return parts + [_in_folder(n, path) for path, n in held_elsewhere(home, folders).items()]
    parts, left = [], folders_left(home, before, after)
    caps, caps_before = limits(effect, after)[1], limits(effect, before)[1]
    both = caps.keys() & caps_before.keys()
    for folder, (size, _) in held.items():
        if size and folder in left:
            parts.append(_in_folder(size, folder))
        elif after.ttl < before.ttl and (stale := saved_bytes(folder, time.time() - after.ttl)[0]):
            parts.append(_in_folder(stale, folder))
        elif folder in both and size > (cap := caps[folder].limit) < caps_before[folder].limit:
            parts.append(f"about {_in_folder(size - cap, folder)}")
    return parts


def what_it_deletes(effect: InEffect, after: Settings) -> str | None:
    """In words. None if it deletes nothing."""
    before, status = effect.settings, effect.status
    if after.key_file != before.key_file:
        return _lost_with_the_key(effect, after)
    ram = (status.tiers["ram"].held_bytes or 0) if status else 0
    parts, (ram_limit, caps) = _lost_on_disk(effect, after), limits(effect, after)
    if ram and before.mode != "off" == after.mode:
        parts.append(f"{show_size(ram)} in RAM")
    elif ram > ram_limit < limits(effect, before)[0]:
        parts.append(f"about {show_size(ram - ram_limit)} in RAM")
    elif ram and after.ttl < before.ttl:
        parts.append(f"any of the {show_size(ram)} in RAM unused for {show_duration(after.ttl)}")
    if after.tenant_share < before.tenant_share:
        limits_now = {"ram": ram_limit, "disk": sum(cap.limit for cap in caps.values())}
        if over := show_in_tiers(*_past_share(effect, limits_now, after.tenant_share)):
            parts.append(f"about {over}, of tenants that hold more than their share")
    return f"This deletes copies: {'; '.join(parts)}." if parts else None
