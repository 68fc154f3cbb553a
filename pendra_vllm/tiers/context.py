"""The clocks, threads and counters that the keeper's loop lends its tiers."""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from ..rules.reasons import DEPARTURES, Reason
from .journal import Journal
from .seen import Seen

logger = logging.getLogger(__name__)

T = TypeVar("T")
Lane = (
    Literal["ping", "shared-find", "shared-read", "shared-write", "shared-erase"]
    | Literal["read", "write", "chores", "drive", "home", "key", "memory", "release"]
)
SLICE = 2048  # Blocks that one kind of housekeeping may handle between two lookups: a few ms.


class Jobs(Protocol):
    def run(self, lane: Lane, work: Callable[[], T], then: Callable[[T | OSError], Any]) -> None:
        """Does `work` in a thread, and later calls `then` in the keeper's own."""


class Slices:
    """Long tasks for the keeper's loop, in order. Each yields where a lookup may come between."""

    def __init__(self) -> None:
        self._tasks: deque[Iterator[None]] = deque()

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def add(self, task: Iterator[None]) -> None:
        """A short one ends at once, unless others are ahead of it."""
        self._tasks.append(task)
        if len(self._tasks) == 1:
            self.run()

    def run(self) -> None:
        """One slice."""
        if self._tasks and not list(itertools.islice(self._tasks[0], 1)):
            self._tasks.popleft()


class TierStats:
    """Counts since the keeper started."""

    def __init__(self) -> None:
        self.evictions: dict[str, Counter[str]] = {"ram": Counter(), "disk": Counter()}
        self.skipped_stores: dict[str, Counter[str]] = {"ram": Counter(), "disk": Counter()}
        self.disk_errors: Counter[str] = Counter()
        self.disk_written_bytes = 0
        self.shared_errors: Counter[str] = Counter()
        self.shared_written_bytes = 0
        self.journal = Journal()
        self.seen = Seen()

    def note_eviction(self, tier: str, cause: str, namespace: str, keys: Sequence[bytes]) -> None:
        self.evictions[tier][cause] += len(keys)
        # What RAM evicts would still hit, had the disk not skipped it.
        spared = Reason.NOT_SAVED if tier == "ram" and DEPARTURES[cause] is Reason.EVICTED else -1
        self.seen.left(namespace, keys, DEPARTURES[cause], spared)

    def note_skip(self, tier: str, cause: str, namespace: str, keys: Sequence[bytes]) -> None:
        self.skipped_stores.setdefault(tier, Counter())[cause] += len(keys)
        if tier == "shared":  # It costs this host nothing.
            return
        if cause == "low_worth":  # The pool has held it, and RAM has no room for it.
            self.seen.left(namespace, keys, Reason.EVICTED, spared=Reason.NOT_SAVED)
        else:
            self.seen.left(namespace, keys, Reason.NOT_SAVED)

    def note_disk_error(self, kind: str, error: OSError) -> None:
        self.disk_errors[kind] += 1
        logger.warning("Disk tier: %s error: %s", kind, str(error))


class Context(NamedTuple):
    clock: Callable[[], float]  # It never steps.
    wall_clock: Callable[[], float]  # Only for stamps that others read.
    jobs: Jobs
    stats: TierStats
