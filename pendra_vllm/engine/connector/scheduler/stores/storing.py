"""The keys on their way to RAM, and those that have just arrived. For the scheduler's thread."""

import time
from collections import deque
from collections.abc import Container, Sequence

from .....rules.privacy import Reach

RECENT_SECONDS = 4.0  # Longer than a lookup's answer is used for.


class Storing:
    def __init__(self) -> None:
        self._reaches: dict[bytes, Reach] = {}
        self._ended: deque[tuple[float, Sequence[bytes]]] = deque()

    def __contains__(self, key: object) -> bool:
        return key in self._reaches

    def reach_of(self, key: bytes) -> Reach:
        return self._reaches.get(key, Reach.NOWHERE)

    def began(self, keys: Sequence[bytes], reach: Reach) -> None:
        self._reaches.update(dict.fromkeys(keys, reach))

    def ended(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._reaches.pop(key, None)
        self._ended.append((now := time.monotonic(), keys))
        while self._ended[0][0] < now - RECENT_SECONDS:
            self._ended.popleft()

    def any_ended(self, keys: Container[bytes], since: float) -> bool:
        """Each store is of one prompt, so if any of its keys is among these, its first is."""
        for ended_at, stored in reversed(self._ended):
            if ended_at < since:
                break
            if stored[0] in keys:
                return True
        return False
