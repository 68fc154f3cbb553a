"""One namespace's copies in RAM, and the slots that they stand in."""

import itertools
from collections.abc import Sequence

import msgspec

from ..rules.budgets import Intake
from ..rules.keys import Layout
from .eviction import History
from .keymap import KeyMap
from .ranking import Batch
from .segment import Node, Segment


class Copy(msgspec.Struct, eq=False, gc=False):
    """One block, in the same slot of every shard. Small: there may be millions."""

    key: bytes
    shelf: "Shelf"
    segment: Segment
    index: int
    salt: bytes
    missing: int  # A bit for each shard that isn't there yet.
    filling: int = 0  # A bit for each shard on its way.
    leases: int = 0
    public: bool = False  # A request with no private marker has used it.
    savable: bool = False
    lapsed: bool = False  # Its disk copy expired, and only real work saves it again.
    batch: "Batch[Copy] | None" = None  # Its place in the order of use.

    @property
    def dropped(self) -> bool:
        """Out of the index; the slot goes with the last lease."""
        return self.batch is None

    def view(self, shard: int) -> memoryview:
        return self.segment.slot(shard, self.index)


class Shelf:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.block_bytes = layout.block_bytes
        self.all_shards = (1 << len(layout.slot_bytes)) - 1
        self.nodes: dict[int, Node] = {}  # By shard.
        self.intake = Intake()
        self.copies = KeyMap[Copy]()
        self.owners: dict[Segment, list[Copy | None]] = {}
        self.history = History(0)
        self.free_slots = 0
        self.wanted_at = float("-inf")
        self._roomy: dict[Segment, None] = {}

    def held(self, keys: Sequence[bytes]) -> list[Copy]:
        return self.copies.held(keys)

    def add_segment(self, segment: Segment) -> None:
        self.owners[segment] = [None] * segment.slots
        self._roomy[segment] = None
        self.free_slots += segment.slots

    def place(self, key: bytes, salt: bytes) -> Copy:
        segment, index = self._take_slot()
        self.intake.slots += 1
        copy = Copy(key, self, segment, index, salt, self.all_shards)
        self.copies[key] = self.owners[segment][index] = copy
        return copy

    def _take_slot(self) -> tuple[Segment, int]:
        segment = next(iter(self._roomy))
        index = segment.free.pop()
        if not segment.free:
            del self._roomy[segment]
        self.free_slots -= 1
        return segment, index

    def vacate(self, copy: Copy) -> None:
        self.owners[copy.segment][copy.index] = None
        copy.segment.free.append(copy.index)
        self._roomy[copy.segment] = None
        self.free_slots += 1

    def spare_segment(self) -> Segment | None:
        """The emptiest segment whose copies fit elsewhere. Leased slots can't move."""
        candidates = (s for s in self.owners if not s.leases and s.slots <= self.free_slots)
        return min(candidates, key=lambda s: s.slots - len(s.free), default=None)

    def copies_in(self, segment: Segment, most: int) -> list[Copy]:
        return list(itertools.islice(filter(None, self.owners[segment]), most))

    def move_out(self, segment: Segment, copies: list[Copy]) -> None:
        """Of a spare segment. New copies then go there last, so that it stays the emptiest."""
        for copy in copies:
            self._roomy.pop(segment, None)
            target, index = self._take_slot()
            for shard in range(len(segment.slot_bytes)):
                target.slot(shard, index)[:] = copy.view(shard)
            self.vacate(copy)
            copy.segment, copy.index = target, index
            self.owners[target][index] = copy

    def remove_segment(self, segment: Segment) -> None:
        """It must be empty."""
        del self._roomy[segment], self.owners[segment]
        self.free_slots -= segment.slots
