"""A piece of the RAM tier: a memfd for each shard, in equal slots. The keeper's loop owns it."""

import contextlib
import ctypes
import mmap
import os
import platform
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ...rules.units import MIB, round_up

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25
_MAP_FIXED = 0x10
_HUGE_PAGE = 2 * MIB
_PIECES, _MIN_PIECE_BYTES = 8, 32 * MIB
_MPOL_PREFERRED = 1
_SYS_MBIND = {"x86_64": 237, "aarch64": 235}.get(platform.machine())


class Node(NamedTuple):
    """The NUMA node that is nearest to a shard's GPU."""

    number: int
    cores: Collection[int]


class Segment:
    def __init__(
        self, id: int, slots: int, slot_bytes: Sequence[int], nodes: Mapping[int, Node]
    ) -> None:
        self.id = id
        self.slots = slots
        self.slot_bytes = slot_bytes
        self.size = slots * sum(slot_bytes)
        self.free = list(_descending(slots))  # Popped from the end, so lowest first.
        self.leases = 0
        self.faulted_in = False
        self.closed = False
        self.fds: list[int] = []
        self._nodes = nodes
        self._maps: list[mmap.mmap] = []
        self._views: list[memoryview] = []
        try:
            for shard, size in enumerate(slot_bytes):
                self._add_shard(slots * size, nodes.get(shard))
        except OSError:
            self.close()
            raise

    def _add_shard(self, size: int, node: Node | None) -> None:
        self.fds.append(fd := os.memfd_create("pendra-kv"))
        os.ftruncate(fd, size)
        self._maps.append(memory := mmap.mmap(fd, size))
        memory.madvise(mmap.MADV_DONTDUMP)
        self._views.append(memoryview(memory))
        if node is not None and node.number < 64 and _SYS_MBIND:
            # On shared memory the preference sticks to the file, whoever touches it first.
            mask = ctypes.c_ulong(1 << node.number)
            span = _span(memory)
            _libc.syscall(_SYS_MBIND, *span, _MPOL_PREFERRED, ctypes.byref(mask), 65, 0)

    def slot(self, shard: int, index: int) -> memoryview:
        size = self.slot_bytes[shard]
        return self._views[shard][index * size : (index + 1) * size]

    def resident_bytes(self) -> int:
        return self.size if self.faulted_in else sum(os.fstat(f).st_blocks * 512 for f in self.fds)

    def pieces(self) -> list[tuple[int, int, int]]:
        """A shard, an offset and a size for each, so that several threads can fault it in."""
        step = max(round_up(self.size // _PIECES, _HUGE_PAGE), _MIN_PIECE_BYTES)
        ends = enumerate(self.slots * size for size in self.slot_bytes)
        return [(i, at, min(step, end - at)) for i, end in ends for at in range(0, end, step)]

    def fault_in(self, shard: int, offset: int, size: int) -> None:
        """Slow, so for a thread. Where it fails, pages come at first touch instead."""
        if self.closed:
            return
        with self._views[shard][offset : offset + size] as piece:
            span = _span(piece)
        with _running_on(self._nodes.get(shard)):
            _use_huge_pages(self.fds[shard], offset, size)
            _libc.madvise(*span, _MADV_POPULATE_WRITE)  # mmap's own holds the GIL.

    def punch(self) -> None:
        """Frees the pages without waiting for the workers to unmap them. For a thread."""
        for memory in self._maps:
            _libc.madvise(*_span(memory), mmap.MADV_REMOVE)

    def close(self) -> None:
        for fd in self.fds:
            os.close(fd)
        # Each mapping goes with its last view, which a late thread may still hold.
        self.fds, self._maps, self._views = [], [], []


@lru_cache(8)
def _descending(count: int) -> tuple[int, ...]:
    """Segments share these numbers, which would otherwise take 32 bytes a slot."""
    return tuple(reversed(range(count)))


def _span(memory: mmap.mmap | memoryview) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return ctypes.c_void_p(address), ctypes.c_size_t(len(memory))


@contextlib.contextmanager
def _running_on(node: Node | None) -> Iterator[None]:
    """A page comes from the node that first touches it, also where `mbind` is refused."""
    usual = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):  # This container may use none of its cores.
        os.sched_setaffinity(0, node.cores if node else usual)
    try:
        yield
    finally:
        os.sched_setaffinity(0, usual)


def _use_huge_pages(fd: int, offset: int, size: int) -> None:
    """Direct I/O is twice as fast on them. From Linux 6.1, even if `shmem_enabled` is `never`."""
    with mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE) as room:  # For an aligned view.
        start = round_up(_span(room)[0].value or 0, _HUGE_PAGE)
        view = ctypes.c_void_p(start), ctypes.c_size_t(size)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(*view, access, flags, fd, ctypes.c_long(offset)) != start:
            return
        _libc.madvise(*view, mmap.MADV_DONTDUMP)
        for page in map(ctypes.c_void_p, range(start, start + size - _HUGE_PAGE + 1, _HUGE_PAGE)):
            _libc.madvise(page, ctypes.c_size_t(1), _MADV_POPULATE_WRITE)  # It needs one page.
            if _libc.madvise(page, ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE):
                return
