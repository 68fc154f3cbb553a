"""The RAM tier: one budget and one order of use over every namespace's shelf."""

import itertools
import logging
import resource
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Protocol

from ..rules.budgets import segment_bytes
from ..rules.keys import Layout
from ..rules.units import MIB
from .context import Tally
from .eviction import History, Tuner, marks_of
from .ranking import Ranking
from .segment import Segment
from .shelf import Copy, Shelf

logger = logging.getLogger(__name__)

SHARD_GRACE_SECONDS = 2.0  # How long a copy waits for its other shards.
# A long write queue leaves leased copies at the oldest end. Evicting ahead pays for passing them.
PASSES_PER_VICTIM = 16
MAX_MOVED_AT_ONCE = 512 * MIB  # Compaction holds up every lookup.


class SegmentWatcher(Protocol):
    def segment_added(self, shelf: Shelf, segment: Segment) -> None: ...
    def segment_removed(self, shelf: Shelf, segment: Segment) -> None: ...


class RamTier:
    def __init__(self, clock: Callable[[], float], tally: Tally, watcher: SegmentWatcher) -> None:
        self.limit = 0
        self.buffer = 0  # What copies on their way to or from the disk may take regardless.
        self.unreturned = 0  # Given back, but a worker is late to unpin it.
        self.releases = 0  # Goes up whenever room may have come free.
        self.held = 0
        self.mapped = 0
        self.shelves: dict[str, Shelf] = {}
        self._ranking: Ranking[Copy] = Ranking()
        self._tuner = Tuner()
        self._clock = clock
        self._tally = tally
        self._watcher = watcher
        # Workers outlive a keeper, and must not take its segments for the next one's.
        self._segment_ids = itertools.count(secrets.randbits(62))

    @property
    def capacity(self) -> int:
        return max(self.limit, self.buffer)

    def shelf_for(self, layout: Layout) -> Shelf:
        return self.shelves.setdefault(layout.namespace, Shelf(layout))

    def add(self, shelf: Shelf, prompts: Iterable[Mapping[bytes, bytes]]) -> None:
        """A copy for each new key of each prompt, with its salt. See `make_room` first."""
        fresh: list[Copy] = []
        proven: list[Copy] = []
        for salts in prompts:
            copies = [shelf.place(k, salt) for k, salt in salts.items() if k not in shelf.copies]
            seen = shelf.history.seen(marks_of(copy.key for copy in copies))
            proven += copies[:seen]
            fresh += copies[seen:]
        size, now = (len(fresh) + len(proven)) * shelf.block_bytes, self._clock()
        self._ranking.clock += size
        self._ranking.put(fresh, proven=False, now=now)
        self._ranking.put(proven, proven=True, now=now)
        self.held += size

    def touch(self, copies: list[Copy]) -> None:
        self._ranking.refresh(copies, self._clock())

    def renew_grace(self, copies: list[Copy]) -> None:
        """A shard of each has landed. If that took long, the others still get their time."""
        renew_before = self._clock() - SHARD_GRACE_SECONDS / 8
        self.touch([c for c in copies if c.batch is not None and c.batch.used_at < renew_before])

    def request_ended(self, shelf: Shelf, keys: Sequence[bytes], reused: int) -> None:
        """Call once for each request, with all of its keys."""
        blocks, marks = self.limit // shelf.block_bytes, marks_of(keys)
        if not blocks:
            return
        if not blocks / 2 <= shelf.history.blocks <= blocks * 2:
            shelf.history = History(blocks)
        seen, now = max(shelf.history.seen(marks), reused), self._clock()
        shelf.history.note(marks)
        self._tuner.observe(marks, seen, shelf.block_bytes, self.limit)
        self._ranking.put(shelf.held(keys[seen:]), proven=False, now=now)
        self._ranking.put(shelf.held(keys[:seen]), proven=True, now=now)

    def make_public(self, shelf: Shelf, keys: Sequence[bytes]) -> None:
        new = [copy for copy in shelf.held(keys) if not copy.public]
        for copy in new:
            copy.public = True
        self._tally.journal.note(shelf.layout.namespace, (copy.key for copy in new))

    def lease(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            copy.leases += 1
            copy.segment.leases += 1

    def release(self, copies: Iterable[Copy]) -> None:
        self.releases += 1
        for copy in copies:
            copy.leases -= 1
            copy.segment.leases -= 1
            if copy.leases:
                continue
            if copy.dropped:
                copy.shelf.vacate(copy)
            elif copy.missing == copy.shelf.all_shards:
                self._drop([copy])

    def evict(self, copies: Iterable[Copy], cause: str) -> None:
        if victims := list(copies):
            self._drop(victims)
            self._tally.evictions["ram"][cause] += len(victims)

    def _drop(self, copies: list[Copy]) -> None:
        self._ranking.remove(copies)
        for shelf, own in itertools.groupby(copies, attrgetter("shelf")):
            keys = []
            for copy in own:
                keys.append(copy.key)
                del shelf.copies[copy.key]
                if not copy.leases:
                    shelf.vacate(copy)
            self.held -= len(keys) * shelf.block_bytes
            self._tally.journal.note(shelf.layout.namespace, keys)

    def _evictable(self, cause: str) -> Iterator[tuple[int, Copy]]:
        """Each with how many were passed over so far. Under pressure, plainly the oldest first."""
        settled, passed = self._clock() - SHARD_GRACE_SECONDS, 0
        for copy in self._ranking.lowest_first(self._tuner.bonus * self.limit * (cause == "full")):
            assert copy.batch is not None
            if not copy.leases and (not copy.missing or copy.batch.used_at < settled):
                yield passed, copy
            else:
                passed += 1

    def _evict_lowest(self, size: int, cause: str) -> bool:
        victims: list[Copy] = []
        for passed, copy in self._evictable(cause):
            if size <= 0 and len(victims) >= passed // PASSES_PER_VICTIM:
                break
            victims.append(copy)
            size -= copy.shelf.block_bytes
        if self.limit:
            self.evict(victims, cause)
        else:  # They were only passing through the buffer.
            self._drop(victims)
        return bool(victims)

    def expire(self, ttl: float) -> None:
        self.evict(self._ranking.unused_since(self._clock() - ttl), "expired")

    def make_room(self, shelf: Shelf, slots: int) -> bool:
        """Whether `shelf` now has that many free slots. If not, leases are in the way."""
        shelf.wanted_at = self._clock()
        while shelf.free_slots < slots:
            if self.grow(shelf) or self._shed_segment(keep=shelf) is not None:
                continue
            if not self._evict_lowest((slots - shelf.free_slots) * shelf.block_bytes, "full"):
                return False
        return True

    def segment_slots(self, shelf: Shelf) -> int:
        sizes = shelf.layout.slot_bytes
        return max(segment_bytes(self.capacity, len(sizes)) // max(sizes), 1)

    def grow(self, shelf: Shelf) -> bool:
        room = max(self.limit - self.unreturned, self.buffer) - self.mapped
        slots = min(self.segment_slots(shelf), room // shelf.block_bytes)
        if slots <= 0:
            return False
        # Two for each shard, and the clients need some: see `Segment`.
        descriptors = sum(
            2 * len(h.owners) * len(h.layout.slot_bytes) for h in self.shelves.values()
        )
        if descriptors > resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4:
            return False
        try:
            sizes = shelf.layout.slot_bytes
            segment = Segment(next(self._segment_ids), slots, sizes, shelf.nodes)
        except OSError as error:
            logger.warning("Can't add to the RAM tier: %s", error)
            return False
        shelf.add_segment(segment)
        self.mapped += segment.size
        self._watcher.segment_added(shelf, segment)
        return True

    def _remove_segment(self, shelf: Shelf, segment: Segment) -> int:
        moved = shelf.remove_segment(segment)
        self.mapped -= segment.size
        segment.closed = True
        self._watcher.segment_removed(shelf, segment)
        return moved

    def _shed_segment(self, keep: Shelf | None = None) -> int | None:
        for shelf in self.shelves.values():
            if shelf is not keep and (segment := shelf.spare_segment()):
                return self._remove_segment(shelf, segment)
        return None

    def shed_spare(self, shelf: Shelf, keep_slots: int) -> None:
        moved = 0
        while moved < MAX_MOVED_AT_ONCE and (segment := shelf.spare_segment()):
            if shelf.free_slots - segment.slots < keep_slots:
                return
            moved += self._remove_segment(shelf, segment)

    def trim(self, cause: str) -> None:
        if self.held > self.limit:
            self._evict_lowest(self.held - self.limit, cause)

    def give_back(self, cause: str) -> None:
        """Drops the oldest copies, and closes segments, until the budget is kept."""
        self.trim(cause)
        moved = 0
        while self.mapped > self.capacity and moved < MAX_MOVED_AT_ONCE:
            if (shed := self._shed_segment()) is not None:
                moved += shed
            elif self.mapped - self.held > self._largest_segments():
                return  # There is room enough, but every segment holds a lease just now.
            elif not self._evict_lowest(4 * MIB, cause):
                return

    def _largest_segments(self) -> int:
        return sum(max((s.size for s in h.owners), default=0) for h in self.shelves.values())
