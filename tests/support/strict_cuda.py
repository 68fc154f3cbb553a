"""A stand-in for a CUDA card, over host memory. It needs neither a card nor vLLM.

Each stream is a thread that copies late. What CUDA or the small-page kernel forbids is noted
in `violations`, since the code under test would swallow an exception. The model's work is done
when `computing` ends, but counts as running until a stream or the host has waited for it.
"""

import contextlib
import ctypes
import math
import queue
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from pendra_vllm.transfer import mappings
from pendra_vllm.transfer.device import Gpu

MAX_PIECES = 32_768
MAX_STREAMS = 8  # Torch deals them from 32, and the model needs some.
KERNEL_PAGE_BYTES = 28 * 1024
PAGE_TABLE_SHARE = 8 / 4096
GRAIN = 64
CALLS = (
    "make_current relax_stream_capture register_host unregister_host spare_bytes "
    "create_copy_engine new_stream new_batch wait_for_compute wait_for submit done synchronize "
    "make_compute_wait"
).split()


class Batch(NamedTuple):
    src_ptrs: np.ndarray
    dst_ptrs: np.ndarray
    sizes: np.ndarray


@dataclass(eq=False)
class Event:
    follows: int = 0  # The latest of the model's steps that is known to come before it.
    copies: list = field(default_factory=list)  # Those known to come before it.
    passed: threading.Event = field(default_factory=threading.Event)

    def wait(self):
        for copy in self.copies:
            copy.awaited.set()
        self.passed.wait()


@dataclass(eq=False)
class Copy:
    to_host: bool
    pieces: list  # Host address, device address, size.
    landed: threading.Event = field(default_factory=threading.Event)
    awaited: threading.Event = field(default_factory=threading.Event)

    def touches(self, start, size):
        return any(start < host + length and host < start + size for host, _, length in self.pieces)


class Stream:
    def __init__(self, card, engine):
        self._card, self._engine = card, engine
        self._work = queue.SimpleQueue()
        self._tail = Event()  # What the next work will follow.
        self.end = Event()
        self.end.passed.set()
        threading.Thread(target=self._run, name="strict-stream", daemon=True).start()

    def _run(self):
        while work := self._work.get():
            work()

    def close(self):
        self._work.put(None)

    def _record(self):
        self._tail.copies = [copy for copy in self._tail.copies if copy in self._card.unsettled]
        self.end = Event(self._tail.follows, list(self._tail.copies))
        self._work.put(self.end.passed.set)

    def wait_for_compute(self):
        with self._card.call("wait_for_compute"):
            if self._card.in_model_thread:  # Another thread's current stream is not the model's.
                self._tail.follows = self._card.steps
                until = self._card.computes_until
                self._work.put(lambda: time.sleep(max(until - time.monotonic(), 0)))

    def wait_for(self, previous):
        with self._card.call("wait_for"):
            end = previous.end
            self._tail.follows = max(self._tail.follows, end.follows)
            self._tail.copies += end.copies
            self._work.put(end.passed.wait)

    def make_compute_wait(self):
        with self._card.call("make_compute_wait"):
            if self._card.in_model_thread:
                self._card.fences.append(self.end)

    def submit(self, batch, num_ops):
        with self._card.call("submit"):
            if num_ops:
                rows = np.array(batch, np.int64)[:, :num_ops]
                copy = self._card.admit(self._engine, rows, self._tail.follows)
                self._tail.copies.append(copy)
                self._work.put(lambda: self._card.run(copy, batch, rows))
                self._card.fault("submit, once queued")
            self._record()

    def abort(self):
        with self._card.call("abort"):
            self._record()

    def done(self):
        with self._card.call("done"):
            if passed := (end := self.end).passed.is_set():
                self._card.saw(end)
            return passed

    def synchronize(self):
        with self._card.call("synchronize"):
            (end := self.end).wait()
            self._card.saw(end)


@dataclass
class Engine:
    card: "StrictCard"
    to_host: bool
    pinned: bool
    has_kernel: bool

    def new_stream(self):
        with self.card.call("new_stream"):
            self.card.streams.append(stream := Stream(self.card, self))
            self.card.require(len(self.card.streams) <= MAX_STREAMS, "too many streams")
            return stream

    def new_batch(self, num_ops):
        with self.card.call("new_batch"):
            return Batch(*np.zeros((3, num_ops), np.uint64))


class StrictCard(Gpu):
    """Both the device and its runtime. The thread that makes it is the model's."""

    def __init__(self, delay=0.005, free_bytes=math.inf):
        super().__init__(self)
        self.delay, self.free_bytes = delay, free_bytes
        self.store_delay = 0  # More, unless it is waited for. So a reuse is sure to meet it.
        self.fault = lambda name: None  # Called within each call, and may raise.
        self.may_register = lambda: True
        self.corrupts = lambda copy: False
        self.violations, self.counts = [], Counter()
        self.registered, self.streams, self.fences, self.unsettled = {}, [], [], set()
        self.steps = self._steps_seen = self.computes_until = 0
        self._lock, self._local = threading.RLock(), threading.local()
        self._model_thread, self._local.current = threading.get_ident(), True
        self._during_step, self._in_flight_at_last_step = None, set()

    def hold_pool(self, storage):
        self._address = storage.data_ptr()
        pool = np.ctypeslib.as_array(
            (ctypes.c_uint8 * storage.nbytes()).from_address(self._address)
        )
        self._pool = pool[: len(pool) // GRAIN * GRAIN].view(np.int64).reshape(-1, GRAIN // 8)
        self._written_in = np.zeros(len(self._pool), np.int32)
        self._before = self._pool.copy()

    def close(self):
        for stream in self.streams:
            stream.close()

    @property
    def in_model_thread(self):
        return threading.get_ident() == self._model_thread

    def require(self, condition, violation):
        if not condition:
            self.violations.append(violation)

    @contextlib.contextmanager
    def call(self, name):
        self.counts[name] += 1
        self.require(getattr(self._local, "current", False), f"{name} with no current device")
        self.fault(name)
        yield

    # The runtime.

    def make_current(self):
        self.counts["make_current"] += 1
        self.fault("make_current")
        self._local.current = True

    def relax_stream_capture(self):
        with self.call("relax_stream_capture"):
            pass

    def spare_bytes(self):
        with self.call("spare_bytes"):
            return self.free_bytes - sum(self.registered.copy().values()) * PAGE_TABLE_SHARE

    def synchronize(self):
        with self.call("synchronize the device"):
            for copy in list(self.unsettled):
                copy.landed.wait()
                self.unsettled.discard(copy)

    def create_copy_engine(self, *, device_to_cpu, host_memory_is_pinned, page_sizes):
        with self.call("create_copy_engine"):
            small = max(page_sizes) < KERNEL_PAGE_BYTES and not any(s % 8 for s in page_sizes)
            has_kernel = small and host_memory_is_pinned
            return Engine(self, device_to_cpu, host_memory_is_pinned, has_kernel)

    def register_host(self, ptr, num_bytes):
        with self.call("register_host"), self._lock:
            self.require(not self.in_model_thread, "the model's thread pinned memory")
            if self._registrations(ptr, num_bytes) or not self.may_register():
                return False
            self.registered[ptr] = num_bytes
            return True

    def unregister_host(self, ptr):
        with self.call("unregister_host"), self._lock:
            self.require(ptr in self.registered, "unregistered what wasn't registered")
            size = self.registered.pop(ptr, 0)
            self.require(not self._is_in_use(ptr, size), "unregistered under a copy")

    def before_unmapping(self, start, size):
        with self._lock:
            self.require(not self._is_in_use(start, size), "unmapped under a copy")
            self.require(not self._registrations(start, size), "unmapped while registered")

    def _is_in_use(self, start, size):
        return any(copy.touches(start, size) for copy in list(self.unsettled))

    def _registrations(self, start, size):
        return [(a, n) for a, n in self.registered.items() if a < start + size and start < a + n]

    # Its streams' side.

    def _grains(self, device, size):
        start = device - self._address
        return slice(-(-start // GRAIN), (start + size) // GRAIN)

    def admit(self, engine, rows, follows):
        host, device = rows[:2][:: -1 if engine.to_host else 1].tolist()
        copy = Copy(engine.to_host, list(zip(host, device, rows[2].tolist(), strict=True)))
        self.require(len(host) <= MAX_PIECES, "an oversized batch")
        with self._lock:
            follows = max(follows, self._steps_seen)
            for host, device, size in copy.pieces:
                found = self._registrations(host, size)
                pinned = any(at <= host and host + size <= at + length for at, length in found)
                self.require(pinned or not found, "a copy across a registration's edge")
                self.require(found or not engine.has_kernel, "unpinned memory given to the kernel")
                self.require(found or not engine.pinned, "unpinned memory given as pinned")
                self.require(found or not self.in_model_thread or not self.steps, "a pageable copy")
                written_in = self._written_in[self._grains(device, size)].max(initial=0)
                self.require(written_in <= follows, "a copy didn't wait for the model")
                self.counts["pinned bytes" if pinned else "pageable bytes"] += size
            self.unsettled.add(copy)
            if self._during_step is not None:
                self._during_step.add(copy)
        return copy

    def run(self, copy, batch, rows):
        copy.awaited.wait(self.store_delay * copy.to_host)
        time.sleep(random.uniform(0, self.delay))
        intact = np.array_equal(np.array(batch, np.int64)[:, : rows.shape[1]], rows)
        self.require(intact, "descriptors changed under a copy")
        with self._lock:
            for host, device, size in copy.pieces[self.corrupts(copy) :]:
                ctypes.memmove(*((host, device) if copy.to_host else (device, host)), size)
                if not copy.to_host:
                    grains = self._grains(device, size)
                    self._before[grains] = self._pool[grains]
        copy.landed.set()

    def saw(self, event):
        with self._lock:
            self._steps_seen = max(self._steps_seen, event.follows)
            self.unsettled.difference_update(event.copies)

    # The model's side.

    def _writes_under(self, copies):
        """Those since the last look. Call with the lock."""
        written = (self._pool != self._before).any(1)
        self._before[written] = self._pool[written]
        pieces = (piece for copy in copies for piece in copy.pieces)
        clash = any(written[self._grains(device, size)].any() for _, device, size in pieces)
        self.require(not clash, "the model didn't wait for a copy")
        return written

    def begin_step(self):
        with self._lock:
            self._writes_under(self.unsettled & self._in_flight_at_last_step)
        fenced = set()
        while self.fences:
            (fence := self.fences.pop()).wait()
            fenced.update(fence.copies)
        with self._lock:
            self._during_step = self.unsettled - fenced

    def end_step(self):
        if self._during_step is None:
            return
        with self._lock:
            self._written_in[self._writes_under(self._during_step)] = self.steps + 1
            self.steps, self._during_step = self.steps + 1, None
            self._in_flight_at_last_step = set(self.unsettled)
            self.computes_until = time.monotonic() + random.uniform(0, self.delay)

    @contextlib.contextmanager
    def computing(self):
        self.begin_step()
        yield
        self.end_step()


def watch_unmapping(cards):
    """A patch, under which these cards hear of each segment that is unmapped."""
    munmap = mappings._libc.munmap

    def watched(start, size):
        for card in cards:
            card.before_unmapping(start, size)
        return munmap(start, size)

    return patch.object(mappings._libc, "munmap", watched)
