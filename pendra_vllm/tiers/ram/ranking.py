"""The order in which copies leave RAM, at two pointers each. The keeper's loop owns it.

A cohort was used together. Those that an engine's pool still holds go first, since the pool hands
them back before it lets them go. The rest go by worth, and those that are kept not at all.
"""

import bisect
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from ...rules.worth import UNKNOWN, Kind, LifeTable
from ..history import Use

IN_USE_SECONDS = 60.0  # For so long, a request that hasn't ended may still want its copies.
KEPT = -1  # In place of a holder.


class Worth(NamedTuple):
    """Where nothing has been learnt, only the time of use differs."""

    density: float
    used_at: float = -math.inf
    serial: int = 0
    nearness: int = 0

    def beats(self, other: "Worth") -> bool:
        """Of one use, the head does, though their densities were read a moment apart."""
        return self.nearness > other.nearness if self[1:3] == other[1:3] else self > other


NO_WORTH = Worth(-1)


class Ranked(msgspec.Struct, eq=False, gc=False, kw_only=True):
    cohort: "Cohort[Any] | None" = None  # Its place in the order.

    def join(self, cohort: "Cohort[Any] | None") -> None:
        self.cohort = cohort


T = TypeVar("T", bound=Ranked)
_cohort_of, _order = attrgetter("cohort"), attrgetter("used_at", "serial", "nearness")


class Cohort(msgspec.Struct, Generic[T], eq=False, gc=False):
    items: list[T]  # With some that have left since, but never last, and at most half.
    staying: int
    kind: Kind | None
    used_at: float
    serial: int
    nearness: int  # To the prompt's start: minus its position.
    holder: int  # The pool that has these too, or 0.
    salt: bytes

    def lowest_first(self) -> Iterator[T]:
        """A tail goes before the head that it needs."""
        return (item for item in reversed(self.items) if item.cohort is self)


# Each is oldest first. A holder's has all kinds, and the others one each.
Queues = dict[int | Kind | None, list[Cohort[T]]]


class Ranking(Generic[T]):
    def __init__(self, table: LifeTable) -> None:
        self.queues: Queues[T] = {}
        self._by_salt: dict[bytes, Queues[T]] = {}  # Only of those that have been asked about.
        self._table = table

    def worth(self, of: Use | Cohort[T], now: float, nearness: int) -> Worth:
        density = math.inf
        if of.kind or now - of.used_at >= IN_USE_SECONDS:
            density = self._table.density(of.kind or UNKNOWN, now - of.used_at)
        return Worth(density, of.used_at, of.serial, nearness)

    def put(
        self, items: Iterable[T], use: Use, holder: int = 0, position: int = 0, salt: bytes = b""
    ) -> None:
        """`items` are in the order of their prompt, from this position on."""
        if listed := list(dict.fromkeys(items)):
            self.remove(listed)
            cohort = Cohort(
                listed, len(listed), use.kind, use.used_at, use.serial, -position, holder, salt
            )
            self._enqueue(cohort)
            for item in listed:
                item.join(cohort)

    def _enqueue(self, cohort: Cohort[T]) -> None:
        for queues in self._places_of(cohort):
            bisect.insort(queues.setdefault(cohort.holder or cohort.kind, []), cohort, key=_order)

    def _places_of(self, cohort: Cohort[T]) -> tuple[Queues[T], ...]:
        own = self._by_salt.get(cohort.salt)
        return (self.queues,) if own is None else (self.queues, own)

    def _queues_of(self, salt: bytes) -> Queues[T]:
        if salt not in self._by_salt:
            own = ((name, [x for x in all if x.salt == salt]) for name, all in self.queues.items())
            self._by_salt[salt] = {name: queue for name, queue in own if queue}
        return self._by_salt[salt]

    def remove(self, items: list[T]) -> None:
        leaving = Counter(filter(None, map(_cohort_of, items)))
        for item in items:
            item.join(None)
        for cohort, count in leaving.items():
            cohort.staying -= count
            if not cohort.staying:
                self._unqueue(cohort)
            elif 2 * cohort.staying < len(cohort.items):
                cohort.items = [item for item in cohort.items if item.cohort is cohort]
            else:
                while cohort.items[-1].cohort is not cohort:
                    cohort.items.pop()

    def _unqueue(self, cohort: Cohort[T]) -> None:
        for queues in self._places_of(cohort):
            queue = queues[name := cohort.holder or cohort.kind]
            del queue[queue.index(cohort, bisect.bisect_left(queue, _order(cohort), key=_order))]
            if not queue:
                del queues[name]
        if not self._by_salt.get(cohort.salt, True):
            del self._by_salt[cohort.salt]

    def release(self, holder: int, most: int) -> bool:
        """So many of its cohorts now go by their worth. Returns whether more are left."""
        for cohort in self.queues.get(holder, [])[-most:]:
            self._unqueue(cohort)
            cohort.holder = 0
            self._enqueue(cohort)
        return holder in self.queues

    def lowest_first(
        self, now: float, salt: bytes | None = None
    ) -> Iterator[tuple[Worth, Cohort[T]]]:
        """Of one tenant, or of all."""
        named = (self.queues if salt is None else self._queues_of(salt)).items()
        for name, queue in named:
            if isinstance(name, int) and name != KEPT:  # The newest are furthest from being spilt.
                yield from zip(itertools.repeat(NO_WORTH), reversed(queue))
        queues = (queue for name, queue in named if not isinstance(name, int))
        yield from heapq.merge(*(self._from_both_ends(x, now) for x in queues), key=lambda x: x[0])

    def _from_both_ends(
        self, queue: list[Cohort[T]], now: float
    ) -> Iterator[tuple[Worth, Cohort[T]]]:
        """Worth may rise with age, until a return is due, before it falls."""
        first, last = 0, len(queue) - 1
        while first <= last:
            old, new = (self.worth(x, now, x.nearness) for x in (queue[first], queue[last]))
            if old <= new:
                yield old, queue[first]
                first += 1
                continue
            tail = new.used_at, new.serial, -math.inf  # Of the newest use, that goes first.
            start = bisect.bisect_left(queue, tail, first, key=_order)
            yield from ((new._replace(nearness=x.nearness), x) for x in queue[start : last + 1])
            last = start - 1

    def oldest_first(self, kept_last: bool = False) -> Iterator[Cohort[T]]:
        queues = dict(self.queues)
        last = queues.pop(KEPT, []) if kept_last else []
        return itertools.chain(heapq.merge(*queues.values(), key=_order), last)
