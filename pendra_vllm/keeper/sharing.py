"""Hands segments to the workers that use them, and takes them back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ..tiers.context import Jobs
from ..tiers.segment import Segment
from ..tiers.shelf import Shelf
from .peer import Peer
from .protocol import Map, Unmap

UNPIN_SECONDS = 2.0


@dataclass
class _Leaving:
    segment: Segment
    size: int
    pinned_by: set[Peer]
    due_at: float


class Sharing:
    def __init__(self, peers: dict[Peer, None], clock: Callable[[], float], jobs: Jobs) -> None:
        self.leaving: dict[int, _Leaving] = {}
        self.on_ready: Callable[[], None] = lambda: None
        self._peers = peers
        self._clock = clock
        self._jobs = jobs

    def workers_of(self, shelf: Shelf) -> Iterator[Peer]:
        return (peer for peer in self._peers if peer.shelf is shelf and peer.shard is not None)

    def share(self, peer: Peer, segment: Segment) -> None:
        """Not before its pages are there: whoever touches one first is charged for it."""
        if (shard := peer.shard) is not None and segment.faulted_in:
            message = Map(segment.id, segment.slots, segment.slot_bytes[shard])
            peer.send(0, message, segment.fds[shard])

    def segment_added(self, shelf: Shelf, segment: Segment) -> None:
        def piece_ended(_: object) -> None:
            pieces.pop()
            if pieces:
                return
            segment.faulted_in = True
            if segment.closed:
                self._punch(segment)
                return
            for peer in self.workers_of(shelf):
                self.share(peer, segment)
            self.on_ready()

        pieces = segment.pieces()
        for piece in pieces:
            self._jobs.run("memory", partial(segment.fault_in, *piece), piece_ended)

    def segment_removed(self, shelf: Shelf, segment: Segment) -> None:
        workers = list(self.workers_of(shelf)) if segment.faulted_in else []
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
