"""Tiers that hold 32 bits of each sampled key, and no copy. The keeper's loop owns them."""

import itertools
from collections import OrderedDict
from collections.abc import Container, Iterable
from typing import NamedTuple

from ...rules.worth import LifeTable
from ...tiers.history import Use
from ...tiers.ram.ranking import Ranked, Ranking

# Finding the lowest worth costs the same for one key as for many, so RAM swings about its limit.
SWING_SHARE, SWING_KEYS = 1 / 32, 32


class Entry(NamedTuple):
    use: Use
    size: int


class Lru:
    """An engine's pool, or the disk."""

    def __init__(self) -> None:
        self.entries: OrderedDict[int, Entry] = OrderedDict()
        self._held = 0

    def leading(self, ids: list[int], used_after: float) -> int:
        for count, id in enumerate(ids):
            if (entry := self.entries.get(id)) is None or entry.use.used_at <= used_after:
                return count
        return len(ids)

    def put(self, ids: list[int], entry: Entry) -> None:
        """Last to first, so that a tail goes before its head."""
        entries, before = self.entries, len(self.entries)
        for id in reversed(ids):
            entries[id] = entry
            entries.move_to_end(id)
        self._held += (len(entries) - before) * entry.size

    def trim(self, limit: float, most: int | None = None) -> list[tuple[int, Entry]]:
        gone: list[tuple[int, Entry]] = []
        while self._held > limit and len(gone) != most:
            gone.append(oldest := self.entries.popitem(last=False))
            self._held -= oldest[1].size
        return gone


class _Key(Ranked, eq=False, gc=False):
    id: int
    size: int


class Ram:
    """It evicts by the real tier's ranking, from the real tier's life table."""

    def __init__(self, table: LifeTable) -> None:
        self._ranking: Ranking[_Key] = Ranking(table)
        self._keys: dict[int, _Key] = {}
        self._held = 0

    def leading(self, ids: list[int], pool: Container[int], used_after: float) -> int:
        """Here or in that pool."""
        for count, id in enumerate(ids):
            if id not in pool:
                key = self._keys.get(id)
                if not (key and key.cohort and key.cohort.used_at > used_after):
                    return count
        return len(ids)

    def put(self, ids: list[int], entry: Entry) -> None:
        keys, before = self._keys, len(self._keys)
        self._ranking.put([keys.setdefault(id, _Key(id, entry.size)) for id in ids], entry.use)
        self._held += (len(keys) - before) * entry.size

    def discard(self, ids: Iterable[int]) -> None:
        if gone := [key for id in ids if (key := self._keys.pop(id, None))]:
            self._ranking.remove(gone)
            self._held -= sum(key.size for key in gone)

    def trim(self, limit: float, unit: float, now: float, used_after: float) -> None:
        swing = min(limit * SWING_SHARE, unit * SWING_KEYS)
        if self._held <= limit + swing:
            return
        ranking, excess, victims = self._ranking, self._held - limit + swing, set[int]()
        expired = itertools.takewhile(lambda x: x.used_at <= used_after, ranking.oldest_first())
        cohorts = itertools.chain(expired, (cohort for _, cohort in ranking.lowest_first(now)))
        for key in (key for cohort in cohorts for key in cohort.lowest_first()):
            excess -= key.size * (key.id not in victims)
            victims.add(key.id)
            if excess <= 0:
                break
        self.discard(victims)

    def close(self) -> None:
        """A key and its cohort refer to each other, and the collector sees neither."""
        for key in self._keys.values():
            key.join(None)
