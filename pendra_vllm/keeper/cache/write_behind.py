"""Gathers savable blocks into runs, and hands them to the store. The keeper's loop owns it."""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ...rules.privacy import Reach
from ...rules.units import GIB, MIB
from ...tiers.base import Erasure, Extent, Outcome, Store
from ...tiers.context import Context
from ...tiers.ram.pool import CachedBlock, NamespacePool
from ...tiers.ram.tier import RamTier
from .ration import Ration

GATHER_SECONDS = 2.0  # Decoding yields one block at a time; don't give each a file.
RUN_BYTES, RUN_BLOCKS = 32 * MIB, 1024
MAX_BACKLOG = 16 * GIB
MAX_PENDING_RUNS = 2048
Offer = tuple[CachedBlock, int, int, float]  # With its request's tag, its position, its chance.


@dataclass(eq=False)
class PendingRun:
    """A `Write`."""

    owner: "WriteBehind"
    pool: NamespacePool
    tag: int  # Of the request that its blocks came from.
    position: int
    chance: float  # Of being used again.
    opened_at: float
    blocks: list[CachedBlock] = field(default_factory=list)

    def extent(self) -> Extent:
        return Extent(self.pool.layout, self.blocks[0].salt, tuple(x.key for x in self.blocks))

    def slots(self) -> dict[int, list[memoryview]]:
        shards = range(len(self.pool.layout.slot_bytes))
        return {shard: [block.view(shard) for block in self.blocks] for shard in shards}

    def end(self, outcome: Outcome) -> None:
        if outcome is not Outcome.DONE:
            self.owner.count_skipped(self, "error")

    def release(self) -> None:
        self.owner.retire(self)


class WriteBehind:
    def __init__(self, ram: RamTier, store: Store, context: Context) -> None:
        self._pending: set[CachedBlock] = set()
        self.ration = Ration(store, ram.history.table, context)
        self._backlog = 0
        self._gathering: dict[int, PendingRun] = {}
        self._queue: list[PendingRun] = []  # The likeliest first, and heads before tails.
        self._closed_runs: Counter[int] = Counter()  # Queued or being written, by tag.
        self._finished: dict[int, tuple[str, list[bytes]]] = {}
        self._broken: OrderedDict[int, tuple[int, str]] = OrderedDict()  # Where, and why.
        self._ram, self.store, self._clock, self._stats = ram, store, context.clock, context.stats

    @property
    def pending_blocks(self) -> int:
        return len(self._pending)

    def has(self, block: CachedBlock) -> bool:
        return block in self._pending

    def has_skipped(self, tag: int) -> bool:
        return tag in self._broken

    def offer(self, pool: NamespacePool, offers: Sequence[Offer]) -> None:
        """The only way to the store. It takes whole blocks of reach `ANY` that aren't there yet."""
        if not offers or not (limit := self.store.limit):
            return
        share = self.store.backlog_share
        size = int(
            min(RUN_BYTES, min(limit / 8, self._ram.capacity / 2 * share) * self._ram.tenant_share)
        )
        most = min(size // pool.block_bytes, RUN_BLOCKS)
        found = self.store.contains(pool.layout.namespace, [offer[0].key for offer in offers])
        for (block, tag, position, chance), saved in zip(offers, found, strict=True):
            is_savable = block.reach is Reach.ANY and not (block.missing or block.dropped)
            if not is_savable or saved or block in self._pending:
                continue
            run = self._gathering.get(tag)
            if run is None or run.pool is not pool or position < run.position:
                self.close([tag])
                run = PendingRun(self, pool, tag, position, chance, self._clock())
                self._gathering[tag] = run
            block.set_lapsed(False)
            block.lease()
            run.blocks.append(block)
            self._pending.add(block)
            self._backlog += pool.block_bytes
            if len(run.blocks) >= most:
                self.close([tag])

    def close(self, tags: Iterable[int]) -> None:
        """Queues these requests' runs, without waiting for more of their blocks."""
        for tag in list(tags):
            if run := self._gathering.pop(tag, None):
                bisect.insort(self._queue, run, key=lambda run: (-run.chance, run.position))
                self._closed_runs[tag] += 1

    def finish(self, tag: int, namespace: str, keys: list[bytes]) -> None:
        """A request has ended. Its runs count as used once the last of them is written."""
        self.close([tag])
        self.store.touch(namespace, keys)
        if tag in self._closed_runs:
            self._finished[tag] = namespace, keys

    def drop_backlog(self) -> None:
        """Frees the slots of all that isn't being written."""
        self.close(self._gathering)
        while self._queue:
            self._skip(self._queue.pop(), "backlog")

    def cancel(self, erasure: Erasure) -> None:
        self.close(self._gathering)
        for run in [x for x in self._queue if erasure.matches(x.pool.layout, x.blocks[0].salt)]:
            self._queue.remove(run)
            self.retire(run)

    def advance(self, hurry: bool) -> None:
        """`hurry`: someone is waiting for the slots, or for the keeper to stop."""
        if not (self._gathering or self._queue):
            return
        now = self._clock()
        while oldest := next(iter(self._gathering.values()), None):
            if not hurry and now - oldest.opened_at < GATHER_SECONDS:
                break
            self.close([oldest.tag])
        bound = max(min(self._ram.tenant_limit // 2, MAX_BACKLOG), self._ram.buffer)
        bound = int(bound * self.store.backlog_share)
        while self._queue and (self._backlog > bound or len(self._queue) > MAX_PENDING_RUNS):
            self._skip(self._queue.pop(), "backlog")
        while self._queue:
            run = self._queue[0]
            broken_at, cause = self._broken.get(run.tag, (run.position, ""))
            urgent = hurry or now - run.opened_at >= 2 * GATHER_SECONDS
            # A tail is useless without its head.
            taken = (0, cause) if broken_at < run.position else self.store.write(run, urgent)
            if taken is None:
                return
            del self._queue[0]
            if taken[0] < len(run.blocks):
                self._skip(run, cause=taken[1], keep=taken[0])

    def _skip(self, run: PendingRun, cause: str, keep: int = 0) -> None:
        self.count_skipped(run, cause, keep)
        self.retire(run, keep)

    def count_skipped(self, run: PendingRun, cause: str, keep: int = 0) -> None:
        if cause == "backlog":
            self.ration.fell_behind()
        keys = [block.key for block in run.blocks[keep:]]
        self._stats.note_skip(self.store.name, cause, run.pool.layout.namespace, keys)
        broken = run.position + keep, cause
        self._broken[run.tag] = min(self._broken.get(run.tag, broken), broken)
        if len(self._broken) > MAX_PENDING_RUNS:
            self._broken.popitem(last=False)

    def retire(self, run: PendingRun, keep: int = 0) -> None:
        """Lets go of its blocks, but for the first `keep`."""
        run.blocks, done = run.blocks[:keep], run.blocks[keep:]
        self._pending.difference_update(done)
        self._backlog -= len(done) * run.pool.block_bytes
        self._ram.release(done)
        self._closed_runs[run.tag] -= not keep
        if not self._closed_runs[run.tag]:
            del self._closed_runs[run.tag]
            if run.tag in self._finished:
                self.finish(run.tag, *self._finished.pop(run.tag))
