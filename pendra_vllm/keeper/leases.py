"""Lends slots to workers. A leased slot is never reused, moved or given back."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from ..rules.privacy import may_use_disk
from ..tiers.context import Tally
from ..tiers.disk import DiskTier
from ..tiers.folder import Run
from ..tiers.ram import RamTier
from ..tiers.saver import Saver
from ..tiers.shelf import Copy, Shelf
from .peer import Peer
from .protocol import DAMAGED, Fetch, Granted, ProtocolError, Refused, Reserve

WAIT_SECONDS = 8.0  # For room, or for the drive.
STEP_SECONDS = 60.0  # The longest step that a store waits out.
MAX_WAITING = 4096
AFTERLIFE_SECONDS = 2.0  # A dead worker's copies may land until its GPU is torn down.


@dataclass(eq=False)
class Lease:
    peer: Peer
    id: int
    request: Reserve | Fetch
    shelf: Shelf
    shard: int
    asked_at: float
    deadline: float
    copies: list[Copy] | None = None  # None while it waits for room.
    filling: list[Copy] = field(default_factory=list)  # Of a store.
    reading: list[tuple[DiskTier, Run]] = field(default_factory=list)  # Of a load.
    damaged: bool = False

    @property
    def uses_disk(self) -> bool:
        return may_use_disk(self.peer.policy, self.request.private)


class Leases:
    def __init__(
        self, ram: RamTier, saver: Saver, clock: Callable[[], float], tally: Tally
    ) -> None:
        self.held: dict[tuple[Peer, int], Lease] = {}
        self.waiting: dict[Lease, None] = {}
        self.orphans: list[Lease] = []
        self.short_of_room = False
        self._ram = ram
        self._saver = saver
        self._clock = clock
        self._tally = tally

    def request(self, peer: Peer, id: int, request: Reserve | Fetch) -> None:
        if peer.shelf is None or peer.shard is None or not id or (peer, id) in self.held:
            raise ProtocolError("a lease needs an attached worker and an id of its own")
        if len(set(request.keys)) != len(request.keys):
            raise ProtocolError("a lease names a key twice")
        request.private = not may_use_disk(peer.policy, request.private)  # No switch undoes that.
        now = self._clock()
        lease = Lease(peer, id, request, peer.shelf, peer.shard, now, now + WAIT_SECONDS)
        self.held[peer, id] = lease
        self.waiting[lease] = None
        if len(self.waiting) > MAX_WAITING:
            self._refuse(lease, "too much is waiting")

    def release(self, peer: Peer, id: int, filled: bool) -> None:
        if (lease := self.held.pop((peer, id), None)) is None:
            return
        if lease in self.waiting:
            self._count_skipped(lease, "late")
            del self.waiting[lease]
            peer.reply(id, Refused("it was called off"))
        elif lease.filling and not filled and lease.shard == 0:
            self._tally.skipped_stores["ram"]["late"] += len(lease.filling)
        self._end(lease, filled)

    def disconnect(self, peer: Peer) -> None:
        for key in [key for key in self.held if key[0] is peer]:
            lease = self.held.pop(key)
            self.waiting.pop(lease, None)
            lease.deadline = self._clock() + AFTERLIFE_SECONDS
            self.orphans.append(lease)

    def storing_blocks(self) -> int:
        """Blocks that are bound for the disk, but still on their way into RAM."""
        stores = (lease for lease in self.held.values() if isinstance(lease.request, Reserve))
        return sum(len(lease.request.keys) for lease in stores if lease.uses_disk)

    def _end(self, lease: Lease, filled: bool) -> None:
        bit = 1 << lease.shard
        for copy in lease.filling:
            copy.filling &= ~bit
            if filled:
                copy.missing &= ~bit
        if lease.copies and isinstance(request := lease.request, Reserve):
            if filled and lease.uses_disk:
                for copy in lease.copies:
                    copy.savable = True
                self._saver.offer(lease.copies, request.chain, request.position, reused=False)
            self._ram.touch(lease.shelf.held(request.keys))
            self._tally.journal.note(lease.shelf.layout.namespace, request.keys)
        self._ram.release(lease.copies or ())

    def _count_skipped(self, lease: Lease, cause: str) -> None:
        if isinstance(lease.request, Reserve) and lease.shard == 0:
            self._tally.skipped_stores["ram"][cause] += len(lease.request.keys)

    def _refuse(self, lease: Lease, reason: str, cause: str | None = "no_room") -> None:
        if cause:
            self._count_skipped(lease, cause)
        del self.waiting[lease], self.held[lease.peer, lease.id]
        self._end(lease, filled=False)
        lease.peer.reply(lease.id, Refused(reason))

    def advance(self) -> None:
        """Serves what can be served: loads before stores, and each in order of arrival."""
        now = self._clock()
        while self.orphans and self.orphans[0].deadline <= now:
            self._end(self.orphans.pop(0), filled=False)
        # A worker ends its stores only between steps, so room may be a long step away.
        mid_step = self.short_of_room and any(lease.filling for lease in self.held.values())
        self.short_of_room = False
        for lease in sorted(self.waiting, key=lambda lease: isinstance(lease.request, Reserve)):
            if mid_step and isinstance(lease.request, Reserve):
                lease.deadline = min(now, lease.asked_at + STEP_SECONDS) + WAIT_SECONDS
            if lease.peer.policy.mode == "off":
                self._refuse(lease, "the cache is off", cause=None)
            elif lease.deadline <= now:
                self._give_up_reads(lease)
                self._refuse(lease, "it waited too long")
            elif isinstance(lease.request, Reserve):
                self._serve_store(lease, lease.request)
            else:
                self._serve_load(lease)

    def _give_up_reads(self, lease: Lease) -> None:
        if lease.reading:
            lease.reading[0][0].note_error("stalled", TimeoutError("a read took too long"))
            for disk, run in lease.reading:
                disk.overdue.add(run)
            self.drop_unread(lease.copies or ())

    def drop_unread(self, copies: Iterable[Copy]) -> None:
        """So that their keys can be stored afresh. A slot stays leased while a read may land."""
        self._ram.evict((copy for copy in copies if copy.missing and not copy.dropped), "damaged")

    def _take_slots(self, lease: Lease, salt_of: Callable[[bytes], bytes]) -> list[Copy] | None:
        """Leases a copy for each key, all or none, so that no two leases wait on each other."""
        shelf, keys = lease.shelf, lease.request.keys
        present = shelf.held(keys)
        absent = len(keys) - len(present)
        if absent * shelf.block_bytes > self._ram.capacity:
            self._refuse(lease, "it is larger than the RAM tier")
            return None
        if absent and self.short_of_room:
            return None
        self._ram.lease(present)
        if absent and not self._ram.make_room(shelf, absent):
            self._ram.release(present)
            self.short_of_room = True
            return None
        if absent:
            if lease.uses_disk and (disk := self._saver.disk):
                keys = disk.shared_keys(shelf.layout.namespace, keys)
            salts = {key: salt_of(key) for key in keys if key not in shelf.copies}
            self._ram.lease(self._ram.add(shelf, salts))
            present = [shelf.copies[key] for key in keys]
        lease.copies = present
        return present

    def _serve_store(self, lease: Lease, request: Reserve) -> None:
        disk = self._saver.disk if lease.uses_disk else None
        if disk is None or not disk.limit:
            # Past the tier's size, a prompt's tail would push out its own head.
            fits = self._ram.limit // lease.shelf.block_bytes - request.position
            if fits <= 0:
                self._refuse(lease, "it doesn't fit", "too_long" if self._ram.limit else None)
                return
            del request.keys[fits:]
        if (copies := self._take_slots(lease, lambda _: request.salt)) is None:
            return
        bit, indexes = 1 << lease.shard, []
        for copy in copies:
            wanted = copy.missing & ~copy.filling & bit
            indexes.append(copy.index if wanted else -1)
            if wanted:
                copy.filling |= bit
                lease.filling.append(copy)
        self._grant(lease, copies, indexes)

    def _serve_load(self, lease: Lease) -> None:
        disk = self._saver.disk if lease.uses_disk else None
        bit, keys = 1 << lease.shard, lease.request.keys
        runs = disk.readable(lease.shelf.layout.namespace, keys) if disk else {}
        if lease.damaged:
            self._refuse(lease, DAMAGED)
            return
        if lease.reading:
            return
        for key, copy in zip(keys, lease.copies or map(lease.shelf.copies.get, keys), strict=True):
            if (copy is None or copy.missing & ~copy.filling & bit) and key not in runs:
                self._refuse(lease, "the copy is gone")
                return
        copies = lease.copies or self._take_slots(lease, lambda key: runs[key].header.salt)
        if copies is None:
            return
        if not (absent := [copy for copy in copies if copy.missing & bit]):
            self._grant(lease, copies, [copy.index for copy in copies])
        elif disk is not None and not any(copy.segment.soon_faulted_in for copy in absent):
            for run, first, span in _spans([c for c in absent if not c.filling & bit], runs):
                self._ram.lease(span)  # The read may outlast the lease that asked for it.
                for copy in span:
                    copy.filling |= bit
                lease.reading.append((disk, run))
                lease.deadline = self._clock() + WAIT_SECONDS  # The drive gets its full time.
                slots = [copy.view(lease.shard) for copy in span]
                then = partial(self._read, lease, (disk, run), span)
                disk.read(run, lease.shard, first, slots, lambda: lease in self.waiting, then)

    def _read(
        self, lease: Lease, source: tuple[DiskTier, Run], span: list[Copy], verified: bool | None
    ) -> None:
        bit = 1 << lease.shard
        for copy in span:
            copy.filling &= ~bit
            if verified:
                copy.missing &= ~bit
                copy.savable = True
        self._tally.journal.note(lease.shelf.layout.namespace, (copy.key for copy in span))
        lease.reading.remove(source)
        lease.damaged |= verified is False
        self._ram.release(span)

    def _grant(self, lease: Lease, copies: list[Copy], indexes: list[int]) -> None:
        del self.waiting[lease]
        lease.peer.reply(lease.id, Granted([copy.segment.id for copy in copies], indexes))


def _spans(copies: list[Copy], runs: dict[bytes, Run]) -> Iterator[tuple[Run, int, list[Copy]]]:
    """Stretches that lie side by side in one file: the run, its first block, and the copies."""
    start = 0
    while start < len(copies):
        run = runs[copies[start].key]
        first = run.header.keys.index(copies[start].key)
        end = start
        for key in run.header.keys[first:]:
            if end == len(copies) or copies[end].key != key:
                break
            end += 1
        yield run, first, copies[start:end]
        start = end
