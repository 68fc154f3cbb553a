"""What the tiers need from the process around them. Tests bring their own."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol, TypeVar

T = TypeVar("T")
Lane = Literal["read", "write", "chores", "memory"]


class Jobs(Protocol):
    def run(self, lane: Lane, work: Callable[[], T], then: Callable[[T | OSError], Any]) -> None:
        """Does `work` in a thread, and later calls `then` in the keeper's own."""


class Journal:
    """Collects the keys whose place may have changed, for those who follow a namespace."""

    MAX_UNREAD = 2**22

    def __init__(self) -> None:
        self._followers: dict[object, tuple[str, dict[bytes, None]]] = {}

    def follow(self, who: object, namespace: str, changed: dict[bytes, None]) -> None:
        self._followers[who] = namespace, changed

    def follows(self, who: object) -> bool:
        return who in self._followers

    def unfollow(self, who: object) -> None:
        self._followers.pop(who, None)

    def note(self, namespace: str, keys: Iterable[bytes]) -> None:
        if not self._followers:
            return
        noted = dict.fromkeys(keys)
        for who, (followed, changed) in list(self._followers.items()):
            if followed == namespace:
                changed.update(noted)
                if len(changed) > self.MAX_UNREAD:  # It is frozen, and will start afresh.
                    changed.clear()
                    self.unfollow(who)


class Tally:
    """Counts since the keeper started."""

    def __init__(self) -> None:
        self.evictions: dict[str, Counter[str]] = {"ram": Counter(), "disk": Counter()}
        self.skipped_stores: dict[str, Counter[str]] = {"ram": Counter(), "disk": Counter()}
        self.disk_errors: Counter[str] = Counter()
        self.disk_written_bytes = 0
        self.journal = Journal()
