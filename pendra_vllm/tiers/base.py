"""The contract for a store below RAM. The keeper's loop makes every call, and none may block it.

RAM is no such store: each transfer is staged through its slots.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, NamedTuple, Protocol

import msgspec

from ..rules.keys import SlotLayout
from .kept import Kept


class Outcome(Enum):
    DONE = auto()
    MISSING = auto()  # Evicted meanwhile, or called off.
    CORRUPT = auto()  # Only this deletes a copy.
    UNAVAILABLE = auto()  # An error that may pass, or the deadline.


class Extent(msgspec.Struct, eq=False, gc=False):
    """Blocks of one prompt that a store keeps side by side."""

    is_remote: ClassVar[bool] = False
    layout: SlotLayout
    salt: bytes
    keys: tuple[bytes, ...]


class Holding(NamedTuple):
    """Some copies in a tier, which were last used together."""

    layout: SlotLayout
    salt: bytes
    size: int
    used_at: float
    is_kept: bool = False


class Transfer(Protocol):
    def slots(self) -> Mapping[int, Sequence[memoryview]]:
        """By shard; none if it is called off. A store may ask from any thread."""

    def end(self, outcome: Outcome) -> None:
        """Called once, within the store's deadline."""

    def release(self) -> None:
        """Called after `end`, once nothing can touch the slots. On a hung drive, that is never."""


class Write(Transfer, Protocol):
    position: int  # Of its first block in the prompt.

    def extent(self) -> Extent: ...


class Scope(NamedTuple):
    """What an erasure matches, for a store that can't be listed. None is any."""

    weights: Sequence[str | None] = (None,)
    namespace: str | None = None
    salt: bytes | None = None


@dataclass(eq=False)
class Erasure:
    """An order to erase. The store fills in the result."""

    matches: Callable[[SlotLayout, bytes], bool]  # By layout and salt.
    cause: str
    thorough: bool = False  # Also search for copies that the store doesn't know of.
    takes_all: bool = False  # So what can't be read goes too.
    scope: Scope = field(default_factory=Scope)
    erased_bytes: int = 0
    erased_objects: int = 0  # Where their sizes aren't known.
    places: list[str] = field(default_factory=list)  # Where it looked.
    problems: list[str] | None = None  # Set at its end. Empty only if nothing can be left.


class StoreStatus(NamedTuple):
    held_bytes: int
    limit_source: str
    problem: str | None
    is_indexed: bool
    unreadable: int
    elsewhere: dict[str, int]  # The bytes that each earlier place still holds.


class Store(Protocol):
    """It owns its threads, its caps and its write budget, and tells the journal of each change."""

    name: str  # Of its tier.
    backlog_share: float  # Of what writes may hold of RAM, while they wait.
    kept: Kept  # It evicts these last.

    @property
    def limit(self) -> int: ...

    @property
    def read_rate(self) -> float | None:
        """Bytes a second, if it has been read lately."""

    @property
    def write_share(self) -> float:
        """The share of the traffic that its write budget can take just now."""

    @property
    def write_room(self) -> float:
        """The bytes that it can be expected to take just now."""

    @property
    def has_work(self) -> bool:
        """Whether `advance` is due at once."""

    def contains(
        self, namespace: str, keys: Sequence[bytes], readable: bool = False
    ) -> Sequence[Extent | None]:
        """`readable` leaves out what is held, but would keep a read waiting."""

    def keys(self, namespace: str, first_byte: int) -> Iterable[bytes]: ...

    def recent(self, namespace: str) -> Sequence[tuple[Extent, float]]:
        """Some thousands of the last used, with their times: newest first, heads before tails."""

    def read(self, extent: Extent, first: int, transfer: Transfer, ahead: bool = False) -> None:
        """Fills the slots from the extent's block `first` on, and verifies them.

        A read `ahead` doesn't put its expiry off.
        """

    def was_read(self, namespace: str, keys: Sequence[bytes]) -> None:
        """What was read ahead has been used."""

    def write(self, write: Write, urgent: bool) -> tuple[int, str] | None:
        """How many of its first blocks it takes, and why no more. None means "ask again later"."""

    def touch(self, namespace: str, keys: Sequence[bytes]) -> None:
        """One prompt's blocks are in use, so they are the last to be evicted."""

    def discard(self, namespace: str, keys: Sequence[bytes], cause: str) -> None:
        """With the rest of their extents. What is kept stays, unless the cause is "damaged"."""

    def holdings(self) -> Iterator[Holding]:
        """All that it has, in any place. Safe to go on with after a change."""

    def erase(self, erasure: Erasure) -> None:
        """What matches is out of sight at once, writes in flight too."""

    def expire(self, ttl: float) -> tuple[Sequence[Extent], bool]:
        """A slice of those unread for so long, and whether more are due."""

    def advance(self) -> None:
        """Deadlines, and a slice of its chores. Call several times a second."""

    def status(self) -> StoreStatus: ...
