"""Copies blocks out of the pool into slots. The store thread owns it, and it never waits long."""

import ctypes
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from .device import Device
from .plan import PoolPages
from .ring import Ring
from .runtime import Stream
from .streams import Channel, Marks

Place = Enum("Place", "POOL FLIGHT RING SLOT NOWHERE")


@dataclass(eq=False, slots=True)
class Move:
    """One block on its way. Only `Outbound` changes it."""

    group: int
    block: int
    mark: int  # Its bytes are whole once the model has passed this.
    place: Place = Place.POOL
    slot: int = 0  # Its address, once known.
    pinned: bool = False
    cell: int = 0
    dropped: bool = False

    @property
    def has_ended(self) -> bool:
        return self.place is Place.SLOT or self.place is Place.NOWHERE


class Outbound:
    def __init__(
        self, device: Device, pool: PoolPages, ring: Ring, marks: Marks, channels: Sequence[Channel]
    ) -> None:
        self._device, self._pool, self._ring, self._marks = device, pool, ring, marks
        self._flying: dict[Channel, list[Move]] = {channel: [] for channel in channels}
        self._free_cells: list[int] = ring.for_stores[::-1].tolist()
        self._queue: deque[Move] = deque()  # With a slot. Some have left the pool since.
        self._staged: list[Move] = []  # In the ring, with a slot.

    @property
    def is_busy(self) -> bool:
        return bool(self._queue or self._staged or any(self._flying.values()))

    def send(self, move: Move, slot: int, pinned: bool) -> None:
        move.slot, move.pinned = slot, pinned or not self._ring.is_pinned
        if move.place is Place.POOL:
            self._queue.append(move)
        elif move.place is Place.RING:
            self._staged.append(move)

    def drop(self, move: Move) -> None:
        """One in flight ends only once it has landed."""
        if not move.has_ended:
            move.dropped = True
            if move.place is not Place.FLIGHT:
                self._end(move, Place.NOWHERE)

    def advance(self, urgent: Sequence[Move] = ()) -> list[Move]:
        """Ends what has landed, and starts what can start.

        The urgent go first, slot or no slot. Returns those of them that are still in the pool.
        """
        for channel, moves in self._flying.items():
            if moves and channel.is_done():
                self._flying[channel] = []
                self._land(moves)
        self._empty_ring()
        while left := [move for move in urgent if move.place is Place.POOL]:
            left.sort(key=lambda move: (not move.pinned, not move.slot))
            if not self._start(left, max(move.mark for move in left)):
                break
        queue = self._queue
        while queue:
            if queue[0].place is not Place.POOL:
                queue.popleft()
            # Not left to the stream, since a fence may need it before the step has ended.
            elif not self._marks.has_passed(mark := queue[0].mark) or not self._start(queue, mark):
                break
        return left

    def streams_of(self, moves: Iterable[Move]) -> list[Stream]:
        """Those that may still read one of these from the pool."""
        wanted = set(moves)
        return [c.stream for c, flying in self._flying.items() if not wanted.isdisjoint(flying)]

    def recover(self) -> None:
        """Call after any error. It drops what was in flight, and nothing can still land."""
        for channel, moves in self._flying.items():
            channel.recover()
            self._flying[channel] = []
            for move in moves:
                self._end(move, Place.NOWHERE)

    def _start(self, moves: Iterable[Move], mark: int) -> bool:
        """As many from the front as a batch and the ring hold, up to that mark."""
        channel = next((c for c, flying in self._flying.items() if not flying), None)
        if channel is None:
            return False
        taken, cells = self._flying[channel], len(self._ring.for_stores)
        # Half of the ring for a batch. Blocks without a slot leave some for those with one.
        least_free, kept_free = len(self._free_cells) - cells // 2, max(cells // 4, 1)
        for move in moves:
            if move.place is not Place.POOL:
                continue
            if len(taken) == channel.blocks_at_once or move.mark > mark:
                break
            if not move.pinned:
                if len(self._free_cells) <= max(least_free, 0 if move.slot else kept_free):
                    break
                move.cell = self._free_cells.pop()
            move.place = Place.FLIGHT
            taken.append(move)
        if taken:
            rows = np.array([(m.group, m.block, m.cell or m.slot) for m in taken], np.int64)
            channel.start(rows[:, :2], rows[:, 2], self._marks.stream(mark))
        return bool(taken)

    def _land(self, moves: list[Move]) -> None:
        for move in moves:
            if move.dropped:
                self._end(move, Place.NOWHERE)
            elif not move.cell:
                self._end(move, Place.SLOT)
            else:
                move.place = Place.RING
                if move.slot:
                    self._staged.append(move)

    def _empty_ring(self) -> None:
        moves, self._staged = [m for m in self._staged if m.place is Place.RING], []
        if moves:
            slots, cells, groups = np.array([(m.slot, m.cell, m.group) for m in moves]).T
            self._device.copy_in_host(slots, cells, self._pool.block_bytes[groups])
            for move in moves:
                self._end(move, Place.SLOT)

    def _end(self, move: Move, place: Place) -> None:
        if place is Place.SLOT:
            used = int(self._pool.block_bytes[move.group])
            _blank_padding(move.slot, used, self._ring.slot_bytes)
        if move.cell:
            self._free_cells.append(move.cell)
        move.place, move.cell = place, 0


def _blank_padding(slot: int, used: int, slot_bytes: int) -> None:
    """Whole slots go to disk, and this one's last owner may have been private."""
    if used < slot_bytes:
        ctypes.memset(slot + used, 0, slot_bytes - used)
