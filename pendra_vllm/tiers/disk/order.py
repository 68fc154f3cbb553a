"""Runs, from the least recently used on. The keeper's loop owns it.

It is in pieces, since one `OrderedDict` of a million would stop every lookup as it resized.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from .folder import Run

PIECE_RUNS, PARTS = 4096, 251


class Order:
    def __init__(self) -> None:
        self._pieces: OrderedDict[int, OrderedDict[Run, None]] = OrderedDict()
        self._piece_of: list[dict[Run, int]] = [{} for _ in range(PARTS)]
        self._numbers = itertools.count()

    def __contains__(self, run: Run) -> bool:
        return run in self._piece_of[id(run) % PARTS]

    def __iter__(self) -> Iterator[Run]:
        return itertools.chain.from_iterable(self._pieces.values())

    def __reversed__(self) -> Iterator[Run]:
        return itertools.chain.from_iterable(map(reversed, reversed(self._pieces.values())))

    def remove(self, run: Run) -> None:
        if (number := self._piece_of[id(run) % PARTS].pop(run, None)) is not None:
            del self._pieces[number][run]
            if not self._pieces[number]:
                del self._pieces[number]

    def put(self, run: Run, last: bool = True) -> None:
        self.remove(run)
        number = next(reversed(self._pieces) if last else iter(self._pieces), None)
        if number is None or len(self._pieces[number]) == PIECE_RUNS:
            self._pieces[number := next(self._numbers)] = OrderedDict()
            self._pieces.move_to_end(number, last)
        self._pieces[number][run], self._piece_of[id(run) % PARTS][run] = None, number
        self._pieces[number].move_to_end(run, last)
