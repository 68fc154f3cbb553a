"""Hands segments to the workers that use them, and takes them back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..tiers.context import Jobs
from ..tiers.segment import Segment
from ..tiers.shelf import Shelf
from .peer import Peer
from .protocol import Map, Unmap

UNMAP_SECONDS = 2.0


@dataclass
class _Leaving:
    segment: Segment
    size: int
    mapped_by: set[Peer]
    deadline: float


class Sharing:
    def __init__(self, peers: dict[Peer, None], clock: Callable[[], float], jobs: Jobs) -> None:
        self.leaving: dict[int, _Leaving] = {}
        self._peers = peers
        self._clock = clock
        self._jobs = jobs

    def workers_of(self, shelf: Shelf) -> Iterator[Peer]:
        return (peer for peer in self._peers if peer.shelf is shelf and peer.shard is not None)

    def share(self, peer: Peer, segment: Segment) -> None:
        if (shard := peer.shard) is not None:
            message = Map(segment.id, segment.slots, segment.slot_bytes[shard])
            peer.send(0, message, segment.fds[shard])

    def segment_added(self, shelf: Shelf, segment: Segment) -> None:
        def faulted_in(_: object) -> None:
            segment.faulted_in = True
            if segment.closed:
                self._punch(segment)

        self._jobs.run("memory", segment.fault_in, faulted_in)
        for peer in self.workers_of(shelf):
            self.share(peer, segment)

    def segment_removed(self, shelf: Shelf, segment: Segment) -> None:
        workers = set(self.workers_of(shelf))
        for peer in workers:
            peer.send(0, Unmap(segment.id), None)
        deadline = self._clock() + UNMAP_SECONDS
        self.leaving[segment.id] = _Leaving(segment, segment.resident_bytes(), workers, deadline)
        if segment.faulted_in:  # Otherwise a thread still uses its descriptors.
            self._punch(segment)

    def _punch(self, segment: Segment) -> None:
        self._jobs.run("memory", segment.punch, lambda _: segment.close())

    def unmapped(self, peer: Peer, segment: int) -> None:
        if leaving := self.leaving.get(segment):
            leaving.mapped_by.discard(peer)

    def leaving_bytes(self) -> int:
        """Pinned pages come free only when the workers let go. Till then they aren't pressure."""
        for id, leaving in list(self.leaving.items()):
            waiting = leaving.mapped_by & self._peers.keys() and self._clock() < leaving.deadline
            if not leaving.segment.fds and not waiting:
                del self.leaving[id]
        return sum(leaving.size for leaving in self.leaving.values())
