"""Maps the keeper's segments into this process, and pins them in a paced thread of its own."""

import ctypes
import logging
import math
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from ..faults import Contained
from .device import Device

logger = logging.getLogger("vllm.pendra")

REGISTRATION_BYTES = 8 << 20  # Pinning stalls every other CUDA call, so it comes in pieces.
# Of the time, while the engine steps. The driver's lock is said to be one for the whole host.
PINNING_SHARE, UNPINNING_SHARE = 0.25, 0.5
IDLE_SECONDS = 1.0
GPU_FLOOR_BYTES = 256 << 20  # Page tables live in GPU memory. Half of what vLLM leaves for such.
FLOOR_CHECK_BYTES = 256 << 20
RETRY_SECONDS, MAX_RETRY_SECONDS = 5.0, 600.0  # vLLM logs each refusal.
_MADV_POPULATE_READ = 22
_MAP_FAILED = ctypes.c_void_p(-1).value
T = TypeVar("T")

# Python's own mmap holds a descriptor for each mapping, and the GIL while it advises.
_libc = ctypes.CDLL(None, use_errno=True)
_SPAN = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [*_SPAN, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = _SPAN
_libc.madvise.argtypes = [*_SPAN, ctypes.c_int]


@dataclass(eq=False)
class Mapping:
    address: int
    slots: int
    slot_bytes: int
    used_at: float
    prepared: int = 0  # Slots from its start that are mapped in, and pinned if any can be.
    registrations: list[int] = field(default_factory=list)
    users: int = 0
    on_unmapped: Callable[[], None] = lambda: None


@dataclass
class Hold:
    """Keeps some slots mapped until it is let go."""

    addresses: list[int]  # 0 for a slot that was left out.
    pinned: list[bool]
    mappings: set[Mapping]


class Mappings:
    def __init__(self, device: Device, pins: bool) -> None:
        self.busy_until = -math.inf  # Till then the engine counts as stepping.
        self._device, self._pins = device, pins
        self._live: dict[int, Mapping] = {}
        self._unprepared: set[Mapping] = set()
        self._retired: list[Mapping] = []
        self._changed = threading.Condition()
        self._closing = False
        self._retry_at, self._failures, self._suspended = -math.inf, 0, False
        self._unchecked_bytes = math.inf  # Pinned since the last look at the GPU's memory.
        self._call_seconds = {s: deque[float](maxlen=16) for s in (PINNING_SHARE, UNPINNING_SHARE)}
        self._pinning, self._unpinning = Contained("pin RAM"), Contained("unpin RAM")
        self._has_warned = False
        self._thread = threading.Thread(target=self._work, name="pendra-pin", daemon=True)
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
        with self._changed:
            self._live[segment] = mapping = Mapping(address, slots, slot_bytes, time.monotonic())
            self._unprepared.add(mapping)
            self._changed.notify_all()

    def remove(self, segment: int, on_unmapped: Callable[[], None] = lambda: None) -> None:
        with self._changed:
            if mapping := self._live.pop(segment, None):
                mapping.on_unmapped = on_unmapped
                self._unprepared.discard(mapping)
                self._retired.append(mapping)
                self._changed.notify_all()
                return
        on_unmapped()

    def remove_all(self, timeout: float | None = None) -> None:
        """Returns once no copy uses them."""
        with self._changed:
            for segment in list(self._live):
                self.remove(segment)
            self._changed.wait_for(lambda: not any(m.users for m in self._retired), timeout)

    def hold(self, segments: Sequence[int], indexes: Sequence[int]) -> Hold | None:
        """An index of -1 is left out. None if a segment isn't mapped."""
        hold, now = Hold([], [], set()), time.monotonic()
        with self._changed:
            for segment, index in zip(segments, indexes, strict=True):
                if index < 0:
                    hold.addresses.append(0)
                    hold.pinned.append(False)
                elif mapping := self._live.get(segment):
                    hold.addresses.append(mapping.address + index * mapping.slot_bytes)
                    hold.pinned.append(self._pins and index < mapping.prepared)
                    hold.mappings.add(mapping)
                else:
                    return None
            for mapping in hold.mappings:
                mapping.users += 1
                mapping.used_at = now
        return hold

    def let_go(self, hold: Hold) -> None:
        with self._changed:
            for mapping in hold.mappings:
                mapping.users -= 1
            if self._retired:
                self._changed.notify_all()

    def engine_stepped(self) -> None:
        self.busy_until = max(self.busy_until, time.monotonic() + IDLE_SECONDS)

    def suspend_pinning(self, suspended: bool) -> None:
        with self._changed:
            self._suspended, self._unchecked_bytes = suspended, math.inf
            self._changed.notify_all()

    def wait_until_prepared(self, timeout: float) -> bool:
        """False if pinning has stopped short, or goes on."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unprepared or self._is_resting, timeout)
            return not self._unprepared

    @property
    def _is_resting(self) -> bool:
        return time.monotonic() < self._retry_at

    def close(self) -> None:
        self.busy_until = -math.inf
        self.remove_all(timeout=2)
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(5)

    def _work(self) -> None:
        while (mapping := self._next_mapping()) is not None:
            went_well = False
            with self._pinning:
                self._device.enter_thread()
                went_well = self._prepare_next(mapping)
            with self._changed:
                self._failures = 0 if went_well else self._failures + 1
                if not went_well:
                    seconds = min(RETRY_SECONDS * self._failures**2, MAX_RETRY_SECONDS)
                    self._retry_at = time.monotonic() + seconds
                elif mapping.prepared == mapping.slots:
                    self._unprepared.discard(mapping)
                self._changed.notify_all()

    def _next_mapping(self) -> Mapping | None:
        """Waits for the one to prepare, the last used first, and unmaps those that have left."""
        while True:
            with self._changed:
                idle = next((m for m in self._retired if not m.users), None)
                if idle is not None:
                    self._retired.remove(idle)
                    self._retry_at = -math.inf  # This may be the room that was lacking.
                elif self._closing:
                    return None
                elif not self._unprepared or self._suspended:
                    self._changed.wait()
                elif self._is_resting:
                    self._changed.wait(self._retry_at - time.monotonic())
                else:
                    return max(self._unprepared, key=lambda m: m.used_at)
            if idle is not None:
                self._unmap(idle)

    def _prepare_next(self, mapping: Mapping) -> bool:
        """False if no more can be pinned for now."""
        slots = max(REGISTRATION_BYTES // mapping.slot_bytes, 1)
        slots = min(slots, mapping.slots - mapping.prepared)
        start = mapping.address + mapping.prepared * mapping.slot_bytes
        size = slots * mapping.slot_bytes
        _libc.madvise(start, size, _MADV_POPULATE_READ)  # Or the driver would, under its lock.
        if self._pins:
            if not self._has_gpu_memory(size):
                return self._rest("the GPU's memory is nearly full")
            if not self._pace(partial(self._device.runtime.register_host, start, size)):
                return self._rest("the driver refused")
            mapping.registrations.append(start)
        mapping.prepared += slots
        return True

    def _has_gpu_memory(self, size: int) -> bool:
        if self._unchecked_bytes >= FLOOR_CHECK_BYTES:
            if self._device.spare_bytes() < GPU_FLOOR_BYTES:
                return False
            self._unchecked_bytes = 0
        self._unchecked_bytes += size
        return True

    def _rest(self, why: str) -> bool:
        if not self._has_warned:
            logger.warning("Pendra pins no more RAM for now: %s. The rest is copied slower.", why)
        self._has_warned = True
        return False

    def _pace(self, call: Callable[[], T], share: float = PINNING_SHARE) -> T:
        began = time.monotonic()
        result = call()
        # The quickest of late, since the others also waited for the GIL or the driver's lock.
        (seconds := self._call_seconds[share]).append(time.monotonic() - began)
        if began < self.busy_until:
            time.sleep(min(seconds) * (self._device.neighbours / share - 1))
        return result

    def _unmap(self, mapping: Mapping) -> None:
        for start in list(mapping.registrations):
            with self._unpinning:
                self._pace(partial(self._device.runtime.unregister_host, start), UNPINNING_SHARE)
                mapping.registrations.remove(start)
        # The driver would take other memory at these addresses for what it still holds.
        if not mapping.registrations:
            _libc.munmap(mapping.address, mapping.slots * mapping.slot_bytes)
            with self._unpinning:
                mapping.on_unmapped()
