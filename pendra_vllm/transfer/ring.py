"""Pinned cells for slots that aren't pinned: half for the load threads, half for the store's."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..faults import Contained
from .device import Device
from .runtime import Addresses

RING_BYTES = 64 << 20  # Each way.


class Ring:
    """Cells the size of a slot. Where nothing can be pinned, they take memory only once used."""

    def __init__(self, device: Device, slot_bytes: int, free_bytes: int = 2**62) -> None:
        """It takes an eighth of `free_bytes` at most, but two cells each way at least."""
        self.slot_bytes = slot_bytes
        count = max(min(RING_BYTES, free_bytes // 16) // slot_bytes, 2)
        self._memory = mmap.mmap(-1, 2 * count * slot_bytes, mmap.MAP_PRIVATE)
        for advice in (mmap.MADV_DONTDUMP, mmap.MADV_DONTFORK):
            self._memory.madvise(advice)
        self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        cells = self._address + np.arange(2 * count) * slot_bytes
        self.for_loads: Addresses = cells[:count]
        self.for_stores: Addresses = cells[count:]
        self.is_pinned = False
        self._device = device
        # In a thread on the GPU's own cores, so that its pages come from that NUMA node.
        with ThreadPoolExecutor(1, "pendra-pin") as thread:
            thread.submit(self._pin).result()

    def _pin(self) -> None:
        with Contained("pin its ring"):
            self._device.enter_thread()
            self.is_pinned = self._device.runtime.register_host(self._address, len(self._memory))

    def close(self) -> None:
        """No copy may be in flight."""
        if self.is_pinned:
            self._device.runtime.unregister_host(self._address)
