"""Carries erasures out in the store, when it answers. The keeper's loop owns it.

One that has failed is tried again for as long as this keeper runs, and hides its objects meanwhile.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ...rules.keys import SlotLayout
from ..base import Erasure, Extent
from .backend import Backend
from .link import Link
from .objects import Objects

START_SECONDS, END_SECONDS = 15.0, 1800.0  # It goes through all of the store's names.


def _erase(objects: Objects, erasure: Erasure, backend: Backend) -> int:
    scope = erasure.scope
    parts = (objects.parts(weights, scope.namespace, scope.salt) for weights in scope.weights)
    return sum(map(backend.erase, parts))


class Erasures:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.begun = 0
        self._clock = clock
        self._pending: dict[Erasure, float] = {}  # Each with when it gives up.
        self._running: Erasure | None = None

    def covers(self, layout: SlotLayout, salt: bytes) -> bool:
        return any(erasure.matches(layout, salt) for erasure in self._pending)

    def add(self, erasure: Erasure) -> None:
        self.begun += 1
        for other in [x for x in self._pending if x.problems and x.scope == erasure.scope]:
            if other is not self._running:
                del self._pending[other]
        self._pending[erasure] = self._clock() + START_SECONDS

    def advance(
        self, link: Link | None, objects: Objects, writing: Sequence[Extent], problem: str | None
    ) -> None:
        for erasure, deadline in self._pending.items():
            # A write in flight could land after it.
            is_clear = not any(erasure.matches(each.layout, each.salt) for each in writing)
            if link and is_clear and self._running is None:
                self._running, self._pending[erasure] = erasure, self._clock() + END_SECONDS
                link.run("shared-erase", partial(_erase, objects, erasure), self._ended)
            elif erasure.problems is None and (problem or self._clock() > deadline):
                erasure.problems = [problem or "the shared store doesn't answer"]

    def _ended(self, count: int | OSError) -> None:
        erasure, self._running = self._running, None
        assert erasure is not None
        if isinstance(count, OSError):
            erasure.problems = erasure.problems or [f"the shared store can't erase: {count}"]
            return
        del self._pending[erasure]
        self.begun += 1
        erasure.erased_objects, erasure.problems = count, erasure.problems or []
