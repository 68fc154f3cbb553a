"""Lends slots to workers, on the keeper's loop. A leased slot is never reused, moved or given back.

A lease that must wait is looked at again when what it waits for happens, and at each tick.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ...ipc.protocol import (
    DAMAGED,
    MAX_KEYS,
    Cause,
    Fetch,
    Granted,
    ProtocolError,
    Refused,
    Reserve,
    Span,
)
from ...rules.privacy import Reach
from ...tiers.base import Extent, Outcome
from ...tiers.context import Context
from ...tiers.ram.pool import CachedBlock, NamespacePool
from ...tiers.ram.tier import RamTier
from ...tiers.stores import Stores
from .admission import Admission
from .peer import Peer
from .reads import Read, Reads, salts_of

WAIT_SECONDS = 8.0  # For room, or for another worker's store.
STEP_SECONDS = 60.0  # The longest step that a store waits out.
MAX_WAITING = 4096
MAX_BANNED = 2**18
_FAILURES = {Outcome.CORRUPT: DAMAGED, Outcome.UNAVAILABLE: "a saved copy can't be read just now"}
GRACE_SECONDS = 2.0  # A dead worker's copies may land until its GPU is torn down.
Salts = dict[bytes, bytes]  # By key, in the order of one prompt.


@dataclass(eq=False)
class Lease:
    peer: Peer
    id: int
    is_reserve: bool
    spans: list[Span]  # A load has one.
    pool: NamespacePool
    shard: int
    asked_at: float
    deadline: float
    wake: Callable[["Lease"], None]
    is_waiting: bool = True
    blocks: list[CachedBlock] | None = None  # For the keys that it keeps, once it has room.
    kept: list[int] = field(default_factory=list)  # Of a store: how many of each span's keys.
    filling: dict[int, CachedBlock] = field(default_factory=dict)  # Of a store, by place.
    reading: set[Read] = field(default_factory=set)  # Of a load.
    failure: str | None = None

    def may_use_store(self, span: Span) -> bool:
        return self.peer.reach(span.reach) is Reach.ANY

    def blocks_by_span(self) -> Iterator[tuple[Span, list[CachedBlock]]]:
        start = 0
        for span, count in zip(self.spans, self.kept, strict=True):
            yield span, (self.blocks or [])[start : (start := start + count)]

    def blocks_by_place(self) -> Sequence[CachedBlock | None]:
        """None for a key that it didn't keep."""
        if self.blocks and len(self.blocks) == sum(len(span.keys) for span in self.spans):
            return self.blocks
        places: list[CachedBlock | None] = []
        for span, blocks in self.blocks_by_span():
            places += blocks + [None] * (len(span.keys) - len(blocks))
        return places

    def wants_read(self) -> bool:
        return self.is_waiting and self.may_use_store(self.spans[0])

    def read_ended(self, read: Read, outcome: Outcome) -> None:
        self.reading.discard(read)
        self.failure = self.failure or _FAILURES.get(outcome)
        if self.failure or not self.reading:
            self.wake(self)


class Leases:
    def __init__(
        self, ram: RamTier, store: Stores, admission: Admission, reads: Reads, context: Context
    ) -> None:
        self.held: dict[tuple[Peer, int], Lease] = {}
        self.waiting: dict[Lease, None] = {}
        self.orphans: list[Lease] = []
        self.banned: dict[int, None] = {}  # The tags of erased requests, which store no more.
        self._ram, self._store, self._admission, self._reads = ram, store, admission, reads
        self._clock, self._stats = context.clock, context.stats
        self._due: dict[Lease, None] = {}
        self._awaiting_memory: dict[Lease, None] = {}
        self._awaiting_stores: dict[Lease, None] = {}
        self._awaiting_share: dict[Lease, None] = {}  # They hold up no other tenant.
        # Loads, then stores. The ranks that ask for the same blocks stand in one place.
        self._awaiting_room: tuple[dict[bytes, list[Lease]], ...] = ({}, {})
        self._releases_seen = 0

    @property
    def short_of_room(self) -> bool:
        return any(self._awaiting_room)

    @property
    def wants_slots(self) -> bool:
        return self.short_of_room or bool(self._awaiting_share)

    @property
    def is_reading(self) -> bool:
        return any(lease.reading for lease in self.waiting)

    def request(self, peer: Peer, id: int, request: Reserve | Fetch) -> None:
        if peer.pool is None or peer.shard is None or not id or (peer, id) in self.held:
            raise ProtocolError("a lease needs an attached worker and an id of its own")
        if isinstance(request, Reserve):
            spans = [span for span in request.spans if span.keys]
        elif len(set(request.keys)) != len(request.keys):
            raise ProtocolError("a load names a key twice")
        else:
            spans = [Span(request.keys, request.reach, 0, 0, b"")]
        if sum(len(span.keys) for span in spans) > MAX_KEYS:
            raise ProtocolError(f"a lease names over {MAX_KEYS} keys")
        for span in spans:  # No later change of the settings widens it again.
            span.reach = peer.reach(span.reach)
        now, is_reserve = self._clock(), isinstance(request, Reserve)
        self.held[peer, id] = lease = Lease(
            peer, id, is_reserve, spans, peer.pool, peer.shard, now, now + WAIT_SECONDS, self._wake
        )
        self.waiting[lease] = self._due[lease] = None
        if len(self.waiting) > MAX_WAITING:
            self._refuse(lease, "too much is waiting")

    def release(self, peer: Peer, id: int, filled: bool, lost: Iterable[int] = ()) -> None:
        if (lease := self.held.pop((peer, id), None)) is None:
            return
        if lease.is_waiting:
            self._count_skipped(lease, "late")
            self._stop_waiting(lease)
            peer.reply(id, Refused("it was called off"))
            self._end(lease)
            return
        unfilled = {lease.filling.get(place) for place in (lost if filled else lease.filling)}
        if (keys := [block.key for block in unfilled if block]) and lease.shard == 0:
            self._stats.note_skip("ram", "late", lease.pool.layout.namespace, keys)
        if filled and lease.is_reserve:
            self._commit(lease, unfilled)
        self._end(lease)

    def disconnect(self, peer: Peer) -> None:
        for key in [key for key in self.held if key[0] is peer]:
            lease = self.held.pop(key)
            self._stop_waiting(lease)
            lease.deadline = self._clock() + GRACE_SECONDS
            self.orphans.append(lease)

    def ban(self, tags: Iterable[int]) -> None:
        self.banned |= dict.fromkeys(tags)
        for tag in list(itertools.islice(self.banned, max(len(self.banned) - MAX_BANNED, 0))):
            del self.banned[tag]

    def storing_blocks(self) -> int:
        """Blocks that are bound for the disk, but still on their way into RAM."""
        stores = (lease for lease in self.held.values() if lease.is_reserve)
        spans = (s for lease in stores for s in lease.spans if lease.may_use_store(s))
        return sum(len(span.keys) for span in spans if span.cause in (Cause.IN_USE, Cause.WRITE))

    def _commit(self, lease: Lease, unfilled: set[CachedBlock | None]) -> None:
        bit = 1 << lease.shard
        for block in lease.filling.values():
            if block not in unfilled:
                block.landed(bit)
        # Only the last rank finds any whole, so the rest is done once.
        whole = [block for block in lease.blocks or () if not block.missing and not block.dropped]
        if not whole:
            self._ram.renew_grace(list(lease.filling.values()))
            return
        spans = [each for each in lease.blocks_by_span() if each[0].tag not in self.banned]
        filled = set(lease.filling.values())
        self._admission.stored(lease.peer, lease.pool, spans, filled, lease.asked_at)
        self._stats.journal.note(lease.pool.layout.namespace, (block.key for block in whole))

    def _end(self, lease: Lease) -> None:
        for block in lease.filling.values():
            block.end_fill(1 << lease.shard)
        self._ram.release(lease.blocks or ())
        if lease.filling:
            self._wake_all(self._awaiting_stores)

    def _count_skipped(self, lease: Lease, cause: str) -> None:
        if lease.is_reserve and lease.shard == 0:
            keys = [key for span in lease.spans for key in span.keys]
            self._stats.note_skip("ram", cause, lease.pool.layout.namespace, keys)

    def _stop_waiting(self, lease: Lease) -> None:
        lease.is_waiting = False
        self.waiting.pop(lease, None)
        self._awaiting_share.pop(lease, None)
        if lease.blocks is None:  # It may have stood first in line.
            self._releases_seen = -1

    def _refuse(self, lease: Lease, reason: str, cause: str | None = "no_room") -> None:
        if cause:
            self._count_skipped(lease, cause)
        self._stop_waiting(lease)
        del self.held[lease.peer, lease.id]
        self._end(lease)
        lease.peer.reply(lease.id, Refused(reason))

    def _wake(self, lease: Lease) -> None:
        self._due[lease] = None

    def _wake_all(self, leases: dict[Lease, None]) -> None:
        self._due |= leases
        leases.clear()

    def memory_is_ready(self) -> None:
        self._wake_all(self._awaiting_memory)

    def tick(self) -> None:
        """Deadlines, and whatever has changed with no event: settings, limits, the disk."""
        now = self._clock()
        # A store lands only after its step, so room may be a long step away.
        mid_step = self.wants_slots and any(lease.filling for lease in self.held.values())
        for lease in list(self.waiting):
            if mid_step and lease.is_reserve:
                lease.deadline = min(now, lease.asked_at + STEP_SECONDS) + WAIT_SECONDS
            if lease.reading:  # The store keeps the deadline of a read.
                lease.deadline = now + WAIT_SECONDS
            if lease.deadline <= now:
                self._refuse(lease, "it waited too long")
        for line in self._awaiting_room:
            line.clear()
        self._due = dict.fromkeys(sorted(self.waiting, key=lambda lease: lease.is_reserve))

    def advance(self) -> None:
        """Serves what can be served: loads before stores, and each in order of arrival."""
        while self.orphans and self.orphans[0].deadline <= self._clock():
            self._end(self.orphans.pop(0))
        if self.wants_slots and self._releases_seen != self._ram.releases:
            self._wake_all(self._awaiting_share)
            self._move_lines_up()
            self._releases_seen = self._ram.releases
        while self._due:
            due, self._due = self._due, {}
            for lease in due:
                if not self._serve(lease, may_make_room=not self._is_behind_others(lease)):
                    line = self._awaiting_room[lease.is_reserve]
                    line.setdefault(lease.spans[0].keys[0], []).append(lease)

    def _is_behind_others(self, lease: Lease) -> bool:
        return self.short_of_room if lease.is_reserve else bool(self._awaiting_room[0])

    def _move_lines_up(self) -> None:
        for line in self._awaiting_room:
            while line:
                key, leases = next(iter(line.items()))
                leases[:] = [x for x in leases if not self._serve(x, may_make_room=True)]
                if leases:
                    return
                del line[key]

    def _serve(self, lease: Lease, may_make_room: bool) -> bool:
        """False if it has to wait for room."""
        if not lease.is_waiting:
            return True
        self._awaiting_share.pop(lease, None)
        if lease.peer.policy.mode == "off":
            self._refuse(lease, "the cache is off", cause=None)
        elif lease.is_reserve:
            self._serve_store(lease, may_make_room)
        else:
            self._serve_load(lease, may_make_room)
        return not lease.is_waiting or lease.blocks is not None or lease in self._awaiting_share

    def _take_slots(
        self, lease: Lease, keys: list[bytes], salts: Iterable[Salts], may_make_room: bool
    ) -> None:
        """Leases a block for each key, all or none, so that no two leases wait on each other."""
        pool = lease.pool
        present = pool.held(keys)
        absent = len(keys) - len(present)
        if absent * pool.block_bytes > self._ram.capacity:
            self._refuse(lease, "it is larger than the RAM tier")
        elif not absent:
            self._ram.lease(present)
            lease.blocks = present
        elif may_make_room:
            self._ram.lease(present)
            salts = list(salts)
            if not self._make_shares(pool, salts, present):
                self._awaiting_share[lease] = None
            elif self._ram.make_room(pool, absent):
                self._ram.add(pool, salts)
                lease.blocks = pool.held(keys)
                self._ram.lease(lease.blocks)
            self._ram.release(present)

    def _make_shares(
        self, pool: NamespacePool, salts: list[Salts], present: list[CachedBlock]
    ) -> bool:
        if not self._ram.caps_tenants:
            return True
        kept, size = self._ram.kept.keys.get(pool.layout.namespace, ()), pool.block_bytes
        # By key, since the prompts of one lease may share blocks.
        new = {key: s for own in salts for key, s in own.items() if key not in pool.blocks}
        held = Counter({x.key: x.salt for x in present if x.key not in kept}.values())
        counts = Counter(new.values())
        return all(self._ram.make_share(s, n * size, held[s] * size) for s, n in counts.items())

    def _has_memory(self, lease: Lease) -> bool:
        """Workers get a segment only once the keeper has faulted it in, and so paid for it."""
        if all(block.segment.faulted_in for block in lease.blocks or ()):
            return True
        self._awaiting_memory[lease] = None
        return False

    def _serve_store(self, lease: Lease, may_make_room: bool) -> None:
        if lease.blocks is None:
            if not may_make_room and any(span.cause for span in lease.spans):
                return  # What it would push out is known only when its turn comes.
            kept = self._keys_that_fit(lease)
            if not (keys := list(itertools.chain.from_iterable(kept))):
                own = (s.cause is Cause.IN_USE and s.tag not in self.banned for s in lease.spans)
                counts = self._ram.limit and all(own)
                self._refuse(lease, "it doesn't fit", "too_long" if counts else None)
                return
            lease.kept = list(map(len, kept))
            salts = map(dict.fromkeys, kept, (span.salt for span in lease.spans))
            self._take_slots(lease, keys, salts, may_make_room)
        if lease.blocks is None or not self._has_memory(lease):
            return
        bit, grant = 1 << lease.shard, Granted([], [])
        for place, block in enumerate(lease.blocks_by_place()):
            if block is not None and block.lacks(bit):
                block.begin_fill(bit)
                lease.filling[place] = block
                grant.segments.append(block.segment.id)
                grant.indexes.append(block.index)
            else:
                grant.segments.append(0)
                grant.indexes.append(-1)
        self._grant(lease, grant)

    def _keys_that_fit(self, lease: Lease) -> list[list[bytes]]:
        """Past what its tenant may hold, a prompt's tail would push out its own head."""
        fits = self._ram.tenant_limit // lease.pool.block_bytes
        kept, admitted = [], self._admission.admit(lease.peer, lease.pool, lease.spans)
        for span, is_admitted in zip(lease.spans, admitted, strict=True):
            is_saved = span.cause in (Cause.IN_USE, Cause.WRITE) and lease.may_use_store(span)
            head = 0 if span.cause is Cause.SPILL else span.position  # The pool has that one's.
            room = None if is_saved and self._store.takes_writes else max(fits - head, 0)
            kept.append(span.keys[:room] if is_admitted and span.tag not in self.banned else [])
        return kept

    def _serve_load(self, lease: Lease, may_make_room: bool) -> None:
        if lease.failure:
            self._refuse(lease, lease.failure)
            return
        if lease.reading:
            return
        (span,), pool, bit = lease.spans, lease.pool, 1 << lease.shard
        extents: dict[bytes, Extent] = {}
        held = lease.blocks or pool.blocks.get_all(span.keys)
        if lease.may_use_store(span) and not all(x and not x.missing & bit for x in held):
            found = self._store.contains(pool.layout.namespace, span.keys, readable=True)
            extents = {key: x for key, x in zip(span.keys, found, strict=True) if x}
        for key, block in zip(span.keys, held, strict=True):
            if key not in extents and (block is None or block.lacks(bit)):
                self._refuse(lease, "the copy is gone")
                return
        if lease.blocks is None:
            self._take_slots(lease, span.keys, salts_of(extents), may_make_room)
        if (blocks := lease.blocks) is None or not self._has_memory(lease):
            return
        if not (absent := [block for block in blocks if block.missing & bit]):
            if lease.may_use_store(span):
                self._note_first_use(pool, blocks)
            self._grant(lease, Granted([x.segment.id for x in blocks], [x.index for x in blocks]))
            return
        self._reads.start(extents, absent, bit)
        lease.reading = self._reads.of(absent, bit)
        for read in lease.reading:
            read.waiters.append(lease)
        if not lease.reading:
            self._awaiting_stores[lease] = None

    def _note_first_use(self, pool: NamespacePool, blocks: list[CachedBlock]) -> None:
        if ahead := [block for block in blocks if block.is_ahead]:
            self._store.was_read(pool.layout.namespace, [block.key for block in ahead])
            for block in ahead:
                block.set_ahead(False)

    def _grant(self, lease: Lease, grant: Granted) -> None:
        self._stop_waiting(lease)
        lease.peer.reply(lease.id, grant)
