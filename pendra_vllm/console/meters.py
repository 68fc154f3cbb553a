"""The bars of "Memory & storage", each with the cache's share broken out."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .. import host
from ..admin.effect import keepers_memory
from ..admin.offline import NoKeeper
from ..ipc import protocol as p
from ..ipc.drives import DriveStatus
from ..rules.budgets import Capacity
from ..rules.units import show_size

_MODELS = "Model files' drive"


class Part(NamedTuple):
    kind: str  # Its colour.
    name: str
    size: int | None


@dataclass
class Meter:
    name: str
    total: int | None = None
    parts: list[Part] = field(default_factory=list)
    note: str = ""
    decimal: bool = False

    def show(self, size: int | None) -> str:
        return show_size(size, decimal=self.decimal)

    def spans(self) -> list[tuple[str, float, float]]:
        """Each part's kind, start and width, in percent. A small one is still to be seen."""
        spans, start = [], 0.0
        for kind, _, size in self.parts if self.total else ():
            if size and self.total and kind != "free":
                spans.append((kind, start, width := max(100 * size / self.total, 0.6)))
                start += width
        return spans


def _filled(name: str, capacity: Capacity | None, ours: list[Part], **options: object) -> Meter:
    meter = Meter(name, None, ours, **options)  # type: ignore[arg-type]
    if capacity is not None:
        other = max(capacity.total - capacity.free - sum(part.size or 0 for part in ours), 0)
        meter.total = capacity.total
        meter.parts += [Part("other", "Other use", other), Part("free", "Free", capacity.free)]
    return meter


def _gpu(status: p.Status | NoKeeper) -> Meter:
    pool = status.tiers["gpu"]
    if pool.held_bytes is None or pool.limit_bytes is None:
        return Meter("GPU memory", note="No engine is running.")
    parts = [
        Part("gpu", "KV cache", pool.held_bytes),
        Part("spare", "Rest of the pool", pool.limit_bytes - pool.held_bytes),
    ]
    devices = {name: size for e in status.engines for name, size in e.footprint.devices.items()}
    if not devices:
        return Meter("GPU memory", pool.limit_bytes, parts, "No GPU: this is vLLM's pool, in RAM.")
    weights = sum(engine.footprint.weight_bytes for engine in status.engines)
    rest = max(sum(devices.values()) - weights - pool.limit_bytes, 0)
    parts += [Part("other", "Weights, as on disk", weights), Part("free", "Other or free", rest)]
    return Meter("GPU memory", sum(devices.values()), parts)


def _memory(status: p.Status | NoKeeper) -> Meter:
    memory = keepers_memory(status)
    parts = [Part("ram", "RAM cache", status.tiers["ram"].held_bytes)]
    if status.unified_memory:
        parts.insert(0, Part("gpu", "KV cache in the pool", status.tiers["gpu"].held_bytes))
    return _filled("Unified memory" if status.unified_memory else "System memory", memory, parts)


def _drives(status: p.Status | NoKeeper) -> list[Meter]:
    if not status.cache_dir:
        return [Meter("Cache drive", note="Unknown until the settings file is mended.")]
    caches: dict[int, list[DriveStatus]] = {}
    for drive in status.drives:
        is_left_alone = drive.problem and len(status.drives) > 1  # A look at it may hang the page.
        device = 0 if is_left_alone else host.nearest_existing(Path(drive.folder)).stat().st_dev
        caches.setdefault(device, []).append(drive)

    def ours(drives: list[DriveStatus]) -> list[Part]:
        return [Part("disk", "Disk cache", sum(x.held_bytes for x in drives))] * bool(drives)

    folders = sorted({engine.footprint.model_folder or "" for engine in status.engines})
    by_device = {os.stat(x).st_dev: Path(x) for x in folders if os.path.isdir(x)}
    meters = [] if by_device else [Meter(_MODELS, note="No engine's files are in sight.")]
    for device, folder in by_device.items():
        own, note = ours(caches.pop(device, [])), f"Mounted at {host.mount_of(folder)[0]}"
        meters.append(_filled(_MODELS, host.read_drive(folder), own, note=note, decimal=True))
    for each in caches.pop(0, []):
        note = f"{each.folder}: {each.problem}."
        meters.append(_filled("Cache drive", None, ours([each]), note=note, decimal=True))
    for drives in caches.values():
        capacity, note = (
            host.read_drive(Path(drives[0].folder)),
            ", ".join(x.folder for x in drives),
        )
        meters.append(_filled("Cache drive", capacity, ours(drives), note=note, decimal=True))
    return meters


def meters(status: p.Status | NoKeeper) -> list[Meter]:
    return [*([] if status.unified_memory else [_gpu(status)]), _memory(status), *_drives(status)]
