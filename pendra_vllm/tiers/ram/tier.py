"""The RAM tier: one budget and one ranking over all pools. The keeper's loop owns it."""

import itertools
import logging
import math
import resource
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Protocol

from ...rules.budgets import segment_bytes
from ...rules.keys import SlotLayout
from ...rules.privacy import Reach
from ...rules.units import KIB, MIB
from ..base import Erasure, Holding
from ..context import SLICE, Slices, TierStats
from ..history import History, Use
from ..kept import Kept
from .pool import CachedBlock, NamespacePool
from .ranking import KEPT, NO_WORTH, Cohort, Ranking, Worth
from .segment import Segment

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 30.0
SHARD_GRACE_SECONDS = 2.0  # How long a copy waits for its other shards.
# A long write queue leaves leased copies at the oldest end. Evicting ahead pays for passing them.
PASSES_PER_VICTIM = 16
# In blocks of a slice: moving this many bytes counts as one, and looking at a segment as these.
MOVED_BYTES_A_BLOCK, SEGMENT_COST = 16 * KIB, SLICE // 8
_salt_of = attrgetter("salt")


class SegmentWatcher(Protocol):
    def segment_added(self, pool: NamespacePool, segment: Segment) -> None: ...
    def segment_removed(self, pool: NamespacePool, segment: Segment) -> None: ...


class RamTier:
    def __init__(
        self, clock: Callable[[], float], stats: TierStats, watcher: SegmentWatcher
    ) -> None:
        self.limit = 0
        self.cause = "full"  # Of evicting to that limit: "pressure" while it is lowered.
        self.buffer = 0  # What copies on their way to or from the disk may take regardless.
        self.unreturned = 0  # Given back, but a worker is late to unpin it.
        self.releases = 0  # Goes up whenever room may have come free.
        self.held = 0
        self.held_by: Counter[bytes] = Counter()  # By salt.
        self.tenant_share = 1.0  # Of the limit, that one salt may hold.
        self.kept = Kept()
        self.mapped = 0
        self.is_shrinking = False  # `advance` has slices to go.
        self.pools: dict[str, NamespacePool] = {}
        self._erasing: list[Erasure] = []
        self._slices = Slices()
        self.history = History(clock, stats.seen)
        self._ranking: Ranking[CachedBlock] = Ranking(self.history.table)
        self._paused_until = -math.inf
        self._serials = itertools.count()
        self._clock, self._stats, self._watcher = clock, stats, watcher
        # Workers outlive a keeper, and must not take its segments for the next one's.
        self._segment_ids = itertools.count(secrets.randbits(62))

    @property
    def capacity(self) -> int:
        return max(self.limit, self.buffer)

    @property
    def tenant_limit(self) -> int:
        return int(self.limit * self.tenant_share)

    @property
    def caps_tenants(self) -> bool:
        return self.tenant_limit < self.limit

    @property
    def has_work(self) -> bool:
        """For `advance`."""
        return self.is_shrinking or bool(self._slices)

    def pool_for(self, layout: SlotLayout) -> NamespacePool:
        if layout.namespace not in self.pools:
            self.pools[layout.namespace] = NamespacePool(layout)
        return self.pools[layout.namespace]

    def room(self, pool: NamespacePool) -> int:
        """How many more blocks it takes before any has to leave."""
        return pool.free_slots + (self.limit - self.unreturned - self.mapped) // pool.block_bytes

    def add(self, pool: NamespacePool, prompts: Iterable[Mapping[bytes, bytes]]) -> None:
        """A copy for each new key of each prompt, with its salt. See `make_room` first."""
        salts = (each for prompt in prompts for each in prompt.items())
        self.touch(added := [pool.place(k, salt) for k, salt in salts if k not in pool.blocks])
        for salt, own in itertools.groupby(added, _salt_of):
            self._count(salt, len(list(own)) * pool.block_bytes)

    def _count(self, salt: bytes, change: int) -> None:
        self.held += change
        self.held_by[salt] += change
        if not self.held_by[salt]:
            del self.held_by[salt]

    def touch(self, blocks: list[CachedBlock], holder: int = 0) -> None:
        """A request is using them. `holder` is a pool that has them too."""
        self.rank(blocks, Use(None, self._clock(), next(self._serials)), holder)

    def rank(self, blocks: list[CachedBlock], use: Use, holder: int = 0, position: int = 0) -> None:
        """They are of one pool. Each cohort has one salt, and is kept or not."""
        kept = self.kept.keys.get(blocks[0].pool.layout.namespace, ()) if blocks else ()
        alike = (lambda x: (x.salt, x.key in kept)) if kept else _salt_of
        for own in [list(own) for _, own in itertools.groupby(blocks, alike)]:
            self._ranking.put(
                own, use, KEPT if own[0].key in kept else holder, position, own[0].salt
            )
            position += len(own)

    def follow_kept(self, namespace: str, keys: Sequence[bytes]) -> None:
        """Call once these are kept, or no longer. It is no use of them."""
        blocks = self.pools[namespace].held(keys) if namespace in self.pools else []
        for cohort, own in itertools.groupby(blocks, attrgetter("cohort")):
            use = Use(cohort.kind, cohort.used_at, cohort.serial)
            self.rank(list(own), use, max(cohort.holder, 0), -cohort.nearness)

    def holdings(self) -> Iterator[Holding]:
        """Safe to go on with after a change, though it then misses what was used meanwhile."""
        for cohort in [x for queue in self._ranking.queues.values() for x in queue]:
            if cohort.staying:
                size = cohort.staying * (pool := cohort.items[-1].pool).block_bytes
                yield Holding(pool.layout, cohort.salt, size, cohort.used_at, cohort.holder == KEPT)

    def pool_ended(self, holder: int) -> None:
        """It has let go of all that it held."""

        def slices() -> Iterator[None]:
            while self._ranking.release(holder, SLICE // 2):
                yield

        self._slices.add(slices())

    def expect_pause(self) -> None:
        """An engine is going away, so what counts is each copy's worth by the time it is back."""
        self._paused_until = self._clock() + PAUSE_SECONDS

    def _lowest_first(
        self, salt: bytes | None = None
    ) -> Iterator[tuple[Worth, Cohort[CachedBlock]]]:
        return self._ranking.lowest_first(max(self._clock(), self._paused_until), salt)

    def worth(self, use: Use, position: int = 0) -> Worth:
        return self._ranking.worth(use, max(self._clock(), self._paused_until), -position)

    def is_past_share(self, salt: bytes, more: int) -> bool:
        return self.caps_tenants and self.held_by[salt] + more > self.tenant_limit

    def price(self, pool: NamespacePool, slots: int, salt: bytes | None = None) -> Worth:
        """Of the best copy that would have to leave for so many more: the tier, or that share."""
        room = self.room(pool) * pool.block_bytes
        if salt is not None:
            room = self.tenant_limit - self.held_by[salt]
        lacking, worth = slots * pool.block_bytes - max(room, 0), NO_WORTH
        for worth, cohort in self._lowest_first(salt) if lacking > 0 else ():
            lacking -= (
                cohort.staying * (tail := cohort.items[-1]).pool.block_bytes * (not tail.leases)
            )
            if lacking <= 0:
                return worth
        return worth

    def renew_grace(self, blocks: list[CachedBlock]) -> None:
        """A shard of each has landed. If that took long, the others still get their time."""
        renew_before = self._clock() - SHARD_GRACE_SECONDS / 8
        self.touch([c for c in blocks if c.cohort is not None and c.cohort.used_at < renew_before])

    def restored(self, blocks: list[CachedBlock], shards: int) -> None:
        """They have been read from a store, where only what may go to any tier is."""
        for block in blocks:
            block.landed(shards)
            block.widen_reach(Reach.ANY)
        self._stats.journal.note(blocks[0].pool.layout.namespace, (block.key for block in blocks))

    def drop_unfilled(self, blocks: Iterable[CachedBlock]) -> None:
        """So that their keys can be stored afresh. A slot stays leased while a read may land."""
        self._drop([block for block in blocks if block.missing and not block.dropped])

    def lease(self, blocks: Iterable[CachedBlock]) -> None:
        for block in blocks:
            block.lease()

    def release(self, blocks: Iterable[CachedBlock]) -> None:
        self.releases += 1
        for block in blocks:
            if block.release():
                continue
            if block.dropped:
                block.pool.vacate(block)
            elif block.missing == block.pool.all_shards:
                self._drop([block])

    def evict(self, blocks: Iterable[CachedBlock], cause: str) -> None:
        self._drop(list(blocks), cause)

    def _drop(self, blocks: list[CachedBlock], cause: str | None = None) -> None:
        self._ranking.remove(blocks)
        for (pool, salt), own in itertools.groupby(blocks, attrgetter("pool", "salt")):
            keys = []
            for block in own:
                keys.append(block.key)
                del pool.blocks[block.key]
                if not block.leases:
                    pool.vacate(block)
            self._count(salt, -len(keys) * pool.block_bytes)
            self._stats.journal.note(pool.layout.namespace, keys)
            if cause:
                self._stats.note_eviction("ram", cause, pool.layout.namespace, keys)

    def _evictable(self, cause: str, salt: bytes | None) -> Iterator[tuple[int, CachedBlock]]:
        """Each with how many were passed over so far. Under pressure, plainly the oldest first."""
        settled, passed = self._clock() - SHARD_GRACE_SECONDS, 0
        cohorts: Iterable[Cohort[CachedBlock]] = self._ranking.oldest_first(kept_last=True)
        if cause != "pressure":
            cohorts = (cohort for _, cohort in self._lowest_first(salt))
        for cohort in cohorts:
            if cohort.holder and cohort.items[0].leases and cohort.items[-1].leases:
                continue  # Most likely in the write queue, which is too long to look through.
            left, has_settled = cohort.staying, cohort.used_at < settled
            for block in itertools.filterfalse(attrgetter("leases"), reversed(cohort.items)):
                if block.cohort is cohort and (has_settled or not block.missing):
                    left -= 1
                    yield passed, block
            passed += left

    def _evict_lowest(
        self, size: int, cause: str, most: int = SLICE, salt: bytes | None = None
    ) -> int:
        """Returns how many went."""
        victims: list[CachedBlock] = []
        for passed, block in self._evictable(cause, salt):
            if len(victims) == most or (size <= 0 and len(victims) >= passed // PASSES_PER_VICTIM):
                break
            victims.append(block)
            size -= block.pool.block_bytes
        self._drop(victims, cause if self.limit else None)  # Or they only passed through a buffer.
        return len(victims)

    def expire(self, ttl: float) -> bool:
        """A slice of it. Returns whether more is due."""
        before = self._clock() - ttl
        cohorts = itertools.takewhile(lambda x: x.used_at <= before, self._ranking.oldest_first())
        stale = list(itertools.islice((b for x in cohorts for b in x.lowest_first()), SLICE))
        self.evict(stale, "expired")
        return len(stale) == SLICE

    def erase(self, erasure: Erasure) -> None:
        def slices() -> Iterator[None]:
            left = SLICE
            for owners in [x for pool in self.pools.values() for x in pool.owners.values()]:
                for start in range(0, len(owners), SLICE):
                    if left <= 0:
                        left = SLICE
                        yield
                    self._erase_among(some := owners[start : start + SLICE], erasure)
                    left -= len(some)
            self._erasing.remove(erasure)
            erasure.problems = []

        self._erasing.append(erasure)
        self._slices.add(slices())

    def _erase_among(self, blocks: Sequence[CachedBlock | None], erasure: Erasure) -> None:
        gone = [x for x in blocks if x and not x.dropped and erasure.matches(x.pool.layout, x.salt)]
        erasure.erased_bytes += sum(block.pool.block_bytes for block in gone)
        self.evict(gone, erasure.cause)

    def make_share(self, salt: bytes, size: int, spared: int = 0) -> bool:
        """Evicts the tenant's own, until so much more fits its cap. Retry as for `make_room`.

        `spared` is what the same lease holds already, besides kept copies.
        """
        most = max(self.tenant_limit - size, self.kept.sizes[salt] + spared)  # Or it never fits.
        if (excess := self.held_by[salt] - most) > 0:
            self.is_shrinking |= self._evict_lowest(excess, "tenant_cap", salt=salt) == SLICE
        return self.held_by[salt] <= most

    def make_room(self, pool: NamespacePool, slots: int) -> bool:
        """Whether the pool now has that many free slots. If not, retry when `releases` rises."""
        pool.wanted_at, left = self._clock(), SLICE + slots
        while (lacking := slots - pool.free_slots) > 0:
            if self.grow(pool):
                continue
            if left <= 0:  # Another pool is slow to give a segment up.
                self.is_shrinking = True
                return False
            cost = self._shed_segment(left, keep=pool) or self._evict_lowest(
                lacking * pool.block_bytes, "full", left
            )
            if not cost:
                return False
            left -= cost + SEGMENT_COST // 8
        return True

    def segment_slots(self, pool: NamespacePool) -> int:
        sizes = pool.layout.slot_bytes
        return max(segment_bytes(self.capacity, len(sizes)) // max(sizes), 1)

    def grow(self, pool: NamespacePool) -> bool:
        room = max(self.limit - self.unreturned, self.buffer) - self.mapped
        slots = min(self.segment_slots(pool), room // pool.block_bytes)
        if slots <= 0:
            return False
        # Two for each shard, and the clients need some: see `Segment`.
        descriptors = sum(2 * len(h.owners) * len(h.layout.slot_bytes) for h in self.pools.values())
        if descriptors > resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4:
            return False
        try:
            sizes = pool.layout.slot_bytes
            segment = Segment(next(self._segment_ids), slots, sizes, pool.nodes)
        except OSError as error:
            logger.warning("Can't add to the RAM tier: %s", error)
            return False
        pool.add_segment(segment)
        self.mapped += segment.size
        self._watcher.segment_added(pool, segment)
        return True

    def _empty_segment(self, pool: NamespacePool, segment: Segment, left: int) -> int:
        """Moves some copies out, and removes it after the last. Returns the slice's cost."""
        each = 1 + pool.block_bytes // MOVED_BYTES_A_BLOCK
        blocks = pool.blocks_in(segment, max(left // each, 1))
        for erasure in self._erasing:  # Or they could move to where it has already been.
            self._erase_among(blocks, erasure)
        pool.move_out(segment, [block for block in blocks if not block.dropped])
        if len(segment.free) == segment.slots:
            pool.remove_segment(segment)
            self.mapped -= segment.size
            segment.closed = True
            self._watcher.segment_removed(pool, segment)
        return SEGMENT_COST + each * len(blocks)

    def _shed_segment(self, left: int, keep: NamespacePool | None = None) -> int:
        for pool in self.pools.values():
            if pool is not keep and (segment := pool.spare_segment()):
                return self._empty_segment(pool, segment, left)
        return 0

    def shed_spare(self, pool: NamespacePool, keep_slots: int) -> bool:
        """A slice of it. Returns whether more is due."""
        left = SLICE
        while (segment := pool.spare_segment()) and pool.free_slots - segment.slots >= keep_slots:
            if left <= 0:
                return True
            left -= self._empty_segment(pool, segment, left)
        return False

    def trim(self) -> None:
        if self.held > self.limit:
            self.is_shrinking |= self._evict_lowest(self.held - self.limit, self.cause) == SLICE

    def advance(self) -> None:
        """A slice of erasing, and one of evicting and closing segments to keep the budget."""
        self._slices.run()
        self.releases += self.is_shrinking
        self.is_shrinking, left = False, SLICE
        if self.caps_tenants:
            most = self.tenant_limit
            for salt in [salt for salt, held in self.held_by.items() if held > most]:
                held = self.held
                self.make_share(salt, 0)
                if self.held < held:  # One in a slice, since finding its copies takes a while.
                    self.is_shrinking = True
                    return
        self.trim()
        while self.mapped > self.capacity and left > 0:
            if cost := self._shed_segment(left):
                left -= cost
            elif self.is_shrinking or self.mapped - self.held > self._largest_segments():
                return  # There is room enough, or soon will be, but no segment is free of leases.
            elif cost := self._evict_lowest(4 * MIB, self.cause):
                left -= cost + SEGMENT_COST // 8
            else:
                return
        self.is_shrinking |= left <= 0

    def _largest_segments(self) -> int:
        return sum(max((s.size for s in h.owners), default=0) for h in self.pools.values())
