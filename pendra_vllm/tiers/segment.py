"""A piece of the RAM tier: one memfd for each shard, cut into equal slots."""

import ctypes
import mmap
import os
import platform
from collections.abc import Mapping, Sequence

_libc = ctypes.CDLL(None)
_MADV_POPULATE_WRITE = 23
_MPOL_PREFERRED = 1
_SYS_MBIND = {"x86_64": 237, "aarch64": 235}.get(platform.machine())


class Segment:
    def __init__(
        self, id: int, slots: int, slot_bytes: Sequence[int], numa_nodes: Mapping[int, int]
    ) -> None:
        self.id = id
        self.slots = slots
        self.slot_bytes = slot_bytes
        self.size = slots * sum(slot_bytes)
        self.free = list(range(slots - 1, -1, -1))  # Popped from the end, so lowest first.
        self.leases = 0
        self.faulted_in = False
        self.closed = False
        self.fds: list[int] = []
        self._maps: list[mmap.mmap] = []
        self._views: list[memoryview] = []
        try:
            for shard, size in enumerate(slot_bytes):
                self._add_shard(slots * size, numa_nodes.get(shard))
        except OSError:
            self.close()
            raise

    def _add_shard(self, size: int, numa_node: int | None) -> None:
        self.fds.append(fd := os.memfd_create("pendra-kv"))
        os.ftruncate(fd, size)
        self._maps.append(memory := mmap.mmap(fd, size))
        memory.madvise(mmap.MADV_DONTDUMP)
        self._views.append(memoryview(memory))
        if numa_node is not None and numa_node < 64 and _SYS_MBIND:
            # On shared memory the preference sticks to the file, whoever touches it first.
            mask = ctypes.c_ulong(1 << numa_node)
            span = _span(memory)
            _libc.syscall(_SYS_MBIND, *span, _MPOL_PREFERRED, ctypes.byref(mask), 65, 0)

    def slot(self, shard: int, index: int) -> memoryview:
        size = self.slot_bytes[shard]
        return self._views[shard][index * size : (index + 1) * size]

    def resident_bytes(self) -> int:
        return self.size if self.faulted_in else sum(os.fstat(f).st_blocks * 512 for f in self.fds)

    def fault_in(self) -> None:
        """Slow, so for a thread. Where it fails, pages come at first touch instead."""
        for memory in self._maps:
            if not self.closed:
                _libc.madvise(*_span(memory), _MADV_POPULATE_WRITE)  # mmap's own holds the GIL.
        self.faulted_in = True

    def punch(self) -> None:
        """Frees the pages without waiting for the workers to unmap them. For a thread."""
        for memory in self._maps:
            _libc.madvise(*_span(memory), mmap.MADV_REMOVE)

    def close(self) -> None:
        for fd in self.fds:
            os.close(fd)
        # Each mapping goes with its last view, which a late thread may still hold.
        self.fds, self._maps, self._views = [], [], []


def _span(memory: mmap.mmap) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return ctypes.c_void_p(address), ctypes.c_size_t(len(memory))
