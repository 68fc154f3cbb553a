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
from ..rules.units import KIB, MIB
from .context import SLICE, Tally
from .eviction import History, Tuner, marks_of
from .ranking import Ranking
from .segment import Segment
from .shelf import Copy, Shelf

logger = logging.getLogger(__name__)

SHARD_GRACE_SECONDS = 2.0  # How long a copy waits for its other shards.
# A long write queue leaves leased copies at the oldest end. Evicting ahead pays for passing them.
PASSES_PER_VICTIM = 16
# In blocks of a slice: moving this many bytes counts as one, and looking at a segment as these.
MOVED_BYTES_A_BLOCK, SEGMENT_COST = 16 * KIB, SLICE // 8
Doomed = Callable[[Copy], bool]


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
        self.is_shrinking = False  # `give_back` has slices to go.
        self.shelves: dict[str, Shelf] = {}
        self._erasing: list[tuple[Doomed, str]] = []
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
        if layout.namespace not in self.shelves:
            self.shelves[layout.namespace] = Shelf(layout)
        return self.shelves[layout.namespace]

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

    def _evict_lowest(self, size: int, cause: str, most: int = SLICE) -> int:
        """Returns how many went."""
        victims: list[Copy] = []
        for passed, copy in self._evictable(cause):
            if len(victims) == most or (size <= 0 and len(victims) >= passed // PASSES_PER_VICTIM):
                break
            victims.append(copy)
            size -= copy.shelf.block_bytes
        if self.limit:
            self.evict(victims, cause)
        else:  # They were only passing through the buffer.
            self._drop(victims)
        return len(victims)

    def expire(self, ttl: float) -> bool:
        """A slice of it. Returns whether more is due."""
        stale = list(itertools.islice(self._ranking.unused_since(self._clock() - ttl), SLICE))
        self.evict(stale, "expired")
        return len(stale) == SLICE

    def erase(self, doomed: Doomed, cause: str) -> Iterator[None]:
        """In slices."""
        self._erasing.append((doomed, cause))
        left = SLICE
        for owners in [owners for h in self.shelves.values() for owners in h.owners.values()]:
            for start in range(0, len(owners), SLICE):
                if left <= 0:
                    left = SLICE
                    yield
                some = owners[start : start + SLICE]
                self.evict((c for c in some if c and not c.dropped and doomed(c)), cause)
                left -= len(some)
        self._erasing.remove((doomed, cause))

    def make_room(self, shelf: Shelf, slots: int) -> bool:
        """Whether `shelf` now has that many free slots. If not, ask again when `releases` rises."""
        shelf.wanted_at, left = self._clock(), SLICE + slots
        while (lacking := slots - shelf.free_slots) > 0:
            if self.grow(shelf):
                continue
            if left <= 0:  # Another shelf is slow to give a segment up.
                self.is_shrinking = True
                return False
            cost = self._shed_segment(left, keep=shelf) or self._evict_lowest(
                lacking * shelf.block_bytes, "full", left
            )
            if not cost:
                return False
            left -= cost + SEGMENT_COST // 8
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

    def _empty_segment(self, shelf: Shelf, segment: Segment, left: int) -> int:
        """Moves some copies out, and removes it after the last. Returns the slice's cost."""
        each = 1 + shelf.block_bytes // MOVED_BYTES_A_BLOCK
        copies = shelf.copies_in(segment, max(left // each, 1))
        for doomed, cause in self._erasing:  # Or they could move to where it has already been.
            self.evict((copy for copy in copies if not copy.dropped and doomed(copy)), cause)
        shelf.move_out(segment, [copy for copy in copies if not copy.dropped])
        if len(segment.free) == segment.slots:
            shelf.remove_segment(segment)
            self.mapped -= segment.size
            segment.closed = True
            self._watcher.segment_removed(shelf, segment)
        return SEGMENT_COST + each * len(copies)

    def _shed_segment(self, left: int, keep: Shelf | None = None) -> int:
        for shelf in self.shelves.values():
            if shelf is not keep and (segment := shelf.spare_segment()):
                return self._empty_segment(shelf, segment, left)
        return 0

    def shed_spare(self, shelf: Shelf, keep_slots: int) -> bool:
        """A slice of it. Returns whether more is due."""
        left = SLICE
        while (segment := shelf.spare_segment()) and shelf.free_slots - segment.slots >= keep_slots:
            if left <= 0:
                return True
            left -= self._empty_segment(shelf, segment, left)
        return False

    def trim(self, cause: str) -> None:
        if self.held > self.limit:
            self.is_shrinking |= self._evict_lowest(self.held - self.limit, cause) == SLICE

    def give_back(self, cause: str) -> None:
        """A slice of dropping the oldest copies, and closing segments, to keep the budget."""
        self.releases += self.is_shrinking
        self.is_shrinking, left = False, SLICE
        self.trim(cause)
        while self.mapped > self.capacity and left > 0:
            if cost := self._shed_segment(left):
                left -= cost
            elif self.is_shrinking or self.mapped - self.held > self._largest_segments():
                return  # There is room enough, or soon will be, but no segment is free of leases.
            elif cost := self._evict_lowest(4 * MIB, cause):
                left -= cost + SEGMENT_COST // 8
            else:
                return
        self.is_shrinking |= left <= 0

    def _largest_segments(self) -> int:
        return sum(max((s.size for s in h.owners), default=0) for h in self.shelves.values())
