"""Maps the keeper's segments into this process, and pins them in a paced thread."""

import ctypes
import logging
import mmap
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from .device import Runtime
from .plan import Slots

logger = logging.getLogger("vllm.pendra")

REGISTRATION_BYTES = 8 << 20  # Pinning stalls every other CUDA call, so it comes in pieces.
KEEPER_HEAD_START_SECONDS = 2.0
_MADV_POPULATE_READ = 22
_MAP_FAILED = ctypes.c_void_p(-1).value

# Python's own mmap holds a descriptor for each mapping, and the GIL while it advises.
_libc = ctypes.CDLL(None, use_errno=True)
_SPAN = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [*_SPAN, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = _SPAN
_libc.madvise.argtypes = [*_SPAN, ctypes.c_int]
_libc.mincore.argtypes = [*_SPAN, ctypes.c_char_p]


@dataclass(eq=False)
class Mapping:
    address: int
    size: int
    slot_bytes: int
    mapped_at: float
    used_at: float
    prepared: int = 0  # Bytes from its start that have been mapped in, and offered for pinning.
    pinned: list[int] = field(default_factory=list)  # Registrations, from its start.
    users: int = 0
    on_unmapped: Callable[[], None] = lambda: None

    @property
    def registration_bytes(self) -> int:
        return max(REGISTRATION_BYTES // self.slot_bytes, 1) * self.slot_bytes


@dataclass
class Hold:
    """Keeps some slots mapped until it is let go."""

    slots: Slots
    pinned: bool
    prepared: bool  # As pinned as they will get.
    mappings: list[Mapping]


class Mappings:
    def __init__(self, runtime: Runtime, enter_thread: Callable[[], None] = lambda: None) -> None:
        """`enter_thread` makes the worker's device the current one in a new thread."""
        self._runtime = runtime
        self._live: dict[int, Mapping] = {}
        self._unprepared: set[Mapping] = set()
        self._retired: list[Mapping] = []
        self._changed = threading.Condition()
        self._closing = False
        self._thread = threading.Thread(
            target=self._work, args=(enter_thread,), name="pendra-pin", daemon=True
        )
        self._thread.start()

    def add(self, segment: int, fd: int, slots: int, slot_bytes: int) -> None:
        """Takes the descriptor. If it can't be mapped, copies that need it fail, as misses."""
        size = slots * slot_bytes
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
        os.close(fd)
        if address == _MAP_FAILED:
            logger.warning("Pendra can't map a segment: %s", os.strerror(ctypes.get_errno()))
            return
        for advice in (mmap.MADV_DONTDUMP, mmap.MADV_DONTFORK):
            _libc.madvise(address, size, advice)
        now = time.monotonic()
        with self._changed:
            self._live[segment] = mapping = Mapping(address, size, slot_bytes, now, now)
            self._unprepared.add(mapping)
            self._changed.notify_all()

    def remove(self, segment: int, on_unmapped: Callable[[], None] = lambda: None) -> None:
        with self._changed:
            if mapping := self._live.pop(segment, None):
                mapping.on_unmapped = on_unmapped
                self._unprepared.discard(mapping)
                self._retired.append(mapping)
                self._changed.notify_all()

    def remove_all(self, timeout: float | None = None) -> None:
        """Returns once no copy uses them."""
        with self._changed:
            for segment in list(self._live):
                self.remove(segment)
            self._changed.wait_for(lambda: not any(m.users for m in self._retired), timeout)

    def hold(self, segments: Sequence[int], indexes: Sequence[int]) -> Hold | None:
        """An index of -1 is left out. None if a segment isn't mapped."""
        ids, index = np.array(segments, np.int64), np.array(indexes, np.int64)
        addresses, registrations = np.zeros((2, len(index)), np.int64)
        pinned, prepared, now = True, True, time.monotonic()
        with self._changed:
            used = {id: self._live.get(id) for id in set(ids[index >= 0].tolist())}
            mappings = [mapping for mapping in used.values() if mapping is not None]
            if len(mappings) < len(used):
                return None
            for id, mapping in zip(used, mappings, strict=True):
                mapping.users += 1
                mapping.used_at = now
                own = (ids == id) & (index >= 0)
                offsets, step = index[own] * mapping.slot_bytes, mapping.registration_bytes
                addresses[own] = mapping.address + offsets
                registrations[own] = mapping.address + offsets // step * step
                pinned = pinned and offsets.max() // step < len(mapping.pinned)
                prepared = prepared and offsets.max() < mapping.prepared
        return Hold(Slots(addresses, registrations), bool(pinned), bool(prepared), mappings)

    def let_go(self, hold: Hold) -> None:
        with self._changed:
            for mapping in hold.mappings:
                mapping.users -= 1
            if self._retired:
                self._changed.notify_all()

    @property
    def prepared(self) -> bool:
        return not self._unprepared

    def close(self) -> None:
        self.remove_all(timeout=2)
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(5)

    def _work(self, enter_thread: Callable[[], None]) -> None:
        enter_thread()
        self._runtime.relax_stream_capture()
        while True:
            with self._changed:
                while not (idle := [m for m in self._retired if not m.users]):
                    if self._closing:
                        return
                    if self._unprepared:
                        break
                    self._changed.wait()
                self._retired = [m for m in self._retired if m.users]
                latest = max(self._unprepared, key=lambda m: m.used_at, default=None)
            for mapping in idle:
                self._unmap(mapping)
            if latest is not None:
                self._prepare_next(latest)

    def _prepare_next(self, mapping: Mapping) -> None:
        start, step = mapping.address + mapping.prepared, mapping.registration_bytes
        size = min(step, mapping.size - mapping.prepared)
        began = time.monotonic()
        # Whoever touches a page first is charged for it, and that should be the keeper.
        if began - mapping.mapped_at < KEEPER_HEAD_START_SECONDS and not _resident(start + size):
            time.sleep(0.005)
            return
        _libc.madvise(start, size, _MADV_POPULATE_READ)
        began = time.monotonic()
        unbroken = len(mapping.pinned) * step == mapping.prepared
        if unbroken and self._runtime.register_host(start, size):
            mapping.pinned.append(start)
            time.sleep(time.monotonic() - began)  # The driver's lock is free half of the time.
        mapping.prepared += size
        if mapping.prepared == mapping.size:
            with self._changed:
                self._unprepared.discard(mapping)

    def _unmap(self, mapping: Mapping) -> None:
        for registration in mapping.pinned:
            self._runtime.unregister_host(registration)
        _libc.munmap(mapping.address, mapping.size)
        mapping.on_unmapped()


def _resident(end: int) -> bool:
    """Whether the page before this address is in memory."""
    flag = ctypes.create_string_buffer(1)
    _libc.mincore((end - 1) // mmap.PAGESIZE * mmap.PAGESIZE, 1, flag)
    return bool(flag.raw[0] & 1)
