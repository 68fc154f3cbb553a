"""Hands segments to their workers, and takes them back. The keeper's loop owns it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ...ipc.protocol import Map, Unmap
from ...tiers.context import Context
from ...tiers.ram.pool import NamespacePool
from ...tiers.ram.segment import Segment
from .peer import Peer

UNPIN_SECONDS = 2.0


@dataclass
class _Leaving:
    segment: Segment
    size: int
    pinned_by: set[Peer]
    due_at: float


class Sharing:
    def __init__(
        self, peers: dict[Peer, None], context: Context, on_ready: Callable[[], None]
    ) -> None:
        self.leaving: dict[int, _Leaving] = {}
        self._peers, self._on_ready = peers, on_ready
        self._clock, self._jobs = context.clock, context.jobs

    def workers_of(self, pool: NamespacePool) -> Iterator[Peer]:
        return (peer for peer in self._peers if peer.pool is pool and peer.shard is not None)

    def share(self, peer: Peer, segment: Segment) -> None:
        """Not before its pages are there: whoever touches one first is charged for it."""
        if (shard := peer.shard) is not None and segment.faulted_in:
            message = Map(segment.id, segment.slots, segment.slot_bytes[shard])
            peer.send(0, message, segment.fds[shard])

    def segment_added(self, pool: NamespacePool, segment: Segment) -> None:
        def piece_ended(_: object) -> None:
            pieces.pop()
            if pieces:
                return
            segment.faulted_in = True
            if segment.closed:
                self._punch(segment)
                return
            for peer in self.workers_of(pool):
                self.share(peer, segment)
            self._on_ready()

        pieces = segment.pieces()
        for piece in pieces:
            self._jobs.run("memory", partial(segment.fault_in, *piece), piece_ended)

    def segment_removed(self, pool: NamespacePool, segment: Segment) -> None:
        workers = list(self.workers_of(pool)) if segment.faulted_in else []
        for peer in workers:
            peer.send(0, Unmap(segment.id), None)
        pinning, due_at = {peer for peer in workers if peer.pins}, self._clock() + UNPIN_SECONDS
        self.leaving[segment.id] = _Leaving(segment, segment.resident_bytes(), pinning, due_at)
        if segment.faulted_in:  # Otherwise a thread still uses its descriptors.
            self._punch(segment)

    def _punch(self, segment: Segment) -> None:
        self._jobs.run("release", segment.punch, lambda _: segment.close())

    def unmapped(self, peer: Peer, segment: int) -> None:
        if leaving := self.leaving.get(segment):
            leaving.pinned_by.discard(peer)

    def leaving_bytes(self) -> int:
        """Pinned pages come free only when the workers let go. Till then they aren't pressure."""
        for id, leaving in list(self.leaving.items()):
            if not leaving.segment.fds and not any(p in self._peers for p in leaving.pinned_by):
                del self.leaving[id]
        return sum(leaving.size for leaving in self.leaving.values())

    def overdue_bytes(self) -> int:
        """Those of them that the tier must not count on, and so may not grow into."""
        now = self._clock()
        return sum(x.size for x in self.leaving.values() if x.pinned_by and x.due_at < now)
