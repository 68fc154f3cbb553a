"""Which copies leave RAM first: the least recently used, with a bonus for prefixes seen before.

Most prompts never return, and those that have returned once tend to again. How large a bonus pays
depends on the traffic and the tier's size, so small shadow caches try each one on a sample of the
keys, and the tier follows the best. One of them is plain LRU, which it therefore doesn't trail.
"""

import heapq
import mmap
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Generic, TypeVar

T = TypeVar("T")

BONUSES = (0, 0.5, 1, 2, 4, 8)  # In turnovers of the tier.
SHADOW_BLOCKS = 1024
SCORE_HALF_LIFE = 8  # Likewise.
HISTORY_PER_BLOCK = 8
MAX_HISTORY = 2**22


class Ranking(Generic[T]):
    """Two queues, each least recently used first. The clock counts bytes taken in."""

    def __init__(self) -> None:
        self.queues: tuple[OrderedDict[T, int], ...] = (OrderedDict(), OrderedDict())
        self.clock = 0

    def put(self, items: Iterable[T], proven: bool) -> None:
        self.clock += 1
        clock, queue, other = self.clock, self.queues[proven], self.queues[not proven]
        for item in items:
            if other.pop(item, None) is None and item in queue:
                queue.move_to_end(item)
            queue[item] = clock

    def refresh(self, items: Iterable[T]) -> None:
        self.clock += 1
        clock, (fresh, proven) = self.clock, self.queues
        for item in items:
            queue = proven if item in proven else fresh
            queue[item] = clock
            queue.move_to_end(item)

    def remove(self, item: T) -> None:
        if self.queues[0].pop(item, None) is None:
            del self.queues[1][item]

    def lowest_first(self, bonus: float) -> Iterator[T]:
        proven = ((item, clock + bonus) for item, clock in self.queues[1].items())
        return map(itemgetter(0), heapq.merge(self.queues[0].items(), proven, key=itemgetter(1)))


def marks_of(keys: Iterable[bytes]) -> list[int]:
    """Keys are hashes already."""
    return [int.from_bytes(key[:8]) for key in keys]


class History:
    """Which keys have been seen, evicted ones too. Newer ones overwrite older at random."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        size = min(HISTORY_PER_BLOCK * max(blocks, 1), MAX_HISTORY)
        self._table = memoryview(mmap.mmap(-1, 4 * size, mmap.MAP_PRIVATE)).cast("I")

    def has(self, mark: int) -> bool:
        return self._table[mark % len(self._table)] == mark >> 32

    def note(self, marks: Sequence[int]) -> int:
        """Returns how many at the start were seen before. A block vouches for all before it."""
        table, size = self._table, len(self._table)
        seen = next((n for n in range(len(marks), 0, -1) if self.has(marks[n - 1])), 0)
        for mark in marks:
            table[mark % size] = mark >> 32
        return seen


class _Shadow:
    def __init__(self, bonus: float) -> None:
        self.bonus = bonus
        self.score = 0.0
        self._ranking: Ranking[int] = Ranking()
        self._weights: dict[int, int] = {}
        self._held = 0

    def use(self, proven: list[int], fresh: list[int], weight: int, capacity: int) -> None:
        for mark in (*proven, *fresh):
            if mark in self._weights:
                self.score += weight
            else:
                self._weights[mark] = weight
                self._held += weight
                self._ranking.clock += weight
        self._ranking.put(reversed(fresh), proven=False)
        self._ranking.put(reversed(proven), proven=True)
        victims, candidates = [], self._ranking.lowest_first(self.bonus * capacity)
        while self._held > capacity:
            victims.append(mark := next(candidates))
            self._held -= self._weights.pop(mark)
        for mark in victims:
            self._ranking.remove(mark)


class Tuner:
    def __init__(self) -> None:
        self._shadows = [_Shadow(bonus) for bonus in BONUSES]
        self._best = self._shadows[0]

    @property
    def bonus(self) -> float:
        return self._best.bonus

    def observe(self, marks: Sequence[int], seen: int, block_bytes: int, capacity: int) -> None:
        """One request's keys, of which the first `seen` were seen before."""
        share = min(SHADOW_BLOCKS * block_bytes / capacity, 1)
        weight, below = int(block_bytes / share), share * 2**64
        proven = [mark for mark in marks[:seen] if mark < below]
        fresh = [mark for mark in marks[seen:] if mark < below]
        fade = 0.5 ** (len(marks) * block_bytes / capacity / SCORE_HALF_LIFE)
        for shadow in self._shadows:
            shadow.score *= fade
            if proven or fresh:
                shadow.use(proven, fresh, weight, capacity)
        self._best = max((self._best, *self._shadows), key=lambda shadow: shadow.score)
