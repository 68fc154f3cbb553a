"""One namespace's blocks in RAM, and the slots that hold them. The keeper's loop owns it."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from ...rules.budgets import Intake
from ...rules.keys import SlotLayout
from ...rules.privacy import Reach
from ..keymap import KeyMap
from .ranking import Ranked
from .segment import Node, Segment


class CachedBlock(Ranked, eq=False, gc=False):
    """One block, in the same slot of every shard. Only its own methods change it."""

    key: bytes
    pool: "NamespacePool"
    segment: Segment
    index: int
    salt: bytes
    missing: int  # A bit for each shard that isn't there yet.
    filling: int = 0  # A bit for each shard on its way.
    leases: int = 0
    reach: Reach = Reach.PRIVATE  # The widest of any request with these very tokens.
    lapsed: bool = False  # Its disk copy expired, and only real work saves it again.
    is_ahead: bool = False  # Read ahead, and not used since: it still counts as the store's.

    @property
    def dropped(self) -> bool:
        """Out of the index; the slot goes with the last lease."""
        return self.cohort is None

    def view(self, shard: int) -> memoryview:
        return self.segment.slot(shard, self.index)

    def lacks(self, shards: int) -> int:
        """Those of them that are neither there nor on their way."""
        return self.missing & ~self.filling & shards

    def begin_fill(self, shards: int) -> None:
        self.filling |= shards

    def landed(self, shards: int) -> None:
        self.missing &= ~shards

    def end_fill(self, shards: int) -> None:
        self.filling &= ~shards

    def lease(self) -> None:
        self.leases += 1
        self.segment.leases += 1

    def release(self) -> int:
        """Returns the leases that are left."""
        self.leases -= 1
        self.segment.leases -= 1
        return self.leases

    def widen_reach(self, reach: Reach) -> None:
        if reach > self.reach:
            self.reach = reach

    def stored_for(self, reach: Reach) -> None:
        """A request has computed it, so it is RAM's own, even if it was read ahead."""
        self.is_ahead = False
        self.widen_reach(reach)

    def set_lapsed(self, lapsed: bool) -> None:
        self.lapsed = lapsed

    def set_ahead(self, is_ahead: bool) -> None:
        self.is_ahead = is_ahead

    def move_to(self, segment: Segment, index: int) -> None:
        for shard in range(len(segment.slot_bytes)):
            segment.slot(shard, index)[:] = self.view(shard)
        self.segment, self.index = segment, index


class NamespacePool:
    def __init__(self, layout: SlotLayout) -> None:
        self.layout = layout
        self.block_bytes = layout.block_bytes
        self.all_shards = (1 << len(layout.slot_bytes)) - 1
        self.nodes: dict[int, Node] = {}  # By shard.
        self.intake = Intake()
        self.blocks = KeyMap[CachedBlock]()
        self.owners: dict[Segment, list[CachedBlock | None]] = {}
        self.spans_hosts = False
        self.crossing = 1.0  # The share of later turns that another engine served, of late.
        self.free_slots = 0
        self.wanted_at = float("-inf")
        self._roomy: dict[Segment, None] = {}

    def add_names(self, names: str) -> None:
        """It keeps those that earlier engines gave its model, for `clear --model`."""
        known = dict.fromkeys(f"{names}\n{self.layout.model}".split("\n"))
        self.layout = replace(self.layout, model="\n".join(known)[:2048])

    def held(self, keys: Sequence[bytes]) -> list[CachedBlock]:
        return self.blocks.held(keys)

    def add_segment(self, segment: Segment) -> None:
        self.owners[segment] = [None] * segment.slots
        self._roomy[segment] = None
        self.free_slots += segment.slots

    def place(self, key: bytes, salt: bytes) -> CachedBlock:
        segment, index = self._take_slot()
        self.intake.slots += 1
        block = CachedBlock(key, self, segment, index, salt, self.all_shards)
        self.blocks[key] = self.owners[segment][index] = block
        return block

    def _take_slot(self) -> tuple[Segment, int]:
        segment = next(iter(self._roomy))
        index = segment.free.pop()
        if not segment.free:
            del self._roomy[segment]
        self.free_slots -= 1
        return segment, index

    def vacate(self, block: CachedBlock) -> None:
        self.owners[block.segment][block.index] = None
        block.segment.free.append(block.index)
        self._roomy[block.segment] = None
        self.free_slots += 1

    def spare_segment(self) -> Segment | None:
        """The emptiest segment whose copies fit elsewhere. Leased slots can't move."""
        candidates = (s for s in self.owners if not s.leases and s.slots <= self.free_slots)
        return min(candidates, key=lambda s: s.slots - len(s.free), default=None)

    def blocks_in(self, segment: Segment, most: int) -> list[CachedBlock]:
        return list(itertools.islice(filter(None, self.owners[segment]), most))

    def move_out(self, segment: Segment, blocks: list[CachedBlock]) -> None:
        """Of a spare segment. New copies then go there last, so that it stays the emptiest."""
        for block in blocks:
            self._roomy.pop(segment, None)
            target, index = self._take_slot()
            self.vacate(block)
            block.move_to(target, index)
            self.owners[target][index] = block

    def remove_segment(self, segment: Segment) -> None:
        """It must be empty."""
        del self._roomy[segment], self.owners[segment]
        self.free_slots -= segment.slots
