"""A pool and a segment on one device, with the copier and the pinning that an engine would have."""

import contextlib
import math
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from pendra_vllm.transfer.copier import Copier
from pendra_vllm.transfer.mappings import REGISTRATION_BYTES, Mappings
from pendra_vllm.transfer.outbound import Move, Place
from pendra_vllm.transfer.plan import PoolPages, blocks_of
from pendra_vllm.transfer.ring import Ring

from ..support import torch_runtime
from ..support.strict_cuda import StrictCard, watch_unmapping

KIB = 1024
SEGMENT = 7
SEGMENT_NAME = "pendra-test-segment"
REGISTRATIONS = 4
STALL_CYCLES = 200_000_000  # About 0.1 s.


def eventually(check):
    deadline = time.monotonic() + 60
    while not check():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.001)


class Watched:
    """A runtime that records its registrations, and refuses those past `allowed`."""

    def __init__(self, runtime, allowed):
        self.registered = {}
        self.inner, self.allowed = runtime, allowed
        self.create_copy_engine = runtime.create_copy_engine
        self.relax_stream_capture = runtime.relax_stream_capture

    def register_host(self, ptr, num_bytes):
        if len(self.registered) >= self.allowed or not self.inner.register_host(ptr, num_bytes):
            return False
        self.registered[ptr] = num_bytes
        return True

    def unregister_host(self, ptr):
        self.inner.unregister_host(ptr)
        del self.registered[ptr]


class Rig:
    """Both are full of noise. A slot may be longer than its block. The ring is pinned first."""

    def __init__(self, kind, page=512 * KIB, layers=4, padding=4 * KIB, allowed=math.inf):
        self.kind, self.page, self.layers = kind, page, layers
        self.block_bytes = layers * page
        self.slot_bytes = self.block_bytes + padding
        self.slots_per_registration = REGISTRATION_BYTES // self.slot_bytes
        self.count = REGISTRATIONS * self.slots_per_registration  # Of slots, and of blocks.
        self.random = np.random.default_rng(0)
        place = "cuda" if "cuda" in kind else "cpu"
        self.pool = torch.from_numpy(self.noise(layers, self.count, page)).to(place)
        self._weights = torch.full((512, 512), 1 / 512, device=place)
        self._stack = stack = contextlib.ExitStack()
        if kind == "strict":
            self.device = StrictCard()
            self.device.hold_pool(self.pool.untyped_storage())
            stack.callback(self.device.close)
            stack.enter_context(watch_unmapping([self.device]))
        else:
            self.device = torch_runtime.device_for(kind)
        self.device.runtime = self.runtime = Watched(self.device.runtime, allowed)
        self.copier = Copier(
            self.device, PoolPages([list(self.pool)]), Ring(self.device, self.slot_bytes)
        )
        stack.callback(self.copier.ring.close)
        self.mappings = Mappings(self.device, self.copier.ring.is_pinned)
        stack.callback(self.mappings.close)
        stack.callback(self.device.synchronize)
        self.segment = self.add_segment(SEGMENT)
        self.segment[:] = self.noise(*self.segment.shape)
        self.mappings.wait_until_prepared(60)

    def add_segment(self, id):
        """The keeper's view: the same pages, through a mapping that is never pinned."""
        fd = os.memfd_create(SEGMENT_NAME)
        os.ftruncate(fd, self.count * self.slot_bytes)
        view = np.frombuffer(mmap.mmap(fd, 0), np.uint8).reshape(self.count, -1)
        self.mappings.add(id, fd, self.count, self.slot_bytes)
        return view

    def close(self):
        self._stack.close()

    def is_pinned(self, address):
        if "cuda" in self.kind:
            return torch_runtime.is_pinned(address)
        return any(0 <= address - at < size for at, size in self.runtime.registered.copy().items())

    def noise(self, *shape):
        words = self.random.integers(0, 2**63, math.prod(shape) // 8)
        return words.view(np.uint8).reshape(shape)

    def scattered(self):
        """Half of the blocks, or of the slots, in no order."""
        return self.random.permutation(self.count)[: self.count // 2]

    def compute(self, write=lambda: None):
        """Keeps the model's stream busy, then writes. Every element of the result is 1/512."""
        with self.device.computing() if self.kind == "strict" else contextlib.nullcontext():
            if "cuda" in self.kind:
                torch.cuda._sleep(STALL_CYCLES)
            write()
            return self._weights @ self._weights @ self._weights

    @contextlib.contextmanager
    def hold(self, slots):
        hold = self.mappings.hold([SEGMENT] * len(slots), slots.tolist())
        try:
            yield hold
        finally:
            self.mappings.let_go(hold)

    def moves(self, blocks):
        mark = self.copier.marks.set()
        return [Move(0, block, mark) for block in blocks.tolist()]

    def store(self, moves, hold):
        outbound = self.copier.outbound
        for move, slot, pinned in zip(moves, hold.addresses, hold.pinned, strict=True):
            outbound.send(move, slot, pinned)
        eventually(lambda: not outbound.advance() and not outbound.is_busy)
        assert {move.place for move in moves} == {Place.SLOT}

    def load(self, blocks, hold, mark):
        self.copier.inbound.load(blocks_of(blocks, [len(blocks)]), hold, mark)

    def contents(self):
        return self.pool.cpu().numpy().copy(), self.segment.copy()

    def expect(self, blocks, slots, to_host, contents=None):
        """Every byte of the pool and of the segment, once that copy is made."""
        pool, segment = contents or self.contents()
        for block, slot in zip(blocks, slots, strict=True):
            pages = segment[slot, : self.block_bytes].reshape(self.layers, self.page)
            if to_host:
                pages[:], segment[slot, self.block_bytes :] = pool[:, block], 0
            else:
                pool[:, block] = pages
        return pool, segment

    def check(self, pool, segment):
        wrong_bytes = {
            "pool": np.count_nonzero(self.pool.cpu().numpy() != pool),
            "segment": np.count_nonzero(self.segment != segment),
        }
        assert wrong_bytes == {"pool": 0, "segment": 0}

    def copy_and_check(self, blocks, slots, to_host):
        """Under concurrent compute. Returns which of the slots were pinned."""
        expected = self.expect(blocks, slots, to_host)
        with self.hold(slots) as hold:
            moves = self.moves(blocks)
            result = self.compute()
            copy = (
                (self.store, moves, hold) if to_host else (self.load, blocks, hold, moves[0].mark)
            )
            with ThreadPoolExecutor(1, initializer=self.device.enter_thread) as thread:
                thread.submit(*copy).result()
        self.check(*expected)
        assert bool((result == 1 / 512).all())
        return hold.pinned
