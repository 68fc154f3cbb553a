"""The disk tier, as a `Store` over its folders. The keeper's loop owns it."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from ..base import Erasure, Extent, Holding, StoreStatus, Transfer, Write
from ..context import Context, Jobs
from ..keymap import KeyMap
from .folder import Run
from .folders import Drives, Folders
from .index import RECENT_RUNS, FolderIndex, holding_of
from .place import Place
from .writer import FILL

ERASE_SECONDS, QUICK_ERASE_SECONDS = 20.0, 0.5  # Without progress. An engine waits for the second.
TURNS_OWED = 2  # The most that a drive makes up for, after it was busy or away.


class DiskStore:
    name, backlog_share = "disk", 1.0

    def __init__(
        self,
        context: Context,
        drives: Drives,
        used_folders: Iterable[Path],
        own_jobs: Callable[[], Jobs] | None = None,
    ) -> None:
        """`own_jobs` makes threads for one folder, so that a hung drive holds up no other."""
        self.folders = Folders(context, drives, used_folders, own_jobs or (lambda: context.jobs))
        self.kept, self.keyring = self.folders.kept, self.folders.keyring
        self._erasures: list[Iterator[None]] = []
        self._turn = 0.0  # Of the last write.
        self._clock = context.clock

    def _writable(self) -> list[tuple[Place, FolderIndex]]:
        """Those that work, if any does."""
        every = [(place, index) for place, index in self.folders.serving if place.is_written]
        working = [(x, index) for x, index in every if not x.outage or x.writer.is_due_for_a_try]
        return [(x, index) for x, index in working if index.limit] or every

    @property
    def limit(self) -> int:
        return sum(place.budget.limit for place, _ in self.folders.serving)

    @property
    def read_rate(self) -> float | None:
        return self.folders.read_rate.recent() or None

    @property
    def write_share(self) -> float:
        shares = [place.writer.budget.share(self._clock()) for place, _ in self._writable()]
        return sum(shares) / len(shares) if shares else 1

    @property
    def write_room(self) -> float:
        rooms = (place.writer.allowance for place, _ in self._writable())
        return 0 if self.keyring.is_lacking else sum(rooms)

    @property
    def has_work(self) -> bool:
        is_due = not self._backlog() if self._erasures else any(self._to_encrypt())
        return is_due or any(index.has_work for index in self.folders.indexes)

    def _to_encrypt(self) -> Iterator[tuple[Place, FolderIndex]]:
        folders = self.folders
        for place in folders.places.values() if folders.may_encrypt and self.keyring.key else ():
            if (index := place.index) and place.encrypter.is_due(index):
                knows_cap = index.limit or place not in folders.current
                if knows_cap and folders.has_key_of(index):
                    yield place, index

    def _runs_of(self, namespace: str) -> list[KeyMap[Run]]:
        return [x.runs[namespace] for _, x in self.folders.serving if namespace in x.runs]

    def count(self, namespace: str) -> int:
        return sum(map(len, self._runs_of(namespace)))

    def contains(
        self, namespace: str, keys: Sequence[bytes], readable: bool = False
    ) -> Sequence[Run | None]:
        found: Sequence[Run | None] = ()
        for place, index in self.folders.serving:
            runs = index.find(namespace, keys)
            runs = place.reader.without_overdue(index, runs) if readable else runs
            found = [a or b for a, b in zip(found, runs, strict=True)] if found else runs
        return found or [None] * len(keys)

    def keys(self, namespace: str, first_byte: int) -> Iterable[bytes]:
        parts = [runs.parts[first_byte] for runs in self._runs_of(namespace)]
        return parts[0] if len(parts) == 1 else set[bytes]().union(*parts)

    def recent(self, namespace: str) -> Sequence[tuple[Extent, float]]:
        each = (index.recent() for _, index in self.folders.serving)
        runs = heapq.merge(*each, key=attrgetter("used_at"), reverse=True)
        latest = itertools.islice(runs, RECENT_RUNS)
        return [(run, run.used_at) for run in latest if run.layout.namespace == namespace]

    def was_read(self, namespace: str, keys: Sequence[bytes]) -> None:
        for _, index in self.folders.serving:
            for run in set(filter(None, index.find(namespace, keys))):
                index.was_read(run)

    def read(self, extent: Extent, first: int, transfer: Transfer, ahead: bool = False) -> None:
        assert isinstance(extent, Run)
        # One that has been evicted is missing anywhere.
        place, index = max(self.folders.serving, key=lambda each: extent in each[1])
        place.reader.read(index, extent, first, transfer, ahead)

    def write(self, write: Write, urgent: bool) -> tuple[int, str] | None:
        """The drives take turns in proportion to their caps, so that they fill and evict alike."""
        writable, folders = self._writable(), self.folders
        if writable and all(place.writer.is_full for place, _ in writable):
            return None  # With a backlog, this is asked after every message.
        if self.keyring.is_lacking:
            return None if self.keyring.is_pending and not urgent else (0, "error")
        if not writable:
            return None if not (folders.is_ready or urgent) else (0, "error")
        if not all(folders.has_key_of(index) for _, index in writable):  # They are about to reopen.
            writable = [each for each in writable if folders.has_key_of(each[1])]
        extent, room = write.extent(), sum(index.tenant_limit for _, index in writable)
        room = int(room * FILL) - write.position * extent.layout.block_bytes
        shares = {x: x.writer.affordable(index, extent, room) for x, index in writable}
        most = min(max((blocks for blocks, _ in shares.values()), default=0), len(extent.keys))
        writable.sort(key=lambda each: (not each[0].writer.is_due_for_a_try, each[0].turn))
        refusals = []
        for place, index in (each for each in writable if shares[each[0]][0] >= most):
            may_wait = place.reader.is_busy and not urgent
            if (taken := place.writer.write(index, write, shares[place], may_wait)) and taken[0]:
                cost = taken[0] * extent.layout.block_bytes / index.limit
                self._turn = max(self._turn, place.turn)
                place.turn = max(place.turn, self._turn - TURNS_OWED * cost) + cost
                return taken
            if taken is None and index.indexed and not urgent:
                return None  # Or a prompt would lie unevenly, and be read at one drive's speed.
            refusals.append(taken)
        return refusals[0] if refusals and all(refusals) else None

    def touch(self, namespace: str, keys: Sequence[bytes]) -> None:
        now = self._clock()
        for _, index in self.folders.serving:
            index.touch(namespace, keys, now)

    def discard(self, namespace: str, keys: Sequence[bytes], cause: str) -> None:
        spared = self.kept.keys.get(namespace, ()) if cause != "damaged" else ()
        for _, index in self.folders.serving:
            runs = dict.fromkeys(filter(None, index.find(namespace, keys)))
            index.evict((x for x in runs if not any(key in spared for key in x.keys)), cause)

    def holdings(self) -> Iterator[Holding]:
        for index in list(self.folders.indexes):
            for run in index.all_runs():
                yield holding_of(run, index.is_kept(run))

    def erase(self, erasure: Erasure) -> None:
        self.folders.erase(erasure)
        self._erasures.append(self._await(erasure))

    @property
    def _has_cancelled(self) -> bool:
        return any(place.writer.has_cancelled for place in self.folders.places.values())

    def _backlog(self) -> int:
        waiting = self._has_cancelled + self.folders.is_exploring
        return waiting + sum(index.backlog for index in self.folders.indexes)

    def _await(self, erasure: Erasure) -> Iterator[None]:
        """Yields until the files are gone, or the drive has stopped making progress."""
        least, erased, deadline = math.inf, 0, math.inf
        seconds = ERASE_SECONDS if erasure.thorough else QUICK_ERASE_SECONDS
        while backlog := self._backlog():
            if backlog < least or erased != erasure.erased_bytes or self.has_work:
                least, erased, deadline = backlog, erasure.erased_bytes, self._clock() + seconds
            elif self._clock() > deadline:
                break
            yield
        erasure.places = list(map(str, self.folders.places))
        erasure.problems = list(self.folders.leftovers())
        if self._has_cancelled:
            erasure.problems.append("a write to the drive hangs; its file is deleted once it ends")

    def expire(self, ttl: float) -> tuple[Sequence[Extent], bool]:
        slices = [index.expire(ttl) for index in self.folders.indexes]
        return [run for runs, _ in slices for run in runs], any(more for _, more in slices)

    def advance(self) -> None:
        for place in self.folders.places.values():
            place.reader.check_deadlines()
            place.writer.check_deadlines()
        for index in self.folders.indexes:
            index.advance()
        self._erasures = [waiting for waiting in self._erasures if next(waiting, True) is None]
        for place, index in () if self._erasures else self._to_encrypt():
            place.encrypter.start(index, has_cap=place in self.folders.current)

    def status(self) -> StoreStatus:
        folders, own = self.folders, [index for _, index in self.folders.serving]
        problem = next(filter(None, (place.trouble for place in folders.current)), None)
        labels = [place.budget.label for place in folders.current if place.is_written]
        label = labels[0] if len(labels) == 1 else f"the sum of {len(labels)} drives' caps"
        earlier = {str(x.folder.root.parent): x.held for x in folders.indexes if x not in own}
        return StoreStatus(
            sum(index.held for index in own),
            label if labels else "",
            problem,
            folders.is_indexed,
            sum(index.unreadable()[0] for index in own),
            {path: held for path, held in earlier.items() if held},
        )
