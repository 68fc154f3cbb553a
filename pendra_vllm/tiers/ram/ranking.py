"""An order of use at two pointers an item, for the keeper's loop. A cohort was used together."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec


class Ranked(msgspec.Struct, eq=False, gc=False, kw_only=True):
    cohort: "Cohort[Any] | None" = None  # Its place in the order of use.

    def join(self, cohort: "Cohort[Any] | None") -> None:
        self.cohort = cohort


T = TypeVar("T", bound=Ranked)
_cohort_of = attrgetter("cohort")


class Cohort(msgspec.Struct, Generic[T], eq=False, gc=False):
    items: list[T]  # With some that have left since, but never last, and at most half.
    staying: int
    proven: bool
    clock: int
    used_at: float

    def lowest_first(self) -> Iterator[T]:
        """A tail goes before the head that it needs."""
        return (item for item in reversed(self.items) if item.cohort is self)


class Ranking(Generic[T]):
    """Two queues, each least recently used first. The clock counts bytes taken in."""

    def __init__(self) -> None:
        self.queues: tuple[OrderedDict[Cohort[T], None], ...] = (OrderedDict(), OrderedDict())
        self.clock = 0

    def put(self, items: Iterable[T], proven: bool, now: float = 0) -> None:
        """`items` are in the order of their prompt."""
        self.clock += 1
        if listed := list(dict.fromkeys(items)):
            cohort = Cohort(listed, len(listed), proven, self.clock, now)
            self.queues[proven][cohort] = None
            self._move(listed, cohort)

    def refresh(self, items: list[T], now: float) -> None:
        """Each stays in its queue."""
        kinds = [cohort.proven for cohort in map(_cohort_of, items)]
        for proven in sorted(set(kinds)):
            own = [item for item, kind in zip(items, kinds, strict=True) if kind is proven]
            self.put(own, proven, now)

    def remove(self, items: list[T]) -> None:
        self._move(items, None)

    def _move(self, items: list[T], target: Cohort[T] | None) -> None:
        leaving = Counter(filter(None, map(_cohort_of, items)))
        for item in items:
            item.join(target)
        for cohort, count in leaving.items():
            cohort.staying -= count
            if not cohort.staying:
                del self.queues[cohort.proven][cohort]
            elif 2 * cohort.staying < len(cohort.items):
                cohort.items = [item for item in cohort.items if item.cohort is cohort]
            else:
                while cohort.items[-1].cohort is not cohort:
                    cohort.items.pop()

    def cohorts(self, bonus: float) -> Iterable[Cohort[T]]:
        return heapq.merge(*self.queues, key=lambda cohort: cohort.clock + bonus * cohort.proven)

    def lowest_first(self, bonus: float) -> Iterator[T]:
        return (item for cohort in self.cohorts(bonus) for item in cohort.lowest_first())

    def unused_since(self, time: float) -> Iterator[T]:
        for queue in self.queues:
            for cohort in queue:
                if cohort.used_at > time:
                    break
                yield from cohort.lowest_first()
