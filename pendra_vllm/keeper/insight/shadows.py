"""Plays a sample of the traffic through tiers of other sizes. The keeper's loop owns it.

A forecast is the reuse that the engines measured, plus the difference between two shadows. What
the shadows get wrong at every size, such as a hot prompt that the sample missed, cancels out.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from operator import itemgetter

from ...ipc.protocol import Advice, Forecast, RequestEnded
from ...rules.keys import SlotLayout
from ...rules.privacy import Reach
from ...tiers.base import Store
from ...tiers.context import Context
from ...tiers.history import Use
from ...tiers.ram.tier import RamTier
from ..cache.peer import Peer
from .models import Entry, Lru, Ram
from .sample import Sample

FACTORS = (0.5, 1, 2, 4)
CASES = [*((factor, 1) for factor in FACTORS), *((1, factor) for factor in FACTORS if factor != 1)]
MEMORY_KEYS, DISK_KEYS = 2**13, 2**12  # In all sizes together.
DRIFT = 1.25  # A limit that moves by more than this makes what was counted misleading.
HALF_LIFE_REQUESTS = 2**16
FLUSH_KEYS = 32  # Of a pool that has ended, with each request.


def _pool_bytes(peer: Peer) -> int:
    gpu = peer.report.tiers.get("gpu") if peer.report else None
    return max(gpu.limit_bytes or 0, 0) if gpu else 0


class Shadows:
    def __init__(self, ram: RamTier, store: Store, peers: Iterable[Peer], context: Context) -> None:
        self._ram, self._store, self._peers = ram, store, peers
        self._clock, self._stats = context.clock, context.stats
        self._rams: dict[float, Ram] = {}
        self._sizes = 0, 0, 0  # Of the pools, RAM and the disk, as last seen.
        self._start(0)

    def _memory_span(self, pool_bytes: int) -> float:
        return pool_bytes + sum(FACTORS) * self._ram.limit

    def _start(self, pool_bytes: int) -> None:
        for ram in self._rams.values():
            ram.close()
        self._first_limits, self._since = (self._ram.limit, self._store.limit), self._clock()
        self._memory_unit = self._memory_span(pool_bytes) / MEMORY_KEYS
        self._disk_unit = sum(FACTORS) * self._store.limit / DISK_KEYS
        self._pools: dict[int, Lru] = defaultdict(Lru)  # By holder.
        self._rams = {factor: Ram(self._ram.history.table) for factor in FACTORS}
        self._disks = {factor: Lru() for factor in FACTORS}
        self._requests = self._sampled = self._computed_bytes = 0
        self._skipped_before = self._stats.skipped_stores["disk"]["write_budget"]
        self._capped_before = self._capped()
        # In tokens: those of the prompts, those reused, and those that each shadow would have had.
        self._prompt = self._reused = 0.0
        self._in_memory = dict.fromkeys(FACTORS, 0.0)
        self._anywhere = dict.fromkeys(CASES, 0.0)
        self._only_on_disk = 0.0

    def _capped(self) -> dict[str, int]:
        return {tier: causes["tenant_cap"] for tier, causes in self._stats.evictions.items()}

    def _follow(self, pool_bytes: int) -> None:
        """Starts afresh if a limit has moved far, or new pools would overfill the sample."""
        self._sizes = pool_bytes, self._ram.limit, self._store.limit
        limits = zip(self._first_limits, self._sizes[1:], strict=True)
        has_grown = self._memory_span(pool_bytes) > DRIFT * MEMORY_KEYS * self._memory_unit
        if has_grown or any(max(pair) > DRIFT * min(pair) for pair in limits):
            self._start(pool_bytes)

    def observe(
        self,
        peer: Peer,
        layout: SlotLayout,
        request: RequestEnded,
        uses: list[Use],
        ttl: float,
        is_rationed: bool,
    ) -> None:
        """Call once the real tiers have settled each use's `holder` and `bound_for`."""
        keys, reach = request.keys, peer.reach(request.reach)
        if not keys or reach is Reach.NOWHERE:
            return
        pools = {each.holder: _pool_bytes(each) for each in (*self._peers, peer)}
        self._follow(sum(pools.values()))
        used_after, memory = self._clock() - ttl, Sample(keys, layout, self._memory_unit)
        may_save = reach is Reach.ANY and self._store.limit
        disk = Sample(keys, layout, self._disk_unit) if may_save else None
        self._count(request, layout, self._pools[peer.holder], memory, disk, used_after)
        self._keep(peer.holder, pools, memory, uses, used_after)
        if disk:
            self._save(disk, uses, is_rationed)

    def _count(
        self,
        request: RequestEnded,
        layout: SlotLayout,
        pool: Lru,
        memory: Sample,
        disk: Sample | None,
        used_after: float,
    ) -> None:
        keys = len(request.keys)
        reused, tokens = min(request.reused, keys), request.tokens / keys or 1
        prompt = max(min(request.prompt_keys, keys), reused)
        self._prompt, self._reused = self._prompt + prompt * tokens, self._reused + reused * tokens
        self._computed_bytes += (keys - reused) * layout.block_bytes
        # The place of the first miss in each shadow. A hit needs all that comes before it.
        held, saved = dict[float, float](), dict.fromkeys(FACTORS, 0.0)
        for factor, ram in self._rams.items():
            place = memory.place_of(ram.leading(memory.ids, pool.entries, used_after))
            held[factor] = place = min(place, prompt)
            self._in_memory[factor] += memory.before(place) * tokens / memory.rate
            if disk:
                place = disk.place_of(self._disks[factor].leading(disk.ids, used_after))
                saved[factor] = min(place, prompt)
        both = (
            disk if disk and disk.rate < memory.rate else memory
        )  # The other has all of its keys.
        hits = {(r, d): both.before(max(held[r], saved[d])) for r, d in CASES}
        for case, count in hits.items():
            self._anywhere[case] += count * tokens / both.rate
        self._only_on_disk += (hits[1, 1] - both.before(held[1])) * tokens / both.rate
        self._requests, self._sampled = self._requests + 1, self._sampled + both.before(prompt)
        if not self._requests % HALF_LIFE_REQUESTS:
            self._fade()

    def _fade(self) -> None:
        self._prompt, self._reused = self._prompt / 2, self._reused / 2
        self._only_on_disk /= 2
        self._in_memory = {factor: count / 2 for factor, count in self._in_memory.items()}
        self._anywhere = {case: count / 2 for case, count in self._anywhere.items()}

    def _keep(
        self, holder: int, pools: dict[int, int], sample: Sample, uses: list[Use], used_after: float
    ) -> None:
        """RAM gets what a pool lets go of, or with no holder what is used."""
        pool, arriving = self._pools[holder], list[tuple[list[int], Entry]]()
        for use, ids in sample.parts(uses, pools[holder] + FACTORS[-1] * self._ram.limit):
            pool.put(ids, entry := Entry(use, sample.size))
            arriving += [] if use.holder else [(ids, entry)]
        spilt = pool.trim(pools[holder])
        for ended in self._pools.keys() - pools:
            spilt += self._pools[ended].trim(0, FLUSH_KEYS)
            if not self._pools[ended].entries:
                del self._pools[ended]
        for entry, own in itertools.groupby(spilt, itemgetter(1)):
            arriving += [([id for id, _ in own][::-1], entry)] if entry.use.holder else []
        for factor, ram in self._rams.items() if self._ram.limit else ():
            ram.discard(sample.ids)  # The real tier evicts first what a pool has too.
            for ids, entry in arriving:
                ram.put(ids, entry)
            ram.trim(factor * self._ram.limit, sample.size, self._clock(), used_after)

    def _save(self, sample: Sample, uses: list[Use], is_rationed: bool) -> None:
        """A larger disk has no larger write budget, so each gets the real one's writes."""
        for factor, disk in self._disks.items() if sample.ids else ():
            for use, ids in sample.parts(uses, limit := factor * self._store.limit):
                is_written = "disk" in use.bound_for or not is_rationed
                kept = ids if is_written else [id for id in ids if id in disk.entries]
                disk.put(kept, Entry(use, sample.size))
            disk.trim(limit)

    def advice(self, spare_bytes: int) -> Advice:
        """Once the engines have gone, it tells of the sizes that they had."""
        if not self._requests or any(peer.is_engine for peer in self._peers):
            self._follow(sum(map(_pool_bytes, self._peers)))
        (pool_bytes, ram_bytes, disk_bytes), forecasts = self._sizes, []
        unwritten = self._stats.skipped_stores["disk"]["write_budget"] - self._skipped_before
        for ram, disk in CASES if self._prompt else ():
            reused = self._reused + self._anywhere[ram, disk] - self._anywhere[1, 1]
            held = self._reused - self._only_on_disk + self._in_memory[ram] - self._in_memory[1]
            share = min(max(reused / self._prompt, 0), 1)
            forecasts.append(Forecast(ram, disk, share, min(max(held / self._prompt, 0), share)))
        return Advice(
            forecasts,
            requests=self._requests,
            seconds=self._clock() - self._since,
            sampled_blocks=self._sampled,
            computed_bytes=self._computed_bytes,
            pool_bytes=pool_bytes,
            ram_bytes=ram_bytes,
            disk_bytes=disk_bytes,
            spare_bytes=spare_bytes,
            write_share=self._store.write_share,
            unwritten_blocks=unwritten,
            capped=[tier for tier, n in self._capped().items() if n > self._capped_before[tier]],
        )
