"""One engine's counts, for `/metrics` and the keeper's status. The scheduler's thread owns them.

The session's thread reads them, and sets the pool's sizes.
"""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.request import Request

from ...ipc.protocol import Found, TierStatus
from ...rules.reasons import MEANINGS

TIERS = ("gpu", "ram", "disk", "shared")
_SOURCES = {
    "ram": CacheHitSource.HOST,
    "disk": CacheHitSource.DISK,
    "shared": CacheHitSource.EXTERNAL_UNSPECIFIED,
}


@dataclass(eq=False)
class RequestStats:
    """The part of a `RequestState` that is counted."""

    request: Request
    split: bool  # Between a prefill and a decode engine.
    found: Found | None = None
    pool_hit_tokens: int = 0
    load_began: float = 0.0
    loaded: Counter[str] = field(default_factory=Counter)
    failed_until: int = 0  # The tokens that its failed loads would have brought it to.
    declined: bool = False
    has_asked_shared: bool = False
    counted_by_vllm: bool = False
    reused_tokens: int | None = None  # Known once it first runs.


def _sources(state: RequestStats) -> dict[CacheHitSource, int]:
    return {source: state.loaded[tier] for tier, source in _SOURCES.items() if state.loaded[tier]}


class LoggedStats(OffloadingConnectorStats):
    def reduce(self) -> dict[str, Any]:
        """For vLLM's periodic log line: where the prompts' tokens came from, and nothing raw."""
        counts, line = super().reduce(), {}
        for kind, labels in (("reused", TIERS), ("missed", MEANINGS)):
            named = ((x, counts.get(f"pendra_kv_{kind}_tokens:{(x,)}")) for x in labels)
            if parts := [f"{count} {label}" for label, count in named if count]:
                line[f"Pendra tokens {kind}"] = " + ".join(parts)
        return line


class EngineStats:
    def __init__(self, block_tokens: int, pool_is_on: bool) -> None:
        self.tiers = {tier: TierStatus(reused_tokens=0, lookups=0, hits=0) for tier in TIERS}
        self.missed_tokens = dict.fromkeys(MEANINGS, 0)
        self._block_tokens, self._pool_is_on = block_tokens, pool_is_on
        self._corrections: Counter[CacheHitSource] = Counter()
        self._unpriced: Counter[str] = Counter()  # Tokens reused, until their time is counted.
        self._load_seconds = dict.fromkeys(TIERS, 0.0)
        self._stats: OffloadingConnectorStats | None = None

    def _pending(self) -> OffloadingConnectorStats:
        if self._stats is None:
            self._stats = OffloadingConnectorStats()
        return self._stats

    def take_stats(self) -> OffloadingConnectorStats | None:
        stats, self._stats = self._stats, None
        return stats

    def _add(self, name: str, tier: str, amount: int) -> None:
        setattr(self.tiers[tier], name, getattr(self.tiers[tier], name) + amount)
        self._pending().increase_counter(f"pendra_kv_{name}", amount, (tier,))

    def skipped(self, blocks: int, cause: str) -> None:
        self._pending().increase_counter("pendra_kv_skipped_stores", blocks, ("ram", cause))

    def declined(self, state: RequestStats) -> None:
        if not state.declined:
            self._pending().increase_counter("pendra_kv_loads_declined")
        state.declined = True

    def lost(self, tokens: int) -> None:
        if tokens:
            self._pending().increase_counter("pendra_kv_divergence_lost_tokens", tokens)

    def price(self, prefill_rate: float | None) -> None:
        """Time saved: what computing the reused tokens would take, less their loads."""
        if not prefill_rate or (not self._unpriced and self.tiers["gpu"].saved_seconds is not None):
            return
        for name, tier in self.tiers.items():
            saved = self._unpriced.pop(name, 0) / prefill_rate - self._load_seconds[name]
            tier.saved_seconds, self._load_seconds[name] = (tier.saved_seconds or 0) + saved, 0

    def admitted(self, state: RequestStats) -> dict[CacheHitSource, int]:
        """vLLM counts a load as it begins. We take that back until it has succeeded."""
        state.counted_by_vllm = True
        self._corrections.subtract(_sources(state))
        return _sources(state)

    def correct(self, stats: PrefixCacheStats | None) -> None:
        """Call just before vLLM sends `stats` to its counters."""
        while stats is not None and self._corrections:
            source, tokens = self._corrections.popitem()
            stats.hits += tokens
            stats.hits_by_source[source] = stats.hits_by_source.get(source, 0) + tokens

    def load_ended(self, state: RequestStats, success: bool) -> None:
        if success and state.counted_by_vllm:
            self._corrections.update(_sources(state))
        state.counted_by_vllm = False
        if success:
            seconds = time.monotonic() - state.load_began
            tier = next((tier for tier in TIERS[::-1] if state.loaded[tier]), "ram")
            self._load_seconds[tier] += seconds
            self._pending().observe_histogram("pendra_kv_load_seconds", seconds, (tier,))
        else:
            until = state.pool_hit_tokens + state.loaded.total()
            state.failed_until = max(state.failed_until, until)
            state.loaded.clear()
            self._pending().increase_counter("pendra_kv_load_failures")

    def by_tier(self, state: RequestStats) -> dict[str, int]:
        """The tokens that it has reused. Call as it first runs: only then is it known what held."""
        reused_tokens = state.reused_tokens or 0
        if state.split and not state.loaded:  # The rest came from its prefill's engine.
            reused_tokens = min(reused_tokens, state.pool_hit_tokens)
        tokens = {
            "gpu": min(state.pool_hit_tokens, reused_tokens) if state.loaded else reused_tokens
        }
        for tier in _SOURCES:
            tokens[tier] = min(state.loaded[tier], reused_tokens - sum(tokens.values()))
        tokens["gpu"] += reused_tokens - sum(tokens.values())
        return tokens

    def missed(self, tokens: dict[str, int]) -> None:
        for reason, count in tokens.items():
            self.missed_tokens[reason] += count
            self._pending().increase_counter("pendra_kv_missed_tokens", count, (reason,))

    def reused(self, state: RequestStats, tokens: dict[str, int]) -> None:
        request, found = state.request, state.found
        asks = request.prefix_cache_hit_limit is None
        usable = {
            "gpu": self._pool_is_on and request.prefix_cache_hit_limit != 0,
            "ram": asks and found is not None and found.ram_usable,
            "disk": asks and found is not None and found.disk_usable,
            "shared": state.has_asked_shared,
        }
        left = request.num_prompt_tokens - 1
        for tier in TIERS:
            if tokens[tier] or (usable[tier] and (tier == "gpu" or left >= self._block_tokens)):
                self._add("lookups", tier, 1)
            if tokens[tier]:
                self._add("hits", tier, 1)
                self._add("reused_tokens", tier, tokens[tier])
                self._unpriced[tier] += tokens[tier]
            left -= tokens[tier]
