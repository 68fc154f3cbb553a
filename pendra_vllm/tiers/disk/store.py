"""The disk tier, as a `Store` over its folders. The keeper's loop owns it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..base import Erasure, Extent, Holding, StoreStatus, Transfer, Write
from ..context import Context
from ..keymap import KeyMap
from ..keyring import Keyring
from .folder import Run
from .folders import Drives, Folders
from .index import holding_of
from .reader import Reader
from .writer import Writer

ERASE_SECONDS, QUICK_ERASE_SECONDS = 20.0, 0.5  # Without progress. An engine waits for the second.
READS_BEHIND = "Reads from the drive hang, or are far behind"


class DiskStore:
    def __init__(self, context: Context, drives: Drives, used_folders: Iterable[Path]) -> None:
        self.reader, self.writer = Reader(context), Writer(context)
        self.folders = Folders(context, drives, used_folders, self.writer)
        self.kept, self.keyring = self.folders.kept, Keyring(context)
        self._erasures: list[Iterator[None]] = []
        self._clock = context.clock

    @property
    def limit(self) -> int:
        return index.limit if (index := self.folders.index) else 0

    @property
    def read_rate(self) -> float | None:
        return self.reader.rate.recent() or None

    @property
    def write_share(self) -> float:
        return self.writer.budget.share(self._clock())

    @property
    def write_room(self) -> float:
        return self.writer.allowance

    @property
    def has_work(self) -> bool:
        can_end = self._erasures and not self._backlog()
        return bool(can_end) or any(index.has_work for index in self.folders.indexes)

    def _runs_of(self, namespace: str) -> KeyMap[Run] | None:
        return index.runs.get(namespace) if (index := self.folders.index) else None

    def count(self, namespace: str) -> int:
        return len(self._runs_of(namespace) or ())

    def contains(
        self, namespace: str, keys: Sequence[bytes], readable: bool = False
    ) -> Sequence[Run | None]:
        if (index := self.folders.index) is None:
            return [None] * len(keys)
        runs = index.find(namespace, keys)
        return self.reader.without_overdue(index, runs) if readable else runs

    def keys(self, namespace: str, first_byte: int) -> Iterable[bytes]:
        return () if (runs := self._runs_of(namespace)) is None else runs.parts[first_byte]

    def recent(self, namespace: str) -> Sequence[tuple[Extent, float]]:
        runs = index.recent() if (index := self.folders.index) else ()
        return [(run, run.used_at) for run in runs if run.layout.namespace == namespace]

    def was_read(self, namespace: str, keys: Sequence[bytes]) -> None:
        if index := self.folders.index:
            for run in set(filter(None, index.find(namespace, keys))):
                index.was_read(run)

    def read(self, extent: Extent, first: int, transfer: Transfer, ahead: bool = False) -> None:
        assert isinstance(extent, Run) and self.folders.index
        self.reader.read(self.folders.index, extent, first, transfer, ahead)

    def write(self, write: Write, urgent: bool) -> tuple[int, str] | None:
        if (index := self.folders.index) is None:
            return 0, "error"
        return self.writer.write(index, write, may_wait=self.reader.is_busy and not urgent)

    def touch(self, namespace: str, keys: Sequence[bytes]) -> None:
        if index := self.folders.index:
            index.touch(namespace, keys)

    def discard(self, namespace: str, keys: Sequence[bytes], cause: str) -> None:
        spared = self.kept.keys.get(namespace, ()) if cause != "damaged" else ()
        if index := self.folders.index:
            runs = dict.fromkeys(filter(None, index.find(namespace, keys)))
            index.evict((x for x in runs if not any(key in spared for key in x.keys)), cause)

    def holdings(self) -> Iterator[Holding]:
        for index in list(self.folders.indexes):
            for run in index.all_runs():
                yield holding_of(run, index.is_kept(run))

    def erase(self, erasure: Erasure) -> None:
        self.writer.cancel(erasure)
        self.folders.erase(erasure)
        self._erasures.append(self._await(erasure))

    def _backlog(self) -> int:
        waiting = self.writer.has_cancelled + self.folders.is_exploring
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
        if self.writer.has_cancelled:
            erasure.problems.append("a write to the drive hangs; its file is deleted once it ends")

    def expire(self, ttl: float) -> tuple[Sequence[Extent], bool]:
        slices = [index.expire(ttl) for index in self.folders.indexes]
        return [run for runs, _ in slices for run in runs], any(more for _, more in slices)

    def advance(self) -> None:
        self.reader.check_deadlines()
        self.writer.check_deadlines()
        for index in self.folders.indexes:
            index.advance()
        self._erasures = [waiting for waiting in self._erasures if next(waiting, True) is None]

    def status(self) -> StoreStatus:
        folders, index = self.folders, self.folders.index
        unreadable, error = index.unreadable() if index else (0, None)
        failing = f"Cache files can't be read ({unreadable:,}): {error.strerror}" if error else None
        behind = READS_BEHIND if index and self.reader.is_behind(index) else None
        problem = folders.problem or self.writer.problem or behind or folders.budget.problem
        problem = problem or failing or self.writer.budget_problem
        held, others = index.held if index else 0, (x for x in folders.indexes if x is not index)
        earlier = {str(other.folder.root.parent): other.held for other in others if other.held}
        label = folders.budget.label
        return StoreStatus(held, label, problem, folders.is_indexed, unreadable, earlier)
