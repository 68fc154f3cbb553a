"""An order of use that costs an item two pointers: those used together stand in one batch."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

import msgspec


class Ranked(Protocol):
    batch: "Batch[Any] | None"


T = TypeVar("T", bound=Ranked)
_batch_of = attrgetter("batch")


class Batch(msgspec.Struct, Generic[T], eq=False, gc=False):
    items: list[T]  # With some that have left since, but never last, and at most half.
    staying: int
    proven: bool
    clock: int
    used_at: float

    def lowest_first(self) -> Iterator[T]:
        """A tail goes before the head that it needs."""
        return (item for item in reversed(self.items) if item.batch is self)


class Ranking(Generic[T]):
    """Two queues, each least recently used first. The clock counts bytes taken in."""

    def __init__(self) -> None:
        self.queues: tuple[OrderedDict[Batch[T], None], ...] = (OrderedDict(), OrderedDict())
        self.clock = 0

    def put(self, items: Iterable[T], proven: bool, now: float = 0) -> None:
        """`items` are in the order of their prompt."""
        self.clock += 1
        if listed := list(dict.fromkeys(items)):
            batch = Batch(listed, len(listed), proven, self.clock, now)
            self.queues[proven][batch] = None
            self._move(listed, batch)

    def refresh(self, items: list[T], now: float) -> None:
        """Each stays in its queue."""
        kinds = [batch.proven for batch in map(_batch_of, items)]
        for proven in sorted(set(kinds)):
            self.put(
                [x for x, kind in zip(items, kinds, strict=True) if kind is proven], proven, now
            )

    def remove(self, items: list[T]) -> None:
        self._move(items, None)

    def _move(self, items: list[T], target: Batch[T] | None) -> None:
        leaving = Counter(filter(None, map(_batch_of, items)))
        for item in items:
            item.batch = target
        for batch, count in leaving.items():
            batch.staying -= count
            if not batch.staying:
                del self.queues[batch.proven][batch]
            elif 2 * batch.staying < len(batch.items):
                batch.items = [item for item in batch.items if item.batch is batch]
            else:
                while batch.items[-1].batch is not batch:
                    batch.items.pop()

    def lowest_first(self, bonus: float) -> Iterator[T]:
        for batch in heapq.merge(*self.queues, key=lambda b: b.clock + bonus * b.proven):
            yield from batch.lowest_first()

    def unused_since(self, time: float) -> Iterator[T]:
        for queue in self.queues:
            for batch in queue:
                if batch.used_at > time:
                    break
                yield from batch.lowest_first()
