"""The breakdown by tier, as the keeper knows it."""

import os
from collections.abc import Iterable

from .. import __version__
from ..rules.budgets import NO_BUFFER, NO_SPARE_MEMORY, ram_share
from ..rules.settings import MODES, Share
from .cache import Cache
from .governor import Governor
from .peer import Peer
from .protocol import EngineStatus, Report, Status, TierStatus

TIERS = ("gpu", "ram", "disk")
_COUNTS = ("reused_tokens", "lookups", "hits", "saved_seconds")
_SIZES = ("held_bytes", "limit_bytes")
WRITES_SPENT = "The day's write budget (disk_writes) is nearly spent, so fewer copies are saved"
MAX_REMEMBERED_ENGINES = 256


def _add(total: TierStatus, parts: Iterable[TierStatus | None], names: Iterable[str]) -> None:
    for part in filter(None, parts):
        for name in names:
            if (value := getattr(part, name)) is not None:
                setattr(total, name, (getattr(total, name) or 0) + value)


class Ledger:
    """Each engine's latest counts. They stay in the totals when it has gone."""

    def __init__(self, since: float) -> None:
        self.since = since
        self._forgotten_lost = 0
        self._reports: dict[str, Report] = {}
        self._forgotten = {tier: TierStatus() for tier in TIERS}

    def record(self, engine_id: str, report: Report) -> None:
        self._reports.pop(engine_id, None)
        self._reports[engine_id] = report
        if len(self._reports) > MAX_REMEMBERED_ENGINES:
            oldest = self._reports.pop(next(iter(self._reports)))
            self._forgotten_lost += oldest.lost_tokens
            for tier, total in self._forgotten.items():
                _add(total, [oldest.tiers.get(tier)], _COUNTS)

    def lost_tokens(self) -> int | None:
        lost = [report.lost_tokens for report in self._reports.values()]
        return self._forgotten_lost + sum(lost) if lost else None

    def totals(self) -> dict[str, TierStatus]:
        totals = {tier: TierStatus() for tier in TIERS}
        for tier, total in totals.items():
            parts = [report.tiers.get(tier) for report in self._reports.values()]
            _add(total, [self._forgotten[tier], *parts], _COUNTS)
        return totals


def _engine_status(peer: Peer, governor: Governor) -> EngineStatus | None:
    if (hello := peer.hello) is None or (report := peer.report) is None:
        return None
    note = report.density_note
    density = governor.settings_of(hello.variables).density
    if report.density_asked not in (None, density):
        note = f"a restart of this engine is due: the setting is now {density}"
    return EngineStatus(
        hello.engine_id,
        report.index,
        peer.model,
        hello.pid,
        peer.policy.mode,
        report.tiers,
        report.density,
        note,
        hello.variables,
        report.footprint,
        report.divergences,
        report.problem,
    )


def build_status(cache: Cache, governor: Governor, ledger: Ledger) -> Status:
    engines = [engine for peer in cache.engines if (engine := _engine_status(peer, governor))]
    modes = [peer.policy.mode for peer in cache.engines] or [governor.settings.mode]
    mode, tiers = max(modes, key=MODES.index), ledger.totals()
    _add(tiers["gpu"], [engine.tiers.get("gpu") for engine in engines], _SIZES)

    ram, setting = tiers["ram"], governor.settings.ram
    ram.held_bytes, ram.limit_bytes = cache.ram.held, cache.ram.limit if mode != "off" else 0
    ram.limit_source = "automatic" if setting == "auto" else "set by you" if setting else "off"
    if isinstance(setting, Share):
        ram.limit_source = f"{setting.percent:g}% of memory"
    if mode != "off" and governor.spare < ram_share(governor.settings, governor.memory.total):
        ram.limit_source += "; less while other programs need the memory"
        ram.problem = None if cache.ram.limit else NO_SPARE_MEMORY
    if (drives := governor.drives).ram_taken:
        ram.limit_source += "; less the cache folder, which is in RAM"

    disk, tier = tiers["disk"], cache.disk
    unreadable, error = tier.unreadable() if tier else (0, None)
    disk.held_bytes, disk.limit_bytes = tier.held if tier else 0, 0
    if mode == "memory+nvme":
        disk.limit_bytes, disk.limit_source = tier.limit if tier else 0, drives.budget.label
        disk.problem = (
            drives.problem
            or (tier.problem if tier else None)
            or ("A write to the drive hangs" if cache.saver.is_stuck() else None)
            or ("Reads from the drive hang, or are far behind" if tier and tier.is_behind else None)
            or drives.budget.problem
            or (NO_BUFFER if governor.buffer_wanted and not cache.ram.capacity else None)
            or (WRITES_SPENT if cache.saver.is_out_of_budget() else None)
        )
    if error and not disk.problem:
        disk.problem = f"Cache files can't be read ({unreadable:,}): {error.strerror or error}"

    tally = cache.tally
    return Status(
        keeper_pid=os.getpid(),
        since=ledger.since,
        mode=mode,
        cache_dir=str(governor.cache_dir),
        pending_writes=cache.saver.pending_blocks + cache.leases.storing_blocks(),
        indexed=drives.is_ready and not drives.is_exploring and all(d.indexed for d in cache.disks),
        tiers=tiers,
        engines=engines,
        disk_written_bytes=tally.disk_written_bytes,
        disk_errors=tally.disk_errors,
        evictions=dict(tally.evictions),
        skipped_stores=dict(tally.skipped_stores),
        settings_problem=governor.file.problem,
        host_variables=governor.host_variables,
        self_started=governor.self_started,
        memory_bytes=governor.memory.total,
        memory_free_bytes=governor.memory.free,
        divergence_lost_tokens=ledger.lost_tokens(),
        unified_memory=any(engine.footprint.unified_memory for engine in engines),
        ram_mapped_bytes=cache.ram.mapped,
        memory_spare_bytes=governor.spare,
        unreadable_files=unreadable,
        other_folders={
            str(other.folder.root.parent): other.held
            for other in cache.disks
            if other is not tier and other.held
        },
        vanished_settings=dict(governor.file.entries) if governor.file.has_vanished else {},
        keeper_version=__version__,
    )
