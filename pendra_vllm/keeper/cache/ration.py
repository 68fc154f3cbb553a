"""Chooses what to write when the store can't take it all. The keeper's loop owns it."""

from collections import Counter

from ...rules.keys import SlotLayout
from ...rules.worth import Kind, LifeTable
from ...tiers.base import Store
from ...tiers.context import Context

# The drive's share falls each time that it drops writes, and climbs back while it drops none.
FALL, FALL_SECONDS, CLIMB_A_SECOND, LEAST_SHARE = 0.8, 1.0, 0.02, 0.01
SURE_CHANCE, SURE_DOWN_TO_SHARE = 0.75, 0.05  # Such a write is never put off for a better one.
FADE_OFFERS = 1024
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly between 0 and 1.


class Ration:
    def __init__(self, store: Store, table: LifeTable, context: Context) -> None:
        self._store, self._table = store, table
        self._clock, self._stats = context.clock, context.stats
        self._offered: Counter[Kind] = Counter()  # Bytes, of late.
        self._offers = 0
        self._fell_to, self._fell_at = 1.0, self._clock()

    @property
    def _drive_share(self) -> float:
        return min(self._fell_to + (self._clock() - self._fell_at) * CLIMB_A_SECOND, 1)

    @property
    def binds(self) -> bool:
        """Then nothing is written before its request has ended, and shown its kind."""
        return min(self._drive_share, self._store.write_share) < 1

    def fell_behind(self) -> None:
        if (now := self._clock()) - self._fell_at >= FALL_SECONDS:
            self._fell_to, self._fell_at = max(self._drive_share * FALL, LEAST_SHARE), now

    def allows(self, kind: Kind, layout: SlotLayout, keys: list[bytes], lacks_head: bool) -> bool:
        """If these are among that share of the recent offers which is likeliest to return."""
        self._offers += 1
        if not self._offers % FADE_OFFERS:
            self._offered = Counter({kind: size // 2 for kind, size in self._offered.items()})
        self._offered[kind] += len(keys) * layout.block_bytes
        budget, drive = self._store.write_share, self._drive_share
        if (share := min(budget, drive)) >= 1:
            return True
        chance, own = self._table.chance, self._table.chance(kind)
        better = sum(size for other, size in self._offered.items() if chance(other) > own)
        equal = sum(size for other, size in self._offered.items() if chance(other) == own)
        left = share * self._offered.total() - better
        is_sure = own >= SURE_CHANCE and share >= SURE_DOWN_TO_SHARE
        if not lacks_head and (is_sure or left > equal * (self._offers * _GOLDEN % 1)):
            return True
        cause = "backlog" if drive < budget else "write_budget"
        self._stats.note_skip(self._store.name, cause, layout.namespace, keys)
        return False
