"""The disk tier's index over one folder. The folder is the truth; this is rebuilt from it."""

import itertools
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter

import msgspec

from ..rules.keys import Layout
from ..rules.rates import Rate
from ..rules.units import KIB, PAGE
from .context import Jobs, Tally
from .folder import Folder, Run

logger = logging.getLogger(__name__)

FOLDER_OVERHEAD = 32 * KIB  # The folders themselves count towards the cap.
RATE_VALID_SECONDS = 30.0
MAX_OVERDUE = 4  # As many as may hold every reader.
Doomed = Callable[[Run], bool]


def footprint(size: int) -> int:
    """With a file's share of its bin and of the file system's own blocks."""
    return size + PAGE


class DiskTier:
    def __init__(self, folder: Folder, clock: Callable[[], float], jobs: Jobs, tally: Tally):
        self.folder = folder
        self.id = object()
        self.limit = 0
        self.held = 0
        self.in_flux = 0  # Files being written or deleted: on the drive, not in the index.
        self.overdue: set[Run] = set()  # Still being read, for a load that has given up.
        self.read_rate = Rate(clock, RATE_VALID_SECONDS)
        self.erased_bytes = 0
        self.indexed = False
        self.problem: str | None = None
        self._index: dict[str, dict[bytes, Run]] = {}
        self._by_use: OrderedDict[Run, None] = OrderedDict()
        self._by_read: OrderedDict[Run, None] = OrderedDict()
        self._reading: Counter[Run] = Counter()
        self._unstamped: set[Run] = set()
        self._undeleted: list[Run] = []
        self._layouts: dict[Layout, Layout] = {}
        self._chores = 0
        self._bins_to_scan = 0
        self._doomed: list[tuple[Doomed, str]] = []  # Erasures that the scan must still obey.
        self._clock = clock
        self._jobs = jobs
        self._tally = tally
        jobs.run("chores", folder.list_bins, self._scan)

    def _scan(self, bins: list[str] | OSError) -> None:
        if isinstance(bins, OSError):
            self.note_error("read", bins)
            bins = []
        self._bins_to_scan = len(bins) + 1
        for name in bins:
            self._jobs.run("chores", partial(self.folder.scan_bin, name), self._scanned)
        self._scanned(([], 0))

    def _scanned(self, result: tuple[list[Run], int] | OSError) -> None:
        if isinstance(result, OSError):
            self.note_error("read", result)
        else:
            runs, damaged = result
            self._tally.disk_errors["damaged"] += damaged
            now = self._clock()
            for run in runs:
                run.used_at, run.read_at = min(run.used_at, now), min(run.read_at, now)
                layout = self._layouts.setdefault(run.header.layout, run.header.layout)
                run.header = msgspec.structs.replace(run.header, layout=layout)  # One for all.
                self.add(run)
            for doomed, cause in self._doomed:
                self.evict(filter(doomed, runs), cause)
        self._bins_to_scan -= 1
        if not self._bins_to_scan:
            self._by_use = OrderedDict.fromkeys(sorted(self._by_use, key=attrgetter("used_at")))
            self._by_read = OrderedDict.fromkeys(sorted(self._by_read, key=attrgetter("read_at")))
            self.indexed, self._doomed = True, []

    def note_error(self, kind: str, error: OSError) -> None:
        self._tally.disk_errors[kind] += 1
        logger.warning("Disk tier: %s error: %s", kind, str(error))

    @property
    def room(self) -> int:
        return self.limit - FOLDER_OVERHEAD - self.held - self.in_flux

    @property
    def busy(self) -> bool:
        """Whether a scan, a deletion or a stamp is under way."""
        return not self.indexed or self._chores > 0

    @property
    def has_undeleted_files(self) -> bool:
        return bool(self._undeleted)

    def runs_of(self, namespace: str) -> dict[bytes, Run]:
        return self._index.get(namespace) or {}

    def shared_keys(self, namespace: str, keys: list[bytes]) -> list[bytes]:
        """The same keys, as the objects that this index holds, so that none is kept twice."""
        runs = set(filter(None, map(self.runs_of(namespace).get, keys)))
        own = {key: key for run in runs for key in run.header.keys}
        return list(map(own.get, keys, keys))

    def add(self, run: Run) -> None:
        index = self._index.setdefault(run.header.layout.namespace, {})
        index.update(dict.fromkeys(run.header.keys, run))
        self._tally.journal.note(run.header.layout.namespace, run.header.keys)
        self._by_use[run] = self._by_read[run] = None
        self.held += footprint(run.size)

    def touch(self, namespace: str, keys: Sequence[bytes]) -> None:
        """Last to first, so that a tail goes before the head that it needs."""
        runs = dict.fromkeys(filter(None, map(self.runs_of(namespace).get, keys)))
        now = self._clock()
        for order, run in enumerate(reversed(runs)):
            run.used_at = now + order * 1e-6  # The same order after a restart.
            self._by_use.move_to_end(run)
        self._unstamped.update(runs)

    def read(
        self,
        run: Run,
        first: int,
        slots_by_shard: Callable[[], Mapping[int, Sequence[memoryview]]],
        then: Callable[[bool | None], None],
    ) -> None:
        """`then` hears whether the bytes are right; None if that says nothing of the file."""

        def work() -> int:
            size = 0
            for shard, slots in slots_by_shard().items():
                self.folder.read(run, shard, first, slots)
                size += sum(map(len, slots))
            return size

        def done(result: int | OSError) -> None:
            self._reading[run] -= 1
            if not self._reading[run]:
                del self._reading[run]
                self.overdue.discard(run)
            if result and isinstance(result, int):
                self.read_rate.record(result, began_at)
                if run in self._by_use:
                    run.read_at = self._clock()
                    self._by_read.move_to_end(run)
                    self._unstamped.add(run)
                then(True)
            elif isinstance(result, OSError) and run in self._by_use:
                self.note_error("read" if result.errno else "damaged", result)
                self.evict([run], "damaged")
                then(False)
            else:  # It was called off, or evicted meanwhile, which is no error.
                then(None)

        self._reading[run] += 1
        began_at = self._clock()
        self._jobs.run("read", work, done)

    @property
    def is_reading(self) -> bool:
        return bool(self._reading)

    @property
    def is_behind(self) -> bool:
        return len(self.overdue) >= MAX_OVERDUE

    def readable(self, namespace: str, keys: Iterable[bytes]) -> dict[bytes, Run]:
        """A slow file may be a good one, so it stays. But nobody else waits for it meanwhile."""
        runs = self.runs_of(namespace)
        if not self.overdue:
            return runs
        found = () if self.is_behind else (key for key in keys if key in runs)
        return {key: runs[key] for key in found if runs[key] not in self.overdue}

    def evict(self, runs: Iterable[Run], cause: str) -> list[Run]:
        gone = [run for run in dict.fromkeys(runs) if run in self._by_use]
        for run in gone:
            namespace = run.header.layout.namespace
            index = self._index.get(namespace, {})
            for key in run.header.keys:
                if index.get(key) is run:
                    del index[key]
            self._tally.journal.note(namespace, run.header.keys)
            if not index:
                self._index.pop(namespace, None)
            del self._by_use[run], self._by_read[run]
            self._unstamped.discard(run)
            self.held -= footprint(run.size)
            self.in_flux += footprint(run.size)
            self._tally.evictions["disk"][cause] += len(run.header.keys)
            self.erased_bytes += footprint(run.size) if cause == "cleared" else 0
        self.delete(gone)
        return gone

    def delete(self, runs: list[Run]) -> None:
        """Their files count as `in_flux` until they are really gone."""

        def done(batch: list[Run], error: OSError | None) -> None:
            self._chores -= 1
            if error is None:
                self.in_flux -= sum(footprint(run.size) for run in batch)
            else:
                self.note_error("delete", error)
                self._undeleted += batch

        for start in range(0, len(runs), 64):
            batch = runs[start : start + 64]
            work = partial(self.folder.delete, [run.name for run in batch])
            self._chores += 1
            self._jobs.run("chores", work, partial(done, batch))

    def erase(self, doomed: Doomed, cause: str) -> None:
        self.evict(filter(doomed, self._by_use), cause)
        if not self.indexed:
            self._doomed.append((doomed, cause))

    def shrink(self, wanted: int = 0) -> None:
        """Evicts the least recently used until `wanted` more bytes fit under the limit."""
        excess = self.held + wanted + FOLDER_OVERHEAD - self.limit
        victims = []
        for run in self._by_use if self.indexed else ():
            if excess <= 0:
                break
            victims.append(run)
            excess -= footprint(run.size)
        self.evict(victims, "full")

    def expire(self, ttl: float) -> list[Run]:
        deadline = self._clock() - ttl
        stale = itertools.takewhile(lambda run: run.read_at <= deadline, self._by_read)
        return self.evict(stale, "expired")

    def retry_deletions(self) -> None:
        undeleted, self._undeleted = self._undeleted, []
        self.delete(undeleted)

    def stamp(self) -> None:
        """Records the times of use in the files, for the next start."""

        def done(gone: list[Run] | OSError) -> None:
            self._chores -= 1
            if not isinstance(gone, OSError):
                self.evict(gone, "damaged")

        if self._unstamped:
            runs, self._unstamped = self._unstamped, set()
            self._chores += 1
            self._jobs.run("chores", partial(self.folder.stamp, runs), done)
