"""Reads from the store into RAM before a load asks. The keeper's loop owns it.

For a request that queues, and after a restart. It yields to loads, and takes no pool blocks.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from ...rules.privacy import Reach
from ...rules.units import MIB
from ...rules.worth import UNKNOWN
from ...tiers.base import Extent, Outcome, Store
from ...tiers.history import Use
from ...tiers.ram.pool import CachedBlock, NamespacePool
from ...tiers.ram.ranking import IN_USE_SECONDS
from ...tiers.ram.tier import RamTier
from .leases import Leases
from .peer import Peer
from .reads import Read, Reads, salts_of

PIECE_BYTES, PIECE_BLOCKS, READS_AT_ONCE = 32 * MIB, 1024, 3
PIECES_A_TURN = 4  # Between two lookups.
RAM_SHARE = 0.5  # The most that it takes.
Piece = tuple[Sequence[bytes], float | None]  # Keys, and their last use if no request waits.


@dataclass(eq=False)
class _Plan:
    """A `Waiter`."""

    peer: Peer
    pool: NamespacePool
    pieces: Iterator[Piece] | None  # None once they have all been taken.
    deadline: float
    reading: set[Read]
    taken_bytes: int = 0

    def wants_read(self) -> bool:
        return self.peer.policy.reach is Reach.ANY

    def read_ended(self, read: Read, outcome: Outcome) -> None:
        self.reading.discard(read)
        if outcome is Outcome.UNAVAILABLE:
            self.pieces = None


class ReadAhead:
    def __init__(
        self,
        ram: RamTier,
        store: Store,
        reads: Reads,
        leases: Leases,
        peers: Collection[Peer],
        clock: Callable[[], float],
    ) -> None:
        self.placed: deque[tuple[_Plan, list[CachedBlock]]] = deque()
        self._ram, self._store, self._reads, self._leases = ram, store, reads, leases
        self._peers, self._clock = peers, clock
        self._queued: dict[int, _Plan] = {}  # By tag.
        self._unread: dict[int, _Plan] = {}  # Those of them that have pieces left.
        self._queued_bytes = 0
        self._restarts: list[_Plan] = []
        self._reading: set[Read] = set()

    def for_request(self, peer: Peer, pool: NamespacePool, tag: int, keys: list[bytes]) -> None:
        """A long prompt comes twice: its opening, and then all of it."""
        if not pool.spans_hosts:
            step = max(min(PIECE_BYTES // pool.block_bytes, PIECE_BLOCKS), 1)
            plan = _Plan(peer, pool, None, self._clock() + IN_USE_SECONDS, self._reading)
            self._unread[tag] = plan = self._queued.setdefault(tag, plan)
            plan.pieces = ((keys[at : at + step], None) for at in range(0, len(keys), step))

    def forget(self, tag: int) -> None:
        self._unread.pop(tag, None)
        if plan := self._queued.pop(tag, None):
            self._queued_bytes -= plan.taken_bytes

    def after_restart(self, peer: Peer, pool: NamespacePool) -> None:
        """Nothing has been learnt yet, so the last used is worth most."""

        def pieces() -> Iterator[Piece]:
            for extent, used_at in self._store.recent(pool.layout.namespace):
                yield extent.keys, used_at

        self._restarts.append(_Plan(peer, pool, pieces(), math.inf, self._reading))

    def advance(self) -> None:
        while (
            self._queued and self._queued[tag := next(iter(self._queued))].deadline < self._clock()
        ):
            self.forget(tag)
        for _ in range(PIECES_A_TURN if self._unread or self._restarts or self.placed else 0):
            self._start_placed()
            is_full = len(self._reading) + len(self.placed) >= READS_AT_ONCE
            if not (self._unread or self._restarts) or is_full:
                return
            if self._leases.short_of_room or self._leases.is_reading:
                return
            if not (self._take_for_request() or self._take_after_restart()):
                return

    def _next_piece(self, plan: _Plan) -> Piece | None:
        is_live = plan.peer in self._peers and plan.wants_read() and self._ram.limit
        return next(plan.pieces, None) if plan.pieces and is_live else None

    def _take_for_request(self) -> bool:
        if not self._unread or self._queued_bytes >= RAM_SHARE * self._ram.limit:
            return False
        plan = self._unread[tag := next(iter(self._unread))]
        before, piece = plan.taken_bytes, self._next_piece(plan)
        if piece is None or tag in self._leases.banned or not self._place(plan, *piece):
            del self._unread[tag]
        self._queued_bytes += plan.taken_bytes - before
        return True

    def _take_after_restart(self) -> bool:
        is_loading_weights = any(peer.is_engine and not peer.pool for peer in self._peers)
        if not self._restarts or is_loading_weights or not self._store.status().is_indexed:
            return False
        piece = self._next_piece(plan := self._restarts[0])
        if piece is None or not self._place(plan, *piece):
            del self._restarts[0]
        return True

    def _extents(self, pool: NamespacePool, keys: list[bytes]) -> dict[bytes, Extent]:
        found = self._store.contains(pool.layout.namespace, keys, readable=True)
        return {key: extent for key, extent in zip(keys, found, strict=True) if extent}

    def _place(self, plan: _Plan, keys: Sequence[bytes], used_at: float | None) -> bool:
        """False if there is no room for them."""
        ram, pool = self._ram, plan.pool
        extents = self._extents(pool, [key for key in keys if key not in pool.blocks])
        size = len(extents) * pool.block_bytes
        if not size:
            return True
        if ram.is_past_share(next(iter(extents.values())).salt, size):
            return used_at is not None  # After a restart, other tenants' pieces follow.
        if used_at is None:
            fits = (
                size <= RAM_SHARE * ram.limit and ram.price(pool, len(extents)).density < math.inf
            )
        else:
            fits = (
                len(extents) <= ram.room(pool) and plan.taken_bytes + size <= RAM_SHARE * ram.limit
            )
        if not fits or not ram.make_room(pool, len(extents)):
            return False
        ram.add(pool, salts_of(extents))
        ram.lease(blocks := pool.held(list(extents)))
        for block in blocks:
            block.set_ahead(True)
        if used_at is not None:  # So they expire as if they had never left RAM.
            ram.rank(blocks, Use(UNKNOWN, used_at, -plan.taken_bytes))
        plan.taken_bytes += size
        self.placed.append((plan, blocks))
        return True

    def _start_placed(self) -> None:
        """Once their pages are in memory, on the right NUMA node."""
        while self.placed and all(block.segment.faulted_in for block in self.placed[0][1]):
            plan, blocks = self.placed.popleft()
            extents = self._extents(plan.pool, [block.key for block in blocks])
            due = [block for block in blocks if block.key in extents and not block.dropped]
            self._reads.start(extents, due, plan.pool.all_shards, ahead=True)
            for read in self._reads.of(due, plan.pool.all_shards):
                read.waiters.append(plan)
                self._reading.add(read)
            self._ram.release(blocks)
