"""Pinning and copying on a real device. Needs torch, numpy and pytest, but not vLLM.

Each test also runs on the CPU engine, where the pinning is only recorded.
"""

import contextlib
import math
import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from pendra_vllm.transfer.copier import Copier
from pendra_vllm.transfer.mappings import REGISTRATION_BYTES, Mappings
from pendra_vllm.transfer.plan import DeviceBlocks

from ..support import torch_runtime

KIB = 1024
SEGMENT = 7
SEGMENT_NAME = "pendra-test-segment"
REGISTRATIONS = 4
ROUNDS = 3  # A first round loads kernels and allocates, which can hide a missing wait.
STALL_CYCLES = 200_000_000  # About 0.1 s.

# vLLM loads pages under 28 KiB with a kernel, and larger ones by DMA.
both_page_sizes = pytest.mark.parametrize("page", [6 * KIB, 512 * KIB], ids=["small", "large"])
both_ways = pytest.mark.parametrize("to_host", [True, False], ids=["store", "load"])


def eventually(check):
    deadline = time.monotonic() + 60
    while not check():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


class Watched:
    """A device's runtime, which records its registrations and refuses those past `allowed`."""

    def __init__(self, device, allowed):
        self.registered = {}
        self._on_gpu = device == "cuda"
        self._allowed = allowed
        self._runtime = torch_runtime.runtime_for(device)
        self.create_copy_engine = self._runtime.create_copy_engine
        self.relax_stream_capture = self._runtime.relax_stream_capture

    def register_host(self, ptr, num_bytes):
        if len(self.registered) >= self._allowed:
            return False
        if self._on_gpu and not self._runtime.register_host(ptr, num_bytes):
            return False
        self.registered[ptr] = num_bytes
        return True

    def unregister_host(self, ptr):
        self._runtime.unregister_host(ptr)
        del self.registered[ptr]

    def covers(self, address, size=1):
        """Whether one registration holds all of it."""
        spans = list(self.registered.items())
        return any(start <= address <= start + length - size for start, length in spans)

    def is_pinned(self, address):
        return torch_runtime.is_pinned(address) if self._on_gpu else self.covers(address)


class Rig:
    """A pool and a segment, both full of noise. A slot may be longer than its block."""

    def __init__(self, device, page=512 * KIB, layers=4, padding=4 * KIB, allowed=math.inf):
        self.device, self.page, self.layers = device, page, layers
        self.block_bytes = layers * page
        self.slot_bytes = self.block_bytes + padding
        self.slots_per_registration = REGISTRATION_BYTES // self.slot_bytes
        self.count = REGISTRATIONS * self.slots_per_registration  # Of slots, and of blocks.
        self.random = np.random.default_rng(0)
        self.pool = torch.from_numpy(self.noise(layers, self.count, page)).to(device)
        fd = os.memfd_create(SEGMENT_NAME)
        os.ftruncate(fd, self.count * self.slot_bytes)
        # The keeper's view: the same pages, through a mapping that is never pinned.
        self.segment = np.frombuffer(mmap.mmap(fd, 0), np.uint8).reshape(self.count, -1)
        self.segment[:] = self.noise(*self.segment.shape)
        self.runtime = Watched(device, allowed)
        self.copier = Copier(self.runtime, [page] * layers)
        self.mappings = Mappings(self.runtime, self.enter_thread)
        self.mappings.add(SEGMENT, fd, self.count, self.slot_bytes)
        self._weights = torch.full((512, 512), 1 / 512, device=device)
        eventually(lambda: self.mappings.prepared)

    def close(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.mappings.close()

    def enter_thread(self):
        if self.device == "cuda":
            torch.cuda.set_device(self.pool.device)

    def noise(self, *shape):
        words = self.random.integers(0, 2**63, math.prod(shape) // 8)
        return words.view(np.uint8).reshape(shape)

    def scattered(self):
        """Half of the blocks, or of the slots, in no order."""
        return self.random.permutation(self.count)[: self.count // 2]

    def compute(self):
        """Keeps the model's stream busy. Every element of the result is 1/512."""
        if self.device == "cuda":
            torch.cuda._sleep(STALL_CYCLES)
        return self._weights @ self._weights @ self._weights

    @contextlib.contextmanager
    def plan(self, blocks, slots):
        """The pieces, and whether they are pinned."""
        pages = np.arange(self.layers) * self.count + blocks[:, None]
        group = self.pool.data_ptr() + pages * self.page, np.full(self.layers, self.page)
        hold = self.mappings.hold([SEGMENT] * len(slots), slots.tolist())
        try:
            yield DeviceBlocks([group]).pieces(0, hold.slots), hold.pinned
        finally:
            self.mappings.let_go(hold)

    def contents(self):
        return self.pool.cpu().numpy().copy(), self.segment.copy()

    def expect(self, blocks, slots, to_host):
        """Every byte of the pool and of the segment, once that copy is made."""
        pool, segment = self.contents()
        for block, slot in zip(blocks[slots >= 0], slots[slots >= 0], strict=True):
            pages = segment[slot, : self.block_bytes].reshape(self.layers, self.page)
            if to_host:
                pages[:] = pool[:, block]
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
        """Under concurrent compute. Returns the plan."""
        expected = self.expect(blocks, slots, to_host)
        with self.plan(blocks, slots) as (pieces, pinned):
            transfer = self.copier.start(pieces, to_host=to_host, pinned=pinned)
            result = self.compute()
            assert transfer.finish()
        self.check(*expected)
        assert bool((result == 1 / 512).all())
        return pieces, pinned


@pytest.fixture(params=["cpu", "cuda"])
def make_rig(request):
    if request.param == "cpu":
        pytest.importorskip("llvmlite", reason="the CPU engine needs llvmlite")
    elif not (torch.version.cuda and torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU")
    with contextlib.ExitStack() as stack:
        yield lambda **shape: stack.enter_context(contextlib.closing(Rig(request.param, **shape)))


@both_ways
@both_page_sizes
def test_a_batch_changes_its_own_bytes_and_no_others(make_rig, page, to_host):
    rig = make_rig(page=page)
    for _ in range(ROUNDS):
        slots = rig.scattered()
        slots[1] = -1  # A block that the keeper holds already.
        _, pinned = rig.copy_and_check(rig.scattered(), slots, to_host)
        assert pinned


@both_page_sizes
def test_stores_and_loads_run_at_once(make_rig, page):
    rig = make_rig(page=page)
    blocks, slots = (np.split(rig.random.permutation(rig.count), 4) for _ in range(2))
    jobs = list(zip(blocks, slots, [True, False, True, False], strict=True))
    pool, segment = rig.contents()
    for own_blocks, own_slots, to_host in jobs:
        own_pool, own_segment = rig.expect(own_blocks, own_slots, to_host)
        pool[:, own_blocks], segment[own_slots] = own_pool[:, own_blocks], own_segment[own_slots]
    with contextlib.ExitStack() as plans:
        transfers = []
        for own_blocks, own_slots, to_host in jobs:
            pieces, pinned = plans.enter_context(rig.plan(own_blocks, own_slots))
            transfers.append(rig.copier.start(pieces, to_host=to_host, pinned=pinned))
        rig.compute()
        eventually(lambda: all(transfer.done() for transfer in transfers))
        rig.check(pool, segment)
        assert [transfer.finish() for transfer in transfers] == [True] * len(jobs)


@both_ways
@pytest.mark.parametrize("page", [12 * KIB, 768 * KIB], ids=["small", "large"])
def test_merged_pieces_never_cross_two_registrations(make_rig, page, to_host):
    rig = make_rig(page=page, layers=1, padding=0)
    side_by_side = np.arange(1, rig.count - 1)
    pieces, pinned = rig.copy_and_check(side_by_side - 1, side_by_side, to_host)
    assert pinned
    assert len(pieces.sizes) == len(rig.runtime.registered) == REGISTRATIONS
    assert all(map(rig.runtime.covers, pieces.host.tolist(), pieces.sizes.tolist()))


@both_ways
@both_page_sizes
@pytest.mark.parametrize("allowed", [0, 1], ids=["unpinned", "partly-pinned"])
def test_what_is_not_pinned_takes_the_pageable_path(make_rig, allowed, page, to_host):
    rig = make_rig(page=page, allowed=allowed)
    slots = np.arange(2 * rig.slots_per_registration)
    pieces, pinned = rig.copy_and_check(rig.scattered(), slots, to_host)
    assert not pinned
    assert rig.runtime.is_pinned(int(pieces.host[0])) == bool(allowed)
    assert not rig.runtime.is_pinned(int(pieces.host[-1]))


def test_a_pin_that_the_driver_refuses_leaves_no_error_pending(make_rig, monkeypatch):
    register, calls = Watched.register_host, []

    def twice(runtime, address, size):
        calls.append(address)
        pinned = register(runtime, address, size)
        if len(calls) == 2:  # Every driver refuses a range that it holds already.
            assert not runtime._runtime.register_host(address, size)
            runtime.unregister_host(address)
            return False
        return pinned

    monkeypatch.setattr(Watched, "register_host", twice)
    rig = make_rig()
    assert len(calls) == 2, "it stops trying, so the refusal is reported once"
    _, pinned = rig.copy_and_check(rig.scattered(), np.arange(rig.count // 2), to_host=False)
    assert not pinned


def test_a_store_follows_the_compute_that_fills_its_blocks(make_rig):
    rig = make_rig()
    for value in range(1, ROUNDS + 1):
        slots = rig.scattered()
        with rig.plan(rig.scattered(), slots) as (pieces, pinned):
            rig.compute()
            rig.pool.fill_(value)
            assert rig.copier.start(pieces, to_host=True, pinned=pinned).finish()
        assert (rig.segment[slots, : rig.block_bytes] == value).all()


@both_page_sizes
def test_a_load_in_another_thread_follows_the_marked_compute(make_rig, page):
    rig = make_rig(page=page)

    def load(pieces, pinned, mark):
        return rig.copier.start(pieces, to_host=False, pinned=pinned, after=mark).finish()

    with ThreadPoolExecutor(1, initializer=rig.enter_thread) as thread:
        for value in range(1, ROUNDS + 1):
            blocks, slots = rig.scattered(), rig.scattered()
            rig.pool.fill_(value)
            expected = rig.expect(blocks, slots, to_host=False)
            with rig.plan(blocks, slots) as (pieces, pinned):
                rig.compute()
                rig.pool.fill_(value)  # It wipes out a load that doesn't wait.
                mark = rig.copier.mark_compute()
                assert thread.submit(load, pieces, pinned, mark).result()
                assert mark.finish()
            rig.check(*expected)


def test_the_fence_holds_compute_back_until_a_store_has_read_its_blocks(make_rig):
    rig = make_rig()
    for _ in range(ROUNDS):
        rig.pool.copy_(torch.from_numpy(rig.noise(*rig.pool.shape)))
        # The copy reaches the first blocks last, and the overwrite reaches them first.
        blocks, slots = np.arange(rig.count)[::-1], np.arange(rig.count)
        pool, segment = rig.expect(blocks, slots, to_host=True)
        with rig.plan(blocks, slots) as (pieces, pinned):
            rig.compute()
            transfer = rig.copier.start(pieces, to_host=True, pinned=pinned)
            transfer.stream.make_compute_wait()
            rig.pool.zero_()
            assert transfer.finish()
        rig.check(np.zeros_like(pool), segment)


def is_mapped(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= address < end:
            return SEGMENT_NAME in line
    return False


def test_a_removed_segment_is_unpinned_and_unmapped_after_its_last_copy(make_rig):
    rig = make_rig()
    everything, unmapped = np.arange(rig.count), threading.Event()
    expected = rig.expect(everything, everything, to_host=True)
    with rig.plan(everything, everything) as (pieces, pinned):
        addresses = pieces.host.tolist()
        rig.mappings.remove(SEGMENT, unmapped.set)
        assert rig.mappings.hold([SEGMENT], [0]) is None
        assert not unmapped.wait(0.1)
        assert all(map(rig.runtime.is_pinned, addresses))
        assert is_mapped(addresses[0])
        assert rig.copier.start(pieces, to_host=True, pinned=pinned).finish()
    eventually(unmapped.is_set)
    assert not any(map(rig.runtime.is_pinned, addresses))
    assert not is_mapped(addresses[0])
    rig.check(*expected)


def test_closing_unpins_everything(make_rig):
    rig = make_rig()
    addresses = list(rig.runtime.registered)
    assert [rig.runtime.is_pinned(address) for address in addresses] == [True] * REGISTRATIONS
    rig.close()
    assert not any(map(rig.runtime.is_pinned, addresses))
