"""The `pendra_kv_*` metrics. A thread polls the keeper's, so they are current on an idle engine."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import psutil
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.kv_offload.base import OffloadingCounterMetadata as Counter
from vllm.v1.kv_offload.base import OffloadingGaugeMetadata as Gauge
from vllm.v1.kv_offload.base import OffloadingHistogramMetadata as Histogram
from vllm.v1.kv_offload.base import OffloadingMetricMetadata

from ...ipc import protocol as p
from ...ipc.connection import open_connection
from ...ipc.drives import DriveStatus, KeyStatus
from ...ipc.home import Home
from ...rules.reasons import MEANINGS

POLL_SECONDS = 0.25
_TIER, _CAUSE = ("tier",), ("tier", "cause")
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
DEFINITIONS: dict[str, OffloadingMetricMetadata] = {
    "pendra_kv_reused_tokens": Counter("Prompt tokens not computed, by where from.", _TIER),
    "pendra_kv_missed_tokens": Counter("Prompt tokens not reused, by why.", ("reason",)),
    "pendra_kv_lookups": Counter("Requests that asked the tier.", _TIER),
    "pendra_kv_hits": Counter("Requests that found something in the tier.", _TIER),
    "pendra_kv_load_failures": Counter("Loads that fell back to computing."),
    "pendra_kv_loads_declined": Counter("Hits computed instead, as clearly faster."),
    "pendra_kv_divergence_lost_tokens": Counter("Tokens computed again past a short change."),
    "pendra_kv_load_seconds": Histogram("Time of a load, by its slowest tier.", _TIER, _BUCKETS),
    "pendra_kv_held_bytes": Gauge("What the tier holds now.", _TIER),
    "pendra_kv_limit_bytes": Gauge("What the tier may hold now.", _TIER),
    "pendra_kv_tier_up": Gauge("1 if the tier is on and working.", _TIER),
    "pendra_kv_keeper_up": Gauge("1 if the keeper answers."),
    "pendra_kv_uncached": Gauge("1 if this engine has stopped using the tiers.", ("why",)),
    "pendra_kv_pending_writes": Gauge("Blocks on their way to the disk."),
    "pendra_kv_disk_written_bytes": Counter("Bytes written to the disk tier."),
    "pendra_kv_disk_errors": Counter("Disk errors.", ("kind",)),
    "pendra_kv_drive_held_bytes": Gauge("What the cache folder holds now.", ("folder",)),
    "pendra_kv_drive_limit_bytes": Gauge("What the cache folder may hold now.", ("folder",)),
    "pendra_kv_drive_up": Gauge("1 if the cache folder is working.", ("folder",)),
    "pendra_kv_key_up": Gauge("1 if a key is set, and at hand."),
    "pendra_kv_unencrypted_bytes": Gauge("With a key, what has yet to be encrypted."),
    "pendra_kv_locked_files": Gauge("Cache files that were saved under another key."),
    "pendra_kv_shared_written_bytes": Counter("Bytes sent to the shared store."),
    "pendra_kv_shared_errors": Counter("Errors of the shared store.", ("kind",)),
    "pendra_kv_evictions": Counter("Blocks dropped from the tier.", _CAUSE),
    "pendra_kv_skipped_stores": Counter("Blocks not stored in the tier.", _CAUSE),
}
Series = tuple[str, tuple[str, ...]]
_FROM_ZERO: dict[str, list[tuple[str, ...]]] = {  # With the labels of each series.
    **{name: [("gpu",), ("ram",), ("disk",)] for name in ("reused_tokens", "lookups", "hits")},
    **{name: [()] for name in ("load_failures", "loads_declined", "divergence_lost_tokens")},
    "missed_tokens": [(reason,) for reason in MEANINGS],
    "disk_written_bytes": [()],
    "disk_errors": [("damaged",), ("read",), ("write",)],
    "evictions": [("ram", "full"), ("disk", "full")],
    "skipped_stores": [("ram", "no_room"), ("disk", "backlog")],
}


def _keeper_counts(status: p.Status) -> Iterator[tuple[Series, int]]:
    yield ("disk_written_bytes", ()), status.disk_written_bytes
    for kind, count in status.disk_errors.items():
        yield ("disk_errors", (kind,)), count
    if "shared" in status.tiers:  # Without that tier, it has no series.
        yield ("shared_written_bytes", ()), status.shared_written_bytes
        for kind in ("unreachable", "read", "write", "damaged"):
            yield ("shared_errors", (kind,)), status.shared_errors.get(kind, 0)
    for name, tiers in (("evictions", status.evictions), ("skipped_stores", status.skipped_stores)):
        for tier, causes in tiers.items():
            for cause, count in causes.items():
                yield (name, (tier, cause)), count


class KeeperMetrics:
    def __init__(self, metrics: Any, config: VllmConfig, polls: bool) -> None:
        assert config.kv_transfer_config is not None
        self._metrics, self._engine_id = metrics, str(config.kv_transfer_config.engine_id)
        self._closing = threading.Event()
        self._seen: tuple[float, dict[Series, int]] | None = None
        self._folders: set[str] = set()  # All that it has told of.
        zeros = OffloadingConnectorStats()
        for name, series in _FROM_ZERO.items():
            for labels in series:
                zeros.increase_counter(f"pendra_kv_{name}", 0, labels)
        for engine in metrics.per_engine_labelvalues:
            metrics.observe(zeros.data, engine)
        if polls:
            threading.Thread(target=self._poll, name="pendra-metrics", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _poll(self) -> None:
        while not self._closing.is_set():
            with contextlib.suppress(OSError), open_connection(Home.from_environ()) as connection:
                while not self._closing.is_set():
                    self._publish(connection.call(p.GetStatus(), p.Status, timeout=2))
                    self._closing.wait(POLL_SECONDS)
            if not self._closing.is_set():
                self._publish(None)
            self._closing.wait(POLL_SECONDS)

    def _new_counts(self, status: p.Status) -> dict[Series, int]:
        """Since the last poll. What an older keeper counted before this engine is left out."""
        counts = dict(_keeper_counts(status))
        if self._seen is None:
            before = counts if status.since < psutil.Process().create_time() else {}
        else:
            before = self._seen[1] if self._seen[0] == status.since else {}
        self._seen = status.since, counts
        return {series: count - before.get(series, 0) for series, count in counts.items()}

    def _set_disk_gauges(self, stats: OffloadingConnectorStats, status: p.Status | None) -> None:
        drives = {drive.folder: drive for drive in status.drives} if status else {}
        self._folders |= drives.keys()
        for folder in self._folders:
            drive = drives.get(folder, DriveStatus(folder, problem="it is gone"))
            stats.set_gauge("pendra_kv_drive_held_bytes", drive.held_bytes, (folder,))
            stats.set_gauge("pendra_kv_drive_limit_bytes", drive.limit_bytes or 0, (folder,))
            stats.set_gauge("pendra_kv_drive_up", int(not drive.problem), (folder,))
        key = status.key if status else KeyStatus()
        stats.set_gauge("pendra_kv_key_up", int(key.is_at_hand))
        stats.set_gauge("pendra_kv_unencrypted_bytes", key.unencrypted_bytes)
        stats.set_gauge("pendra_kv_locked_files", key.locked_files)

    def _publish(self, status: p.Status | None) -> None:
        own_id = self._engine_id
        engines = {e.index: e for e in status.engines if e.id.startswith(own_id)} if status else {}
        counts = self._new_counts(status) if status else {}
        for order, index in enumerate(self._metrics.per_engine_labelvalues):
            stats, engine = OffloadingConnectorStats(), engines.get(index)
            stats.set_gauge("pendra_kv_keeper_up", int(status is not None))
            stats.set_gauge("pendra_kv_pending_writes", status.pending_writes if status else 0)
            stats.set_gauge("pendra_kv_uncached", 0, ("",))
            tiers = {"ram": p.TierStatus(), "disk": p.TierStatus()}
            used: tuple[str, ...] = ()
            if status and engine:
                tiers["gpu"] = engine.tiers["gpu"]
                used = {"off": (), "memory": ("ram",), "memory+nvme": ("ram", "disk")}[engine.mode]
                if engine.problem:
                    stats.set_gauge("pendra_kv_uncached", 1, (engine.problem,))
                else:
                    tiers |= {name: status.tiers[name] for name in used}
            if shared := status and status.tiers.get("shared"):
                works = "disk" in used and bool(shared.limit_source) and not shared.problem
                stats.set_gauge("pendra_kv_tier_up", int(works), ("shared",))
                for name in ("reused_tokens", "lookups", "hits"):
                    stats.increase_counter(f"pendra_kv_{name}", 0, ("shared",))
            for name, tier in tiers.items():
                stats.set_gauge("pendra_kv_held_bytes", tier.held_bytes or 0, (name,))
                stats.set_gauge("pendra_kv_limit_bytes", tier.limit_bytes or 0, (name,))
                works = bool(tier.limit_bytes) and not tier.problem
                stats.set_gauge("pendra_kv_tier_up", int(works), (name,))
            self._set_disk_gauges(stats, status)
            for (name, labels), count in counts.items() if order == 0 else ():
                stats.increase_counter(f"pendra_kv_{name}", count, labels)
            self._metrics.observe(stats.data, index)
