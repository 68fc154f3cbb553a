"""Write-through: gathers savable copies into runs, and writes them in the background."""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from ..rules.budgets import WriteBudget
from ..rules.units import GIB, KIB
from .context import Jobs, Tally
from .disk import FOLDER_OVERHEAD, DiskTier, footprint
from .folder import Run
from .ram import RamTier
from .runfile import MAX_RUN_BLOCKS, MAX_RUN_BYTES, Header, file_size
from .shelf import Copy, Shelf

GATHER_SECONDS = 2.0  # Decoding yields one block at a time; don't give each a file.
PAUSE_AFTER_ERROR_SECONDS = 2.0
STUCK_SECONDS = 10.0
WRITES_AT_ONCE = 2
MAX_BACKLOG = 16 * GIB
MAX_PENDING_RUNS = 2048


@dataclass(eq=False)
class PendingRun:
    shelf: Shelf
    chain: int  # The request that its blocks came from.
    position: int  # Of its first block in that request.
    reused: bool
    opened_at: float
    copies: list[Copy] = field(default_factory=list)
    disk: DiskTier | None = None  # Once it is being written.
    written_from: float = 0.0

    @property
    def rank(self) -> tuple[bool, int]:
        """Reused prefixes first, and heads before tails."""
        return not self.reused, self.position


class Saver:
    def __init__(self, ram: RamTier, clock: Callable[[], float], jobs: Jobs, tally: Tally) -> None:
        self.disk: DiskTier | None = None
        self.budget = WriteBudget()
        self._pending: set[Copy] = set()
        self._backlog = 0
        self._gathering: dict[int, PendingRun] = {}
        self._queue: list[PendingRun] = []  # By rank.
        self._closed_runs: Counter[int] = Counter()  # Queued or being written, by chain.
        self._writing: dict[PendingRun, int] = {}  # With the footprint of each.
        self._cancelled: set[PendingRun] = set()
        self._finished: dict[int, tuple[str, list[bytes]]] = {}
        self._broken: OrderedDict[int, tuple[int, str]] = OrderedDict()
        self._paused_until = float("-inf")
        self._ram = ram
        self._clock = clock
        self._jobs = jobs
        self._tally = tally

    @property
    def pending_blocks(self) -> int:
        return len(self._pending)

    def offer(self, copies: Iterable[Copy], chain: int, position: int, reused: bool) -> None:
        """Takes those that may be saved, are whole, and aren't on the disk."""
        if (disk := self.disk) is None or not disk.limit:
            return
        run_bytes = min(MAX_RUN_BYTES, disk.limit // 8, self._ram.capacity // 2)
        for offset, copy in enumerate(copies):
            shelf = copy.shelf
            if not copy.savable or copy.missing or copy.dropped or copy in self._pending:
                continue
            if copy.key in disk.runs_of(shelf.layout.namespace):
                continue
            run = self._gathering.get(chain)
            if run is None or run.shelf is not shelf or run.reused != reused:
                self._close(chain)
                run = PendingRun(shelf, chain, position + offset, reused, self._clock())
                self._gathering[chain] = run
            copy.lapsed = False
            self._ram.lease([copy])
            run.copies.append(copy)
            self._pending.add(copy)
            self._backlog += shelf.block_bytes
            if len(run.copies) >= min(run_bytes // shelf.block_bytes, MAX_RUN_BLOCKS):
                self._close(chain)

    def _close(self, chain: int) -> None:
        if run := self._gathering.pop(chain, None):
            bisect.insort(self._queue, run, key=attrgetter("rank"))
            self._closed_runs[chain] += 1

    def finish(self, chain: int, namespace: str, keys: list[bytes]) -> None:
        """A request has ended. Its runs count as used once the last of them is written."""
        self._close(chain)
        if self.disk is not None:
            self.disk.touch(namespace, keys)
            if chain in self._closed_runs:
                self._finished[chain] = namespace, keys

    def is_stuck(self) -> bool:
        return any(self._clock() - run.written_from > STUCK_SECONDS for run in self._writing)

    def is_out_of_budget(self) -> bool:
        return self.budget.allowance(self._clock(), reused=False) < self.budget.daily / 100

    @property
    def has_cancelled_writes(self) -> bool:
        return bool(self._cancelled)

    def is_writing_to(self, disk: DiskTier) -> bool:
        return any(run.disk is disk for run in self._writing)

    def _close_all(self) -> None:
        for chain in list(self._gathering):
            self._close(chain)

    def drop_backlog(self) -> None:
        """Frees the slots of all that isn't being written."""
        self._close_all()
        while self._queue:
            self._skip(self._queue.pop(), "backlog")

    def cancel(self, doomed: Callable[[Copy], bool]) -> None:
        self._close_all()
        for run in [run for run in self._queue if doomed(run.copies[0])]:
            self._queue.remove(run)
            self._retire(run)
        self._cancelled.update(run for run in self._writing if doomed(run.copies[0]))

    def advance(self, hurry: bool) -> None:
        """`hurry`: someone is waiting for the slots, or for the keeper to stop."""
        now = self._clock()
        while oldest := next(iter(self._gathering.values()), None):
            if not hurry and now - oldest.opened_at < GATHER_SECONDS:
                break
            self._close(oldest.chain)
        if not self._queue or (disk := self.disk) is None:
            return
        if all(now - run.written_from > STUCK_SECONDS for run in self._writing) and (
            len(self._writing) == WRITES_AT_ONCE
        ):
            self.drop_backlog()  # Or it would keep half of the tier from newer copies.
        bound = max(min(self._ram.limit // 2, MAX_BACKLOG), self._ram.buffer)
        while self._queue and (self._backlog > bound or len(self._queue) > MAX_PENDING_RUNS):
            self._skip(self._queue.pop(), "backlog")
        while self._queue and disk.indexed and len(self._writing) < WRITES_AT_ONCE:
            run = self._queue[0]
            if disk.is_reading and not hurry and now - run.opened_at < 2 * GATHER_SECONDS:
                return  # Reads go first.
            blocks, cause = self._writable_blocks(run, disk, now)
            if blocks < len(run.copies):
                self._skip(run if blocks else self._queue.pop(0), cause, keep=blocks)
            if blocks and not self._write(run, disk):
                return

    def _writable_blocks(self, run: PendingRun, disk: DiskTier, now: float) -> tuple[int, str]:
        if now < self._paused_until:
            return 0, "error"
        broken_at, cause = self._broken.get(run.chain, (run.position, ""))
        if broken_at < run.position:
            return 0, cause  # A tail is useless without its head.
        block = run.shelf.block_bytes
        header = 64 * KIB if len(run.copies) > 64 else 8 * KIB
        # Past this many blocks, a prompt's tail would push out its own head.
        fits = int((disk.limit - FOLDER_OVERHEAD - header) * 0.95) // block - run.position
        allowed = (min(self.budget.allowance(now, run.reused), 2**60) - header) // block
        blocks, cause = min((fits, "too_long"), (int(allowed), "write_budget"))
        return max(blocks, 0), cause

    def _skip(self, run: PendingRun, cause: str, keep: int = 0) -> None:
        self._tally.skipped_stores["disk"][cause] += len(run.copies) - keep
        self._broken[run.chain] = min(
            self._broken.get(run.chain, (2**60, "")), (run.position + keep, cause)
        )
        if len(self._broken) > MAX_PENDING_RUNS:
            self._broken.popitem(last=False)
        self._retire(run, keep)

    def _retire(self, run: PendingRun, keep: int = 0) -> None:
        run.copies, done = run.copies[:keep], run.copies[keep:]
        self._pending.difference_update(done)
        self._backlog -= len(done) * run.shelf.block_bytes
        self._ram.release(done)
        self._closed_runs[run.chain] -= not keep
        if not self._closed_runs[run.chain]:
            del self._closed_runs[run.chain]
            if run.chain in self._finished:
                self.finish(run.chain, *self._finished.pop(run.chain))

    def _write(self, run: PendingRun, disk: DiskTier) -> bool:
        """False if it has to wait for deletions."""
        layout, salt = run.shelf.layout, run.copies[0].salt
        keys = tuple(copy.key for copy in run.copies)
        size = file_size(layout, salt, keys)
        disk.shrink(footprint(size) + sum(self._writing.values()))
        if disk.room < footprint(size):
            if disk.busy or self._writing:
                return False
            self._skip(self._queue.pop(0), "error")  # Files that can't be deleted take the room.
            return True
        self._writing[self._queue.pop(0)] = footprint(size)
        run.disk, run.written_from = disk, self._clock()
        self.budget.spend(size)
        name = disk.begin_file(size)
        shards = [[c.view(shard) for c in run.copies] for shard in range(len(layout.slot_bytes))]
        work = partial(disk.folder.write, name, layout, salt, keys, shards)
        self._jobs.run("write", work, partial(self._written, run, disk, name, size))
        return True

    def _written(
        self, run: PendingRun, disk: DiskTier, name: str, size: int, header: Header | OSError
    ) -> None:
        del self._writing[run]
        cancelled = run in self._cancelled
        self._cancelled.discard(run)
        now = self._clock()
        if isinstance(header, OSError):
            disk.end_file(name, size)
            self._tally.note_disk_error("write", header)
            disk.problem = f"Can't write to the cache folder: {header.strerror or header}"
            self._paused_until = now + PAUSE_AFTER_ERROR_SECONDS
            self._skip(run, "error")
            return
        disk.problem = None
        self._tally.disk_written_bytes += size
        saved = Run(name, header, size, now, now)
        if cancelled:
            disk.delete([saved])
        else:
            disk.add(saved)
            disk.end_file(name, size)
        self._retire(run)
