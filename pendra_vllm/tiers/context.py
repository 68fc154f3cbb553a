"""What the tiers need from the process around them. Tests bring their own."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar

from .journal import Journal

T = TypeVar("T")
Lane = Literal["read", "write", "chores", "memory", "release"]


class Jobs(Protocol):
    def run(self, lane: Lane, work: Callable[[], T], then: Callable[[T | OSError], Any]) -> None:
        """Does `work` in a thread, and later calls `then` in the keeper's own."""


class Tally:
    """Counts since the keeper started."""

    def __init__(self) -> None:
        self.evictions: dict[str, Counter[str]] = {"ram": Counter(), "disk": Counter()}
        self.skipped_stores: dict[str, Counter[str]] = {"ram": Counter(), "disk": Counter()}
        self.disk_errors: Counter[str] = Counter()
        self.disk_written_bytes = 0
        self.journal = Journal()
