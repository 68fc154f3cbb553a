"""The objects that this host has lately written or found. The keeper's loop owns it.

A store can't be listed, and others change it. So this spares writes and guides reads, but every
lookup asks the store itself.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

from ...rules.keys import SlotLayout
from ..base import Extent
from ..context import SLICE, Context
from ..keymap import KeyMap

MAX_KEYS, KNOWN_SECONDS = 2**17, 600.0


class Found(Extent, eq=False, gc=False):
    is_remote: ClassVar[bool] = True
    names: tuple[str, ...]
    found_at: float


class Known:
    def __init__(self, context: Context) -> None:
        self.by_namespace: dict[str, KeyMap[Found]] = {}
        self._extents: deque[Found] = deque()  # The oldest first.
        self._count = 0
        self._clock, self._journal = context.clock, context.stats.journal

    def get(self, namespace: str, keys: Sequence[bytes]) -> Sequence[Found | None]:
        own = self.by_namespace.get(namespace)
        return [None] * len(keys) if own is None else own.get_all(keys)

    def note(
        self, layout: SlotLayout, salt: bytes, keys: Sequence[bytes], names: Sequence[str | None]
    ) -> None:
        """A name of None says that the store lacks that key."""
        self.forget(layout.namespace, [key for key, x in zip(keys, names, strict=True) if not x])
        if there := [(key, name) for key, name in zip(keys, names, strict=True) if name]:
            if layout.namespace not in self.by_namespace:
                self.by_namespace[layout.namespace] = KeyMap()
            own_keys, own_names = zip(*there, strict=True)
            self._extents.append(found := Found(layout, salt, own_keys, own_names, self._clock()))
            self.by_namespace[layout.namespace].put_all(own_keys, found)
            self._count += len(own_keys)
            self._journal.note(layout.namespace, own_keys)

    def forget(self, namespace: str, keys: Iterable[bytes]) -> None:
        if (own := self.by_namespace.get(namespace)) is not None:
            for key in (held := [key for key in dict.fromkeys(keys) if key in own]):
                del own[key]
            self._journal.note(namespace, held)

    def _drop(self, found: Found) -> None:
        self.by_namespace[found.layout.namespace].discard_all(found.keys, found)
        self._journal.note(found.layout.namespace, found.keys)

    def erase(self, matches: Callable[[SlotLayout, bytes], bool]) -> None:
        for found in self._extents:
            if matches(found.layout, found.salt):
                self._drop(found)

    def clear(self) -> None:
        if self._extents:
            self.by_namespace, self._extents, self._count = {}, deque(), 0
            self._journal.start_afresh()

    def expire(self, ttl: float) -> bool:
        """A slice of it. Returns whether more is due."""
        before, left = self._clock() - min(KNOWN_SECONDS, ttl / 2), SLICE
        while self._extents and (self._count > MAX_KEYS or self._extents[0].found_at < before):
            if left <= 0:
                return True
            self._drop(found := self._extents.popleft())
            self._count, left = self._count - len(found.keys), left - len(found.keys)
        return False

    def sizes(self) -> Iterator[tuple[Found, int]]:
        """Each extent, with the bytes of those blocks that still lead to it."""
        for found in list(self._extents):
            current = self.get(found.layout.namespace, found.keys)
            if blocks := sum(each is found for each in current):
                yield found, blocks * found.layout.block_bytes
