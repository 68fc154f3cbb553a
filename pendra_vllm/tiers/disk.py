"""The disk tier's index over one folder. The folder is the truth; this is rebuilt from it."""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from operator import attrgetter

import msgspec

from ..rules.keys import Layout
from ..rules.rates import Rate
from ..rules.units import KIB, PAGE
from .context import SLICE, Jobs, Slices, Tally
from .folder import Folder, Run, is_lost
from .keymap import KeyMap
from .scanner import Scanner

FOLDER_OVERHEAD = 32 * KIB  # The folders themselves count towards the cap.
RATE_VALID_SECONDS = 30.0
MAX_OVERDUE = 4  # As many as may hold every reader.
CLOCK_STEP_SECONDS = 5.0
FILE_COST = 8  # In blocks of a slice.
Doomed = Callable[[Run], bool]
# Skipped: called off, or evicted meanwhile. Only a lost file is deleted.
Outcome = Enum("Outcome", "DONE SKIPPED LOST UNAVAILABLE")
_NO_RUNS = KeyMap[Run]()


def footprint(size: int) -> int:
    """With a file's share of its bin and of the file system's own blocks."""
    return size + PAGE


def _slice(runs: Iterator[Run]) -> tuple[list[Run], bool]:
    """The first of them, and whether there may be more."""
    taken, left = [], SLICE
    while left > 0 and (run := next(runs, None)):
        taken.append(run)
        left -= FILE_COST + len(run.header.keys)
    return taken, left <= 0


class DiskTier:
    def __init__(
        self,
        folder: Folder,
        clock: Callable[[], float],
        wall_clock: Callable[[], float],
        jobs: Jobs,
        tally: Tally,
    ) -> None:
        """Times are by `clock`, which never steps. Only the files' stamps are by the wall's."""
        self.folder = folder
        self.id = object()
        self.limit = 0
        self.is_sized = False  # Till then its limit deletes nothing.
        self.held = 0
        self.in_flux = 0  # Files being written or deleted: on the drive, not in the index.
        self.overdue: set[Run] = set()  # Still being read, for a load that has given up.
        self.read_rate = Rate(clock, RATE_VALID_SECONDS)
        self.indexed = False
        self.problem: str | None = None
        self.scanner = Scanner(folder, self._is_known, jobs, tally)
        self._index: dict[str, KeyMap[Run]] = {}
        self._bins: dict[str, dict[str, Run]] = {}
        self._names_in_flux: set[str] = set()
        self._by_use: OrderedDict[Run, None] = OrderedDict()
        self._by_read: OrderedDict[Run, None] = OrderedDict()
        self._is_sorted = True
        self._reading: Counter[Run] = Counter()
        self._failing: dict[Run, OSError] = {}  # Their last read did.
        self._unstamped: set[Run] = set()
        self._undeleted: list[Run] = []
        self._layouts: dict[Layout, Layout] = {}
        self._deleting = self._stamping = self._erasing = 0
        self._doomed: list[tuple[Doomed, str]] = []  # Erasures that a scan must still obey.
        self._slices = Slices()
        self._clock, self._wall_clock = clock, wall_clock
        self._wall_ahead = wall_clock() - clock()
        self._jobs = jobs
        self._tally = tally
        self.scanner.scan()

    def _is_known(self, name: str) -> bool:
        """Also for the scanning threads."""
        return name in self._names_in_flux or name in self._bins.get(name.partition("/")[0], ())

    def _runs(self) -> Iterator[Run]:
        """Safe to go on with after a change."""
        for runs in list(self._bins.values()):
            yield from list(runs.values())

    @property
    def has_work(self) -> bool:
        """For `advance`."""
        is_scanned = not self.scanner.backlog and not (self.indexed and self._is_sorted)
        return bool(self.scanner.found or self._slices or is_scanned)

    def advance(self) -> None:
        """A slice of indexing."""
        scanner, now = self.scanner, self._clock()
        found, _ = _slice(scanner.found.popleft() for _ in range(len(scanner.found)))
        for run in found:
            if not self._is_known(run.name):
                run.used_at = min(run.used_at - self._wall_ahead, now)
                run.read_at = min(run.read_at - self._wall_ahead, now)
                layout = self._layouts.setdefault(run.header.layout, run.header.layout)
                run.header = msgspec.structs.replace(run.header, layout=layout)  # One for all.
                self.add(run)
                self._is_sorted = False
        for doomed, cause in self._doomed:
            self.evict([run for run in found if run in self._by_use and doomed(run)], cause)
        self._slices.run()
        if not scanner.backlog:
            if not scanner.unreadable:
                self._doomed.clear()
            if not self._is_sorted:
                self._is_sorted = True
                self._slices.add(self._sort())
            self.indexed |= not self._slices

    def _sort(self) -> Iterator[None]:
        """Newest first, each goes to the front. What is used meanwhile stays at the end."""
        for order, time_of in ((self._by_use, "used_at"), (self._by_read, "read_at")):
            when, heap = attrgetter(time_of), list[tuple[float, int, Run]]()
            for count, run in enumerate(self._runs(), 1):
                heapq.heappush(heap, (-when(run), count, run))
                if not count % SLICE:
                    yield
            while heap:
                time, _, run = heapq.heappop(heap)
                if run in order and when(run) == -time:
                    order.move_to_end(run, last=False)
                if len(heap) % SLICE == SLICE - 1:
                    yield

    @property
    def room(self) -> int:
        return self.limit - FOLDER_OVERHEAD - self.size

    @property
    def size(self) -> int:
        return self.held + self.in_flux + self.scanner.unreadable_bytes

    @property
    def backlog(self) -> int:
        """Of scanning and deleting."""
        return self.scanner.backlog + self._erasing + self._deleting

    @property
    def busy(self) -> bool:
        return bool(not self.indexed or self.backlog or self._stamping)

    def leftovers(self) -> Iterator[str]:
        """Why an erasure can't be shown to be whole."""
        root = self.folder.root
        if self.backlog:
            yield f"the drive of {root} doesn't answer"
        if self._undeleted:
            yield f"some files in {root} can't be deleted"
        for scan in itertools.islice(self.scanner.unreadable.values(), 1):
            yield f"some files in {root} can't be read: {scan.error and scan.error.strerror}"

    def unreadable(self) -> tuple[int, OSError | None]:
        """How many files or bins can't be read, and one of the errors."""
        scans = self.scanner.unreadable.values()
        errors = itertools.chain((scan.error for scan in scans), self._failing.values())
        return sum(scan.unreadable for scan in scans) + len(self._failing), next(errors, None)

    def runs_of(self, namespace: str) -> KeyMap[Run]:
        return self._index.get(namespace, _NO_RUNS)

    def shared_keys(self, namespace: str, keys: list[bytes]) -> list[bytes]:
        """The same keys, as the objects that this index holds, so that none is kept twice."""
        runs = set(self.runs_of(namespace).held(keys))
        own = {key: key for run in runs for key in run.header.keys}
        return list(map(own.get, keys, keys))

    def begin_file(self, size: int) -> str:
        """Names a file to be written. Follow with `end_file`, or with `delete`."""
        self._names_in_flux.add(name := self.folder.next_name())
        self.in_flux += footprint(size)
        return name

    def end_file(self, name: str, size: int) -> None:
        self._names_in_flux.discard(name)
        self.in_flux -= footprint(size)

    def add(self, run: Run) -> None:
        if (namespace := run.header.layout.namespace) not in self._index:
            self._index[namespace] = KeyMap()
        self._index[namespace].put_all(run.header.keys, run)
        self._bins.setdefault(run.name.partition("/")[0], {})[run.name] = run
        self._tally.journal.note(namespace, run.header.keys)
        self._by_use[run] = self._by_read[run] = None
        self.held += footprint(run.size)

    def touch(self, namespace: str, keys: Sequence[bytes]) -> None:
        """Last to first, so that a tail goes before the head that it needs."""
        runs, now = dict.fromkeys(self.runs_of(namespace).held(keys)), self._clock()
        for order, run in enumerate(reversed(runs)):
            run.used_at = now + order * 1e-6  # The same order after a restart.
            self._by_use.move_to_end(run)
        self._unstamped.update(runs)

    def read(
        self,
        run: Run,
        first: int,
        slots_by_shard: Callable[[], Mapping[int, Sequence[memoryview]]],
        then: Callable[[Outcome], None],
    ) -> None:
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
                self._failing.pop(run, None)
                if run in self._by_use:
                    run.read_at = self._clock()
                    self._by_read.move_to_end(run)
                    self._unstamped.add(run)
                then(Outcome.DONE)
            elif isinstance(result, OSError) and run in self._by_use:
                self._tally.note_disk_error("read" if result.errno else "damaged", result)
                if is_lost(result):
                    self.evict([run], "damaged")
                else:
                    self._failing[run] = result
                then(Outcome.LOST if is_lost(result) else Outcome.UNAVAILABLE)
            else:
                then(Outcome.SKIPPED)

        self._reading[run] += 1
        began_at = self._clock()
        self._jobs.run("read", work, done)

    @property
    def is_reading(self) -> bool:
        return bool(self._reading)

    @property
    def is_behind(self) -> bool:
        return len(self.overdue) >= MAX_OVERDUE

    def readable(self, namespace: str, keys: Sequence[bytes]) -> list[Run | None]:
        """A slow file may be a good one, so it stays. But nobody else waits for it meanwhile."""
        runs = self.runs_of(namespace).get_all(keys)
        if not self.overdue:
            return runs
        return [None if self.is_behind or run in self.overdue else run for run in runs]

    def evict(self, runs: Iterable[Run], cause: str) -> list[Run]:
        gone = [run for run in dict.fromkeys(runs) if run in self._by_use]
        for run in gone:
            namespace, bin_name = run.header.layout.namespace, run.name.partition("/")[0]
            self.runs_of(namespace).discard_all(run.header.keys, run)
            self._tally.journal.note(namespace, run.header.keys)
            self._names_in_flux.add(run.name)
            del self._by_use[run], self._by_read[run], self._bins[bin_name][run.name]
            if not self._bins[bin_name]:
                del self._bins[bin_name]
            self._unstamped.discard(run)
            self._failing.pop(run, None)
            self.held -= footprint(run.size)
            self.in_flux += footprint(run.size)
            self._tally.evictions["disk"][cause] += len(run.header.keys)
        for namespace in {run.header.layout.namespace for run in gone}:
            if not any(self.runs_of(namespace).parts):
                self._index.pop(namespace, None)
        self.delete(gone)
        return gone

    def delete(self, runs: list[Run]) -> None:
        """Their files count as `in_flux` until they are really gone."""

        def done(batch: list[Run], error: OSError | None) -> None:
            self._deleting -= 1
            if error is None:
                for run in batch:
                    self.end_file(run.name, run.size)
            else:
                self._tally.note_disk_error("delete", error)
                self._undeleted += batch

        for start in range(0, len(runs), 64):
            batch = runs[start : start + 64]
            work = partial(self.folder.delete, [run.name for run in batch])
            self._deleting += 1
            self._jobs.run("chores", work, partial(done, batch))

    def erase(self, doomed: Doomed, cause: str) -> Iterator[None]:
        """Returns its slices. Files that a scan has yet to find go as it finds them."""

        def slices() -> Iterator[None]:
            runs, more = self._runs(), True
            while more:
                some, more = _slice(runs)
                self.evict([run for run in some if run in self._by_use and doomed(run)], cause)
                if more:
                    yield
            self._erasing -= 1

        self._erasing += 1
        self._doomed.append((doomed, cause))
        return slices()

    def shrink(self, wanted: int = 0) -> bool:
        """A slice of evicting until `wanted` more bytes fit. Returns whether more is due."""

        def victims(excess: int) -> Iterator[Run]:
            for run in self._by_use if self.indexed else ():
                if excess <= 0:
                    return
                yield run
                excess -= footprint(run.size)

        some, more = _slice(victims(wanted - self.room - self.in_flux))
        self.evict(some, "full")
        return more

    def expire(self, ttl: float) -> tuple[list[Run], bool]:
        """A slice of it: those that went, and whether more is due."""
        deadline = self._clock() - ttl
        some, more = _slice(itertools.takewhile(lambda r: r.read_at <= deadline, self._by_read))
        return self.evict(some, "expired"), more

    def retry(self, ttl: float) -> None:
        """The deletions and scans that failed."""
        undeleted, self._undeleted = self._undeleted, []
        self.delete(undeleted)
        self.scanner.retry(self._wall_clock() - ttl)

    def stamp(self) -> None:
        """Records the times of use in the files, for the next start."""
        ahead = self._wall_clock() - self._clock()
        if self.indexed and abs(ahead - self._wall_ahead) > CLOCK_STEP_SECONDS:
            self._wall_ahead = ahead
            self._slices.add(self._restamp())
        if self._unstamped and not self._stamping:
            runs, self._unstamped = self._unstamped, set()
            self._stamp(runs)

    def _restamp(self) -> Iterator[None]:
        """Or the next start would take the wall clock's step for their age."""
        runs = self._runs()
        while some := list(itertools.islice(runs, SLICE)):
            self._stamp(some)
            yield

    def _stamp(self, runs: Iterable[Run]) -> None:
        def done(gone: list[Run] | OSError) -> None:
            self._stamping -= 1
            if not isinstance(gone, OSError):
                self.evict(gone, "damaged")

        self._stamping += 1
        self._jobs.run("chores", partial(self.folder.stamp, runs, self._wall_ahead), done)
