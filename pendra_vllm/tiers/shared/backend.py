"""What we need of a store's client. Its calls block, run in several threads, and raise OSError."""

from collections.abc import Callable, Sequence
from typing import Protocol

PREFIX = "pendra"
CONTROL_SECONDS, DATA_SECONDS = 2.0, 8.0
Fill = Callable[[int, memoryview], int]  # Writes the object at that place, and returns its size.
Take = Callable[[int, memoryview | None], None]  # None is an object that isn't there.


class Refused(OSError):
    """The store answers, but won't do it: it is full, say."""


class Backend(Protocol):
    """A name has parts, with colons between them."""

    def connect(self) -> None:
        """Afresh, to every node. This and `ping` are called by one thread only."""

    def ping(self, ttl: float) -> None: ...

    def find(self, names: Sequence[str], ttl: float) -> list[str | None]:
        """The full name of each that is there, for `get` and `remove`."""

    def get(self, found: Sequence[str], most_bytes: int, take: Take, ttl: float) -> None: ...

    def put(self, names: Sequence[str], most_bytes: int, fill: Fill, ttl: float) -> None: ...

    def remove(self, found: Sequence[str]) -> None: ...

    def erase(self, parts: Sequence[str | None]) -> int:
        """All whose names begin so, where None is any part. Returns how many."""

    def expire(self) -> None:
        """Call now and then."""

    def close(self) -> None: ...
