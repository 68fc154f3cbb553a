"""Which copies leave RAM first: the least recently used, with a bonus for prefixes seen before.

Most prompts never return, and those that have returned once tend to again. How large a bonus pays
depends on the traffic and the tier's size, so small shadow caches try each one on a sample of the
keys, and the tier follows the best. One of them is plain LRU, which it therefore doesn't trail.
The keeper's loop owns it.
"""

import mmap
from collections.abc import Iterable, Sequence

from .ranking import Ranked, Ranking

BONUSES = (0, 0.5, 1, 2, 4, 8)  # In turnovers of the tier.
SHADOW_BLOCKS = 1024
SCORE_HALF_LIFE = 8  # Likewise.
HISTORY_PER_BLOCK = 8
MAX_HISTORY = 2**22


def ids_of(keys: Iterable[bytes]) -> list[int]:
    """Keys are hashes already."""
    return [int.from_bytes(key[:8]) for key in keys]


class History:
    """Which keys have been seen, evicted ones too. Newer ones overwrite older at random."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        size = min(HISTORY_PER_BLOCK * max(blocks, 1), MAX_HISTORY)
        self._table = memoryview(mmap.mmap(-1, 4 * size, mmap.MAP_PRIVATE)).cast("I")

    def seen(self, ids: Sequence[int]) -> int:
        """How many at the start were seen before. A block vouches for all before it."""
        table, size = self._table, len(self._table)
        for count in range(len(ids), 0, -1):
            if table[(id := ids[count - 1]) % size] == id >> 32:
                return count
        return 0

    def note(self, ids: Iterable[int]) -> None:
        table, size = self._table, len(self._table)
        for id in ids:
            table[id % size] = id >> 32


class _Ghost(Ranked, eq=False, gc=False):
    id: int
    weight: int


class _Shadow:
    def __init__(self, bonus: float) -> None:
        self.bonus = bonus
        self.score = 0.0
        self._ranking: Ranking[_Ghost] = Ranking()
        self._ghosts: dict[int, _Ghost] = {}
        self._held = 0

    def use(self, proven: list[int], fresh: list[int], weight: int, capacity: int) -> None:
        ghosts = self._ghosts
        for id in (*proven, *fresh):
            if id in ghosts:
                self.score += weight
            else:
                ghosts[id] = _Ghost(id, weight)
                self._held += weight
                self._ranking.clock += weight
        self._ranking.put(map(ghosts.__getitem__, fresh), proven=False)
        self._ranking.put(map(ghosts.__getitem__, proven), proven=True)
        victims, candidates = [], self._ranking.lowest_first(self.bonus * capacity)
        while self._held > capacity:
            victims.append(ghost := next(candidates))
            self._held -= ghosts.pop(ghost.id).weight
        self._ranking.remove(victims)


class Tuner:
    def __init__(self) -> None:
        self._shadows = [_Shadow(bonus) for bonus in BONUSES]
        self._best = self._shadows[0]

    @property
    def bonus(self) -> float:
        return self._best.bonus

    def observe(self, ids: Sequence[int], seen: int, block_bytes: int, capacity: int) -> None:
        """One request's keys, of which the first `seen` were seen before."""
        share = min(SHADOW_BLOCKS * block_bytes / capacity, 1)
        weight, below = int(block_bytes / share), share * 2**64
        proven = [id for id in ids[:seen] if id < below]
        fresh = [id for id in ids[seen:] if id < below]
        fade = 0.5 ** (len(ids) * block_bytes / capacity / SCORE_HALF_LIFE)
        for shadow in self._shadows:
            shadow.score *= fade
            if proven or fresh:
                shadow.use(proven, fresh, weight, capacity)
        self._best = max((self._best, *self._shadows), key=lambda shadow: shadow.score)
