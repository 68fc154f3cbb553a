"""Lends slots to workers, on the keeper's loop. A leased slot is never reused, moved or given back.

A lease that must wait is looked at again when what it waits for happens, and at each tick.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..rules.privacy import may_use_disk
from ..tiers.context import Tally
from ..tiers.disk import DiskTier, Outcome
from ..tiers.folder import Run
from ..tiers.ram import RamTier
from ..tiers.saver import Saver
from ..tiers.shelf import Copy, Shelf
from .peer import Peer
from .protocol import DAMAGED, MAX_KEYS, Fetch, Granted, ProtocolError, Refused, Reserve, Span
from .reads import Read, Reads

WAIT_SECONDS = 8.0  # For room, or for the drive.
STEP_SECONDS = 60.0  # The longest step that a store waits out.
MAX_WAITING = 4096
MAX_BANNED = 2**18
_FAILURES = {Outcome.LOST: DAMAGED, Outcome.UNAVAILABLE: "a saved copy can't be read just now"}
AFTERLIFE_SECONDS = 2.0  # A dead worker's copies may land until its GPU is torn down.
Salts = dict[bytes, bytes]  # By key, in the order of one prompt.


@dataclass(eq=False)
class Lease:
    peer: Peer
    id: int
    is_store: bool
    spans: list[Span]  # A load has one.
    shelf: Shelf
    shard: int
    asked_at: float
    deadline: float
    wake: Callable[["Lease"], None]
    is_waiting: bool = True
    copies: list[Copy] | None = None  # For the keys that it keeps. None while it waits for room.
    kept: list[int] = field(default_factory=list)  # Of a store: how many of each span's keys.
    filling: dict[int, Copy] = field(default_factory=dict)  # Of a store, by place in its request.
    reading: set[Read] = field(default_factory=set)  # Of a load.
    failure: str | None = None

    def uses_disk(self, span: Span) -> bool:
        return may_use_disk(self.peer.policy, span.private)

    def copies_by_span(self) -> Iterator[tuple[Span, list[Copy]]]:
        start = 0
        for span, count in zip(self.spans, self.kept, strict=True):
            yield span, (self.copies or [])[start : (start := start + count)]

    def copies_by_place(self) -> Sequence[Copy | None]:
        """None for a key that it didn't keep."""
        if self.copies and len(self.copies) == sum(len(span.keys) for span in self.spans):
            return self.copies
        places: list[Copy | None] = []
        for span, copies in self.copies_by_span():
            places += copies + [None] * (len(span.keys) - len(copies))
        return places

    def wants_read(self) -> bool:
        return self.is_waiting and self.uses_disk(self.spans[0])

    def read_ended(self, read: Read, outcome: Outcome) -> None:
        self.reading.discard(read)
        self.failure = self.failure or _FAILURES.get(outcome)
        if self.failure or not self.reading:
            self.wake(self)


class Leases:
    def __init__(
        self, ram: RamTier, saver: Saver, clock: Callable[[], float], tally: Tally
    ) -> None:
        self.held: dict[tuple[Peer, int], Lease] = {}
        self.waiting: dict[Lease, None] = {}
        self.orphans: list[Lease] = []
        self.banned: dict[int, None] = {}  # The chains of erased requests, which store no more.
        self._ram = ram
        self._saver = saver
        self._clock = clock
        self._tally = tally
        self._reads = Reads(ram, tally)
        self._due: dict[Lease, None] = {}
        self._awaiting_memory: dict[Lease, None] = {}
        self._awaiting_stores: dict[Lease, None] = {}
        # Loads, then stores. The ranks that ask for the same blocks stand in one place.
        self._awaiting_room: tuple[dict[bytes, list[Lease]], ...] = ({}, {})
        self._releases_seen = 0

    @property
    def short_of_room(self) -> bool:
        return any(self._awaiting_room)

    def request(self, peer: Peer, id: int, request: Reserve | Fetch) -> None:
        if peer.shelf is None or peer.shard is None or not id or (peer, id) in self.held:
            raise ProtocolError("a lease needs an attached worker and an id of its own")
        if isinstance(request, Reserve):
            spans = [span for span in request.spans if span.keys]
        elif len(set(request.keys)) != len(request.keys):
            raise ProtocolError("a load names a key twice")
        else:
            spans = [Span(request.keys, request.private, 0, 0, b"")]
        if sum(len(span.keys) for span in spans) > MAX_KEYS:
            raise ProtocolError(f"a lease names over {MAX_KEYS} keys")
        if not may_use_disk(peer.policy, False):  # No later switch undoes that.
            for span in spans:
                span.private = True
        now, is_store = self._clock(), isinstance(request, Reserve)
        self.held[peer, id] = lease = Lease(
            peer, id, is_store, spans, peer.shelf, peer.shard, now, now + WAIT_SECONDS, self._wake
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
        if (count := len(unfilled - {None})) and lease.shard == 0:
            self._tally.skipped_stores["ram"]["late"] += count
        if filled and lease.is_store:
            self._commit(lease, unfilled)
        self._end(lease)

    def disconnect(self, peer: Peer) -> None:
        for key in [key for key in self.held if key[0] is peer]:
            lease = self.held.pop(key)
            self._stop_waiting(lease)
            lease.deadline = self._clock() + AFTERLIFE_SECONDS
            self.orphans.append(lease)

    def ban(self, chains: Iterable[int]) -> None:
        self.banned |= dict.fromkeys(chains)
        for chain in list(itertools.islice(self.banned, max(len(self.banned) - MAX_BANNED, 0))):
            del self.banned[chain]

    def storing_blocks(self) -> int:
        """Blocks that are bound for the disk, but still on their way into RAM."""
        stores = (lease for lease in self.held.values() if lease.is_store)
        return sum(len(s.keys) for lease in stores for s in lease.spans if lease.uses_disk(s))

    def _commit(self, lease: Lease, unfilled: set[Copy | None]) -> None:
        bit = 1 << lease.shard
        for copy in lease.filling.values():
            if copy not in unfilled:
                copy.missing &= ~bit
        # Only the last rank finds any whole, so the rest is done once.
        whole = [copy for copy in lease.copies or () if not copy.missing and not copy.dropped]
        if not whole:
            self._ram.renew_grace(list(lease.filling.values()))
            return
        for span, copies in lease.copies_by_span():
            if lease.uses_disk(span) and span.chain not in self.banned:
                for copy in copies:
                    copy.savable = True
                self._saver.offer(copies, span.chain, span.position, reused=False)
        self._ram.touch([copy for copy in lease.copies or () if not copy.dropped])
        self._tally.journal.note(lease.shelf.layout.namespace, (copy.key for copy in whole))

    def _end(self, lease: Lease) -> None:
        for copy in lease.filling.values():
            copy.filling &= ~(1 << lease.shard)
        self._ram.release(lease.copies or ())
        if lease.filling:
            self._wake_all(self._awaiting_stores)

    def _count_skipped(self, lease: Lease, cause: str) -> None:
        if lease.is_store and lease.shard == 0:
            self._tally.skipped_stores["ram"][cause] += sum(len(s.keys) for s in lease.spans)

    def _stop_waiting(self, lease: Lease) -> None:
        lease.is_waiting = False
        self.waiting.pop(lease, None)
        if lease.copies is None:  # It may have stood first in line.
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
        mid_step = self.short_of_room and any(lease.filling for lease in self.held.values())
        for lease in list(self.waiting):
            if mid_step and lease.is_store:
                lease.deadline = min(now, lease.asked_at + STEP_SECONDS) + WAIT_SECONDS
            if lease.deadline <= now:
                self._give_up_reads(lease)
                self._refuse(lease, "it waited too long")
        for line in self._awaiting_room:
            line.clear()
        self._due = dict.fromkeys(sorted(self.waiting, key=lambda lease: lease.is_store))

    def advance(self) -> None:
        """Serves what can be served: loads before stores, and each in order of arrival."""
        while self.orphans and self.orphans[0].deadline <= self._clock():
            self._end(self.orphans.pop(0))
        if self.short_of_room and self._releases_seen != self._ram.releases:
            self._move_lines_up()
            self._releases_seen = self._ram.releases
        while self._due:
            due, self._due = self._due, {}
            for lease in due:
                if not self._serve(lease, may_make_room=not self._is_behind_others(lease)):
                    line = self._awaiting_room[lease.is_store]
                    line.setdefault(lease.spans[0].keys[0], []).append(lease)

    def _is_behind_others(self, lease: Lease) -> bool:
        return self.short_of_room if lease.is_store else bool(self._awaiting_room[0])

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
        if lease.peer.policy.mode == "off":
            self._refuse(lease, "the cache is off", cause=None)
        elif lease.is_store:
            self._serve_store(lease, may_make_room)
        else:
            self._serve_load(lease, may_make_room)
        return not lease.is_waiting or lease.copies is not None

    def _give_up_reads(self, lease: Lease) -> None:
        if reads := list(lease.reading):
            self._tally.note_disk_error("stalled", TimeoutError("a read took too long"))
            for read in reads:
                read.disk.overdue.add(read.run)
            self.drop_unread(lease.copies or ())

    def drop_unread(self, copies: Iterable[Copy]) -> None:
        """So that their keys can be stored afresh. A slot stays leased while a read may land."""
        self._ram.evict((copy for copy in copies if copy.missing and not copy.dropped), "damaged")

    def _take_slots(
        self, lease: Lease, keys: list[bytes], salts: Iterable[Salts], may_make_room: bool
    ) -> None:
        """Leases a copy for each key, all or none, so that no two leases wait on each other."""
        shelf = lease.shelf
        present = shelf.held(keys)
        absent = len(keys) - len(present)
        if absent * shelf.block_bytes > self._ram.capacity:
            self._refuse(lease, "it is larger than the RAM tier")
        elif not absent:
            self._ram.lease(present)
            lease.copies = present
        elif may_make_room:
            self._ram.lease(present)
            if self._ram.make_room(shelf, absent):
                self._ram.add(shelf, salts)
                lease.copies = shelf.held(keys)
                self._ram.lease(lease.copies)
            self._ram.release(present)

    def _disk_for(self, lease: Lease, span: Span) -> DiskTier | None:
        return self._saver.disk if lease.uses_disk(span) else None

    def _has_memory(self, lease: Lease) -> bool:
        """Workers get a segment only once the keeper has faulted it in, and so paid for it."""
        if all(copy.segment.faulted_in for copy in lease.copies or ()):
            return True
        self._awaiting_memory[lease] = None
        return False

    def _serve_store(self, lease: Lease, may_make_room: bool) -> None:
        if lease.copies is None:
            kept = self._keys_that_fit(lease)
            if not (keys := list(itertools.chain.from_iterable(kept))):
                counts = self._ram.limit and not any(s.chain in self.banned for s in lease.spans)
                self._refuse(lease, "it doesn't fit", "too_long" if counts else None)
                return
            lease.kept = list(map(len, kept))
            salts = map(dict.fromkeys, kept, (span.salt for span in lease.spans))
            self._take_slots(lease, keys, salts, may_make_room)
        if lease.copies is None or not self._has_memory(lease):
            return
        bit, grant = 1 << lease.shard, Granted([], [])
        for place, copy in enumerate(lease.copies_by_place()):
            if copy is not None and copy.missing & ~copy.filling & bit:
                copy.filling |= bit
                lease.filling[place] = copy
                grant.segments.append(copy.segment.id)
                grant.indexes.append(copy.index)
            else:
                grant.segments.append(0)
                grant.indexes.append(-1)
        self._grant(lease, grant)

    def _keys_that_fit(self, lease: Lease) -> list[list[bytes]]:
        """Past the tier's size, a prompt's tail would push out its own head."""
        fits = self._ram.limit // lease.shelf.block_bytes
        return [
            []
            if span.chain in self.banned
            else span.keys
            if span.position + len(span.keys) <= fits
            or ((disk := self._disk_for(lease, span)) and disk.limit)
            else span.keys[: max(fits - span.position, 0)]
            for span in lease.spans
        ]

    def _serve_load(self, lease: Lease, may_make_room: bool) -> None:
        if lease.failure:
            self._refuse(lease, lease.failure)
            return
        if lease.reading:
            return
        (span,), bit = lease.spans, 1 << lease.shard
        disk, keys = self._disk_for(lease, span), span.keys
        found = disk.readable(lease.shelf.layout.namespace, keys) if disk else ()
        runs = {key: run for key, run in zip(keys, found, strict=False) if run}
        for key, copy in zip(keys, lease.copies or lease.shelf.copies.get_all(keys), strict=True):
            if (copy is None or copy.missing & ~copy.filling & bit) and key not in runs:
                self._refuse(lease, "the copy is gone")
                return
        if lease.copies is None:
            self._take_slots(lease, keys, _salts_on_disk(lease, disk, runs), may_make_room)
        if (copies := lease.copies) is None or not self._has_memory(lease):
            return
        if not (absent := [copy for copy in copies if copy.missing & bit]):
            self._grant(lease, Granted([c.segment.id for c in copies], [c.index for c in copies]))
            return
        if disk is not None:
            self._reads.start(disk, runs, absent, bit)
        lease.reading = self._reads.of(absent, bit)
        for read in lease.reading:
            read.waiters.append(lease)
        if lease.reading:
            lease.deadline = self._clock() + WAIT_SECONDS  # The drive gets its full time.
        else:
            self._awaiting_stores[lease] = None

    def _grant(self, lease: Lease, grant: Granted) -> None:
        self._stop_waiting(lease)
        lease.peer.reply(lease.id, grant)


def _salts_on_disk(lease: Lease, disk: DiskTier | None, runs: dict[bytes, Run]) -> Iterator[Salts]:
    if disk is not None:
        keys = disk.shared_keys(lease.shelf.layout.namespace, lease.spans[0].keys)
        yield {key: runs[key].header.salt for key in keys if key in runs}
