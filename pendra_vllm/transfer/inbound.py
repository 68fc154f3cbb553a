"""Copies slots into the pool, for the load threads. They take turns, since the link is one."""

import threading
from collections.abc import Sequence

import numpy as np

from .device import Device
from .mappings import Hold
from .plan import Blocks, PoolPages
from .ring import Ring
from .streams import Channel, Marks


class Inbound:
    def __init__(
        self, device: Device, pool: PoolPages, ring: Ring, marks: Marks, channels: Sequence[Channel]
    ) -> None:
        self._device, self._pool, self._ring, self._marks = device, pool, ring, marks
        self._channels = channels
        self._cells = np.array_split(ring.for_loads, len(channels))
        self._turn = threading.Lock()

    def load(self, blocks: Blocks, hold: Hold, mark: int) -> None:
        """When it returns or raises, no copy can still land."""
        slots = np.array(hold.addresses, np.int64)
        direct = np.array(hold.pinned) | (not self._ring.is_pinned)
        # Not on the stream, where loads with an earlier mark would queue behind this one.
        self._marks.wait(mark)
        with self._turn:
            try:
                turn = 0
                for by_ring in (False, True):
                    own, sources = blocks[direct != by_ring], slots[direct != by_ring]
                    while len(own):
                        channel, cells = self._channels[turn % 2], self._cells[turn % 2]
                        count = min(channel.blocks_at_once, len(cells) if by_ring else len(own))
                        part, places = own[:count], sources[:count]
                        own, sources = own[count:], sources[count:]
                        channel.finish()
                        if by_ring:
                            sizes = self._pool.block_bytes[part[:, 0]]
                            self._device.copy_in_host(cells[: len(part)], places, sizes)
                            places = cells[: len(part)]
                        turn += 1
                        # One after the other: the kernel takes processors from the model.
                        channel.start(part, places, self._channels[turn % 2].stream)
                for channel in self._channels:
                    channel.finish()
            finally:
                for channel in self._channels:
                    channel.recover()
