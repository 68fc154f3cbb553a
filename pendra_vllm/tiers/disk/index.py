"""The index of one cache folder, rebuilt from its files. The keeper's loop owns it."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from ...rules.keys import SlotLayout
from ...rules.units import KIB, PAGE
from ..base import Erasure, Holding, Outcome
from ..context import SLICE, Context, Slices
from ..kept import Kept
from ..keymap import KeyMap
from .folder import Folder, Run, Scan, is_lost
from .order import Order
from .scanner import Scanner

FOLDER_OVERHEAD = 32 * KIB  # The folders themselves count towards the cap.
CLOCK_STEP_SECONDS = 5.0
RECENT_RUNS = 2**15
LOCKED = "were saved under a key that isn't at hand"
FILE_COST = 8  # In blocks of a slice.


def footprint(size: int) -> int:
    """With a file's share of its bin and of the file system's own blocks."""
    return size + PAGE


def holding_of(run: Run, is_kept: bool = False) -> Holding:
    return Holding(run.layout, run.salt, footprint(run.size), run.used_at, is_kept)


def _slice(runs: Iterator[Run]) -> tuple[list[Run], bool]:
    """The first of them, and whether there may be more."""
    taken, left = [], SLICE
    while left > 0 and (run := next(runs, None)):
        taken.append(run)
        left -= FILE_COST + len(run.keys)
    return taken, left <= 0


class FolderIndex:
    def __init__(self, folder: Folder, kept: Kept, context: Context) -> None:
        self.folder, self._kept = folder, kept
        self._passed_bytes = 0  # Of kept files, since the last eviction for room.
        self.limit = 0
        self.tenant_limit = 0  # What one salt may hold.
        self.held = 0
        self.in_flux = 0  # Files being written or deleted: on the drive, not in the index.
        self.indexed = False
        self.runs: dict[str, KeyMap[Run]] = {}  # By namespace.
        self.plain: dict[Run, None] = {}  # With a key, those that have yet to be encrypted.
        self.plain_bytes = 0
        self.encrypting = False
        self.scanner = Scanner(folder, self._is_known, context)
        self._is_over_limit = False
        self._bins: dict[str, dict[str, Run]] = {}
        self._names_in_flux: set[str] = set()
        self._by_use, self._by_read = Order(), Order()
        self._held_by: Counter[bytes] = Counter()  # By salt.
        self._by_salt: dict[bytes, Order] = {}  # By use, for those that have reached their cap.
        self._over_share: list[bytes] = []
        self._is_sorted = True
        self._failing: dict[Run, OSError] = {}  # Their last read did.
        self._unstamped: set[Run] = set()
        self._undeleted: list[Run] = []
        self._layouts: dict[SlotLayout, SlotLayout] = {}
        self._deleting = self._stamping = self._writing = 0
        self._erasing: list[Erasure] = []  # Their slices are under way.
        self.binding: list[Erasure] = []  # A scan must still obey these.
        self._slices = Slices()
        self._clock, self._wall_clock, self._jobs, self._stats = context
        self.wall_ahead = self._first_wall_ahead = self._wall_clock() - self._clock()

    def _is_known(self, name: str) -> bool:
        """Also for the scanning threads."""
        return name in self._names_in_flux or name in self._bins.get(name.partition("/")[0], ())

    def __contains__(self, run: Run) -> bool:
        return run in self._by_use

    def all_runs(self) -> Iterator[Run]:
        """Safe to go on with after a change."""
        for runs in list(self._bins.values()):
            yield from list(runs.values())

    @property
    def has_work(self) -> bool:
        """For `advance`."""
        is_scanned = not self.scanner.backlog and not (self.indexed and self._is_sorted)
        is_over = self._is_over_limit or self._over_share
        return bool(self.scanner.found or self._slices or is_scanned or is_over)

    def advance(self) -> None:
        """A slice each of indexing, erasing and shrinking."""
        scanner, now = self.scanner, self._clock()
        found, _ = _slice(scanner.found.popleft() for _ in range(len(scanner.found)))
        for run in found:
            if not self._is_known(run.name):
                run.used_at = min(run.used_at - self.wall_ahead, now)
                run.read_at = min(run.read_at - self.wall_ahead, now)
                run.layout = self._layouts.setdefault(run.layout, run.layout)  # One for all.
                self.add(run)
                self._is_sorted = False
        for erasure in self.binding:
            self._erase_among(found, erasure)
        self._slices.run()
        if not scanner.backlog:
            if not scanner.unreadable:
                self.binding.clear()
            if not self._is_sorted:
                self._is_sorted = True
                self._slices.add(self._sort())
            self.indexed |= not self._slices
        if not self._over_share:
            self._is_over_limit = self._is_over_limit and self.shrink()
        elif not self.shrink_share(self._over_share[-1]):
            self._over_share.pop()

    def _sort(self) -> Iterator[None]:
        """Newest first, each goes to the front. What is used meanwhile stays at the end."""
        for order, time_of in ((self._by_use, "used_at"), (self._by_read, "read_at")):
            when, heap = attrgetter(time_of), list[tuple[float, int, Run]]()
            for count, run in enumerate(self.all_runs(), 1):
                heapq.heappush(heap, (-when(run), count, run))
                if not count % SLICE:
                    yield
            while heap:
                time, _, run = heapq.heappop(heap)
                if run in order and when(run) == -time:
                    order.put(run, last=False)
                if len(heap) % (SLICE // 4) == 1:
                    yield
        self._by_salt.clear()

    def set_limit(self, limit: int, tenant_share: float = 1) -> None:
        self.limit, self._is_over_limit = limit, limit - FOLDER_OVERHEAD < self.size
        self.tenant_limit = most = int((limit - FOLDER_OVERHEAD) * tenant_share)
        tenants = self._held_by.items() if self.caps_tenants else ()
        self._over_share = [salt for salt, held in tenants if held > most]

    @property
    def caps_tenants(self) -> bool:
        return self.tenant_limit < self.limit - FOLDER_OVERHEAD

    @property
    def room(self) -> int:
        return self.limit - FOLDER_OVERHEAD - self.size

    @property
    def size(self) -> int:
        return self.held + self.in_flux + self.scanner.unreadable_bytes

    @property
    def backlog(self) -> int:
        """Of what an erasure waits for."""
        return self.scanner.backlog + len(self._erasing) + self._deleting + self.encrypting

    @property
    def busy(self) -> bool:
        return bool(not self.indexed or self.backlog or self._stamping or self._writing)

    def leftovers(self) -> Iterator[str]:
        """Why an erasure can't be shown to be whole."""
        root = self.folder.root
        if self.backlog:
            yield f"the drive of {root} doesn't answer"
        if self._undeleted:
            yield f"some files in {root} can't be deleted"
        if locked := self.scanner.locked:
            yield f"{locked:,} files in {root} {LOCKED}, so only a `clear` of everything takes them"
        for scan in itertools.islice(self._failed_scans(), 1):
            yield f"some files in {root} can't be read: {scan.error and scan.error.strerror}"

    def _failed_scans(self) -> Iterator[Scan]:
        return (scan for scan in self.scanner.unreadable.values() if scan.unreadable > scan.locked)

    def unreadable(self) -> tuple[int, OSError | None]:
        """How many files or bins can't be read, and one of the errors."""
        scans = list(self._failed_scans())
        errors = itertools.chain((scan.error for scan in scans), self._failing.values())
        return sum(x.unreadable - x.locked for x in scans) + len(self._failing), next(errors, None)

    def find(self, namespace: str, keys: Sequence[bytes]) -> Sequence[Run | None]:
        if namespace not in self.runs:
            return [None] * len(keys)
        runs = self.runs[namespace].get_all(keys)
        for erasure in self._erasing:
            runs = [None if run and erasure.matches(run.layout, run.salt) else run for run in runs]
        return runs

    def begin_file(self, size: int) -> str:
        """Names a file to be written. Follow with `end_file`."""
        self._names_in_flux.add(name := self.folder.next_name())
        self.in_flux += footprint(size)
        self._writing += 1
        return name

    def end_file(self, planned: Run, run: Run | None, keep: bool) -> None:
        """`run` is what was written, if anything was."""
        self._writing -= 1
        self.in_flux += run.size - planned.size if run else 0
        if run and not keep:
            self._delete([run])
            return
        if run:
            self.add(run)
        self._settle(run or planned)

    def can_move(self, run: Run) -> bool:
        """Not while a walk over the bins could miss it, or a thread may be stamping its file."""
        return run in self and not (self._slices or self._stamping)

    def move(self, run: Run, new: Run) -> None:
        """It keeps its place in each order, and takes that file. `new` is left with the old one."""
        self._count(run, -1)
        old = replace(run)
        for name in ("name", "size", "checksums", "encoding"):
            setattr(run, name, getattr(new, name))
            setattr(new, name, getattr(old, name))
        self._count(run, 1)
        self._names_in_flux ^= {run.name, new.name}
        self._unstamped.add(run)

    def _count(self, run: Run, sign: int) -> None:
        """Enters its file in the books, or takes it out."""
        files = self._bins.setdefault(bin_name := run.name.partition("/")[0], {})
        is_plain = self.folder.wants_key and not run.encoding
        if sign > 0:
            files[run.name] = run
            if is_plain:
                self.plain[run] = None
        else:
            del files[run.name]
            self.plain.pop(run, None)
            if not files:
                del self._bins[bin_name]
        self.held += sign * footprint(run.size)
        self._held_by[run.salt] += sign * footprint(run.size)
        self.plain_bytes += sign * footprint(run.size) * is_plain

    def _settle(self, run: Run) -> None:
        self._names_in_flux.discard(run.name)
        self.in_flux -= footprint(run.size)

    def add(self, run: Run) -> None:
        if (namespace := run.layout.namespace) not in self.runs:
            self.runs[namespace] = KeyMap()
        self.runs[namespace].put_all(run.keys, run)
        self._stats.journal.note(namespace, run.keys)
        self._note_use(run)
        self._by_read.put(run)
        self._count(run, 1)

    def _note_use(self, run: Run) -> None:
        self._by_use.put(run)
        if own := self._by_salt.get(run.salt):
            own.put(run)

    def touch(self, namespace: str, keys: Sequence[bytes], now: float) -> None:
        """Last to first, so that a tail goes before the head that it needs."""
        runs = dict.fromkeys(filter(None, self.find(namespace, keys)))
        for order, run in enumerate(reversed(runs)):
            run.used_at = now + order * 1e-6  # The same order after a restart.
            self._note_use(run)
        self._unstamped.update(runs)

    def recent(self) -> Iterator[Run]:
        return itertools.islice(reversed(self._by_use), RECENT_RUNS)

    def was_read(self, run: Run, ahead: bool = False) -> None:
        self._failing.pop(run, None)
        if not ahead and run in self._by_use:
            run.read_at = self._clock()
            self._by_read.put(run)
            self._unstamped.add(run)

    def read_failed(self, run: Run, error: OSError) -> Outcome:
        if run not in self._by_use:
            return Outcome.MISSING
        self._stats.note_disk_error("read" if error.errno else "damaged", error)
        if is_lost(error):
            self.evict([run], "damaged")
            return Outcome.CORRUPT
        self._failing[run] = error
        return Outcome.UNAVAILABLE

    def evict(self, runs: Iterable[Run], cause: str) -> list[Run]:
        gone = [run for run in dict.fromkeys(runs) if run in self._by_use]
        for run in gone:
            if (namespace := run.layout.namespace) in self.runs:
                self.runs[namespace].discard_all(run.keys, run)
            self._stats.journal.note(namespace, run.keys)
            self._names_in_flux.add(run.name)
            self._by_use.remove(run)
            self._by_read.remove(run)
            self._unstamped.discard(run)
            self._failing.pop(run, None)
            self._count(run, -1)
            self.in_flux += footprint(run.size)
            self._leave_share(run)
            self._stats.note_eviction("disk", cause, namespace, run.keys)
        for namespace in {run.layout.namespace for run in gone} & self.runs.keys():
            if not any(self.runs[namespace].parts):
                self._jobs.run("release", self.runs.pop(namespace).free, bool)
        self._delete(gone)
        return gone

    def _leave_share(self, run: Run) -> None:
        if not self._held_by[run.salt]:
            del self._held_by[run.salt]
            self._by_salt.pop(run.salt, None)
        elif own := self._by_salt.get(run.salt):
            own.remove(run)

    def _delete(self, runs: list[Run]) -> None:
        """Their files count as `in_flux` until they are really gone."""

        def done(some: list[Run], error: OSError | None) -> None:
            self._deleting -= 1
            if error is None:
                for run in some:
                    self._settle(run)
            else:
                self._stats.note_disk_error("delete", error)
                self._undeleted += some

        for start in range(0, len(runs), 64):
            some = runs[start : start + 64]
            work = partial(self.folder.delete, [run.name for run in some])
            self._deleting += 1
            self._jobs.run("chores", work, partial(done, some))

    def erase(self, erasure: Erasure) -> None:
        """In slices. Files that a scan has yet to find go as it finds them."""

        def slices() -> Iterator[None]:
            runs, more = self.all_runs(), True
            while more:
                some, more = _slice(runs)
                self._erase_among(some, erasure)
                if more:
                    yield
            self._erasing.remove(erasure)

        self._erasing.append(erasure)
        self.binding.append(erasure)
        self._slices.add(slices())
        if erasure.thorough or erasure.takes_all:
            self.scanner.scan(float("inf" if erasure.takes_all else "-inf"))

    def _erase_among(self, runs: list[Run], erasure: Erasure) -> None:
        gone = self.evict((r for r in runs if erasure.matches(r.layout, r.salt)), erasure.cause)
        erasure.erased_bytes += sum(footprint(run.size) for run in gone)

    def shrink(self, wanted: int = 0) -> bool:
        """A slice of evicting until `wanted` more bytes fit. Returns whether more is due."""
        excess = wanted - self.room - self.in_flux if self.indexed else 0
        return self._evict_oldest(self._by_use, excess, "full")

    def _evict_oldest(self, order: Order, size: int, cause: str) -> bool:
        """A kept file goes to the end instead, unless a whole round finds no other."""
        victims, passed, left = [], [], SLICE
        for run in order:
            if size <= 0 or left <= 0:
                break
            left -= FILE_COST + len(run.keys)
            if self._passed_bytes < self.held and self.is_kept(run):
                passed.append(run)
                self._passed_bytes += footprint(run.size)
            else:
                victims.append(run)
                size, self._passed_bytes = size - footprint(run.size), 0
        for run in passed:
            self._note_use(run)
        self.evict(victims, cause)
        return size > 0 and (left <= 0 or bool(passed))

    def is_kept(self, run: Run) -> bool:
        return run.keys[0] in self._kept.keys.get(run.layout.namespace, ())

    def shrink_share(self, salt: bytes, wanted: int = 0) -> bool:
        """The same within one tenant's cap, from its own files."""
        excess = self._held_by[salt] + wanted - self.tenant_limit
        if excess <= 0 or not (self.indexed and self.caps_tenants and self._held_by[salt]):
            return False
        if salt not in self._by_salt:
            own = self._by_salt[salt] = Order()
            for run in [run for run in self._by_use if run.salt == salt]:
                own.put(run)
        return self._evict_oldest(self._by_salt[salt], excess, "tenant_cap")

    def expire(self, ttl: float) -> tuple[list[Run], bool]:
        """A slice of it: those that went, and whether more is due."""
        deadline = self._clock() - ttl
        some, more = _slice(itertools.takewhile(lambda r: r.read_at <= deadline, self._by_read))
        return self.evict(some, "expired"), more

    def retry(self, ttl: float) -> None:
        """The deletions and scans that failed."""
        undeleted, self._undeleted = self._undeleted, []
        self._delete(undeleted)
        self.scanner.retry(self._clock() + self._first_wall_ahead - ttl)  # Whatever has stepped.

    def stamp(self) -> None:
        """Records the times of use in the files, for the next start."""
        ahead = self._wall_clock() - self._clock()
        if self.indexed and abs(ahead - self.wall_ahead) > CLOCK_STEP_SECONDS:
            self.wall_ahead = ahead
            self._slices.add(self._restamp())
        if self._unstamped and not self._stamping:
            runs, self._unstamped = self._unstamped, set()
            self._stamp(runs)

    def _restamp(self) -> Iterator[None]:
        """Or the next start would take the wall clock's step for their age."""
        runs = self.all_runs()
        while some := list(itertools.islice(runs, SLICE)):
            self._stamp(some)
            yield

    def _stamp(self, runs: Iterable[Run]) -> None:
        def done(gone: list[Run] | OSError) -> None:
            self._stamping -= 1
            if not isinstance(gone, OSError):
                self.evict(gone, "damaged")

        self._stamping += 1
        self._jobs.run("chores", partial(self.folder.stamp, runs, self.wall_ahead), done)
