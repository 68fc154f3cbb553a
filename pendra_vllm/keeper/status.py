"""Builds the answer to `GetStatus`, on the keeper's loop."""

import os
from collections import Counter
from collections.abc import Iterable

from .. import __version__
from ..ipc.drives import first_problem
from ..ipc.protocol import EngineStatus, Report, Status, TierStatus
from ..rules.addresses import redacted
from ..rules.budgets import NO_BUFFER, NO_SPARE_MEMORY, ram_share
from ..rules.settings import MODES, Share, show_folders
from .cache.cache import Cache
from .cache.peer import Peer
from .governor import Governor
from .insight.drives import drives_status, key_status

TIERS = ("gpu", "ram", "disk", "shared")
_COUNTS = ("reused_tokens", "lookups", "hits", "saved_seconds")
_SIZES = ("held_bytes", "limit_bytes")
MAX_REMEMBERED_ENGINES = 256


def _add(total: TierStatus, parts: Iterable[TierStatus | None], names: Iterable[str]) -> None:
    for part in filter(None, parts):
        for name in names:
            if (value := getattr(part, name)) is not None:
                setattr(total, name, (getattr(total, name) or 0) + value)


class ReportedStats:
    """Each engine's latest counts. They stay in the totals when it has gone."""

    def __init__(self, since: float) -> None:
        self.since = since
        self._forgotten_lost = 0
        self._forgotten_missed: Counter[str] = Counter()
        self._reports: dict[str, Report] = {}
        self._forgotten = {tier: TierStatus() for tier in TIERS}

    def record(self, engine_id: str, report: Report) -> None:
        self._reports.pop(engine_id, None)
        self._reports[engine_id] = report
        if len(self._reports) > MAX_REMEMBERED_ENGINES:
            oldest = self._reports.pop(next(iter(self._reports)))
            self._forgotten_lost += oldest.lost_tokens
            self._forgotten_missed.update(oldest.missed_tokens)
            for tier, total in self._forgotten.items():
                _add(total, [oldest.tiers.get(tier)], _COUNTS)

    def lost_tokens(self) -> int | None:
        lost = [report.lost_tokens for report in self._reports.values()]
        return self._forgotten_lost + sum(lost) if lost else None

    def missed_tokens(self) -> dict[str, int] | None:
        missed = self._forgotten_missed.copy()
        for report in self._reports.values():
            missed.update(report.missed_tokens)
        return dict(missed) if self._reports else None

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
        redacted(hello.variables),
        report.footprint,
        report.divergences,
        report.problem,
        report.port,
        report.missed_tokens,
    )


def build_status(cache: Cache, governor: Governor, reported: ReportedStats) -> Status:
    engines = [engine for peer in cache.engines if (engine := _engine_status(peer, governor))]
    modes = [peer.policy.mode for peer in cache.engines] or [governor.settings.mode]
    mode, tiers = max(modes, key=MODES.index), reported.totals()
    _add(tiers["gpu"], [engine.tiers.get("gpu") for engine in engines], _SIZES)

    ram, setting = tiers["ram"], governor.settings.ram
    ram.held_bytes, ram.limit_bytes = cache.ram.held, cache.ram.limit if mode != "off" else 0
    ram.limit_source = "automatic" if setting == "auto" else "set by you" if setting else "off"
    if isinstance(setting, Share):
        ram.limit_source = f"{setting.percent:g}% of memory"
    if mode != "off" and governor.spare < ram_share(governor.settings, governor.memory.total):
        ram.limit_source += "; less while other programs need the memory"
        ram.problem = None if cache.ram.limit else NO_SPARE_MEMORY
    if governor.folders.ram_taken:
        ram.limit_source += "; less the cache folder, which is in RAM"

    disk, saved = tiers["disk"], cache.store.status()
    drives, key = drives_status(governor.folders), key_status(governor.folders)
    disk.held_bytes, disk.limit_bytes = saved.held_bytes, 0
    if mode == "memory+nvme":
        disk.limit_bytes, disk.limit_source = cache.store.limit, saved.limit_source
        has_no_buffer = governor.buffer_wanted and not cache.ram.capacity
        conflicts = (governor.key_conflict(x.hello.variables) for x in cache.engines if x.hello)
        disk.problem = first_problem(drives, key) or (NO_BUFFER if has_no_buffer else None)
        disk.problem = next(filter(None, conflicts), disk.problem)
    elif saved.unreadable:
        disk.problem = saved.problem

    if cache.shared.address:
        far = cache.shared.status()
        tiers["shared"].limit_source, tiers["shared"].problem = far.limit_source, far.problem
        if apart := [peer.name for peer in cache.engines if peer.is_scheduler and peer.stays_apart]:
            tiers["shared"].limit_source += f"; not for {', '.join(apart)}, by its PENDRA_KV_SHARED"
    elif not tiers["shared"].reused_tokens:
        del tiers["shared"]

    stats, missed = cache.stats, reported.missed_tokens()
    reused = sum(tier.reused_tokens or 0 for tier in tiers.values())
    prompt_tokens = None if missed is None else reused + sum(missed.values())
    return Status(
        keeper_pid=os.getpid(),
        since=reported.since,
        mode=mode,
        cache_dir=show_folders(governor.cache_dirs),
        pending_writes=cache.pending_writes,
        indexed=saved.is_indexed,
        tiers=tiers,
        engines=engines,
        disk_written_bytes=stats.disk_written_bytes,
        disk_errors=stats.disk_errors,
        evictions=dict(stats.evictions),
        skipped_stores=dict(stats.skipped_stores),
        settings_problem=governor.file.problem,
        host_variables=governor.host_variables,
        self_started=governor.self_started,
        memory_bytes=governor.memory.total,
        memory_free_bytes=governor.memory.free,
        divergence_lost_tokens=reported.lost_tokens(),
        unified_memory=any(engine.footprint.unified_memory for engine in engines),
        ram_mapped_bytes=cache.ram.mapped,
        memory_spare_bytes=governor.spare,
        unreadable_files=saved.unreadable,
        other_folders=saved.elsewhere,
        vanished_settings=dict(governor.file.entries) if governor.file.has_vanished else {},
        keeper_version=__version__,
        prompt_tokens=prompt_tokens,
        token_hit_rate=reused / prompt_tokens if prompt_tokens else None,
        missed_tokens=missed,
        shared_written_bytes=stats.shared_written_bytes,
        shared_errors=stats.shared_errors,
        drives=drives,
        key=key,
    )
