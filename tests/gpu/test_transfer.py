"""Pinning and copying on a real card. Needs torch, numpy, llvmlite and pytest, but not vLLM.

Each test also runs on the strict stand-in for CUDA, and most on the CPU's own engine.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pendra_vllm.transfer import mappings, ring, streams
from pendra_vllm.transfer.outbound import Place
from pendra_vllm.transfer.selfcheck import self_check

from .rig import KIB, REGISTRATIONS, SEGMENT, SEGMENT_NAME, Watched, eventually

ROUNDS = 3  # A first round loads kernels and allocates, which can hide a missing wait.

# Pages under 28 KiB go by a kernel, and larger ones by DMA.
both_page_sizes = pytest.mark.parametrize("page", [6 * KIB, 512 * KIB], ids=["small", "large"])
both_ways = pytest.mark.parametrize("to_host", [True, False], ids=["store", "load"])
with_pinning = pytest.mark.parametrize("kind", ["strict", "cuda", "cuda-own"], indirect=True)


@both_ways
@both_page_sizes
def test_a_batch_changes_its_own_bytes_and_no_others(make_rig, page, to_host):
    rig = make_rig(page=page)
    for _ in range(ROUNDS):
        pinned = rig.copy_and_check(rig.scattered(), rig.scattered(), to_host)
        assert set(pinned) == {rig.kind != "cpu"}


@both_ways
def test_a_copy_of_many_times_the_largest_batch_goes_in_parts(make_rig, to_host):
    rig = make_rig(page=128, layers=64, padding=0)
    everything = np.arange(rig.count)
    assert rig.count * rig.layers >= 10 * streams.MAX_PIECES
    rig.copy_and_check(everything[::-1], everything, to_host)


@both_page_sizes
def test_stores_and_loads_run_at_once(make_rig, page):
    rig = make_rig(page=page)
    blocks, slots = (np.split(rig.random.permutation(rig.count), 4) for _ in range(2))
    expected, moves = rig.contents(), rig.moves(blocks[0])
    for number in range(4):
        rig.expect(blocks[number], slots[number], number == 0, expected)

    def copy(number):
        with rig.hold(slots[number]) as hold:
            rig.load(blocks[number], hold, moves[0].mark) if number else rig.store(moves, hold)

    with ThreadPoolExecutor(4, initializer=rig.device.enter_thread) as threads:
        copies = threads.map(copy, range(4))
        rig.compute()
        list(copies)
    rig.check(*expected)


@with_pinning
@both_ways
@pytest.mark.parametrize("page", [12 * KIB, 768 * KIB], ids=["small", "large"])
def test_blocks_side_by_side_cross_from_one_registration_to_the_next(make_rig, page, to_host):
    rig = make_rig(page=page, layers=1, padding=0)
    side_by_side = np.arange(1, rig.count - 1)
    assert all(rig.copy_and_check(side_by_side - 1, side_by_side, to_host))
    assert len(rig.runtime.registered) == 1 + REGISTRATIONS


@with_pinning
@both_ways
@both_page_sizes
@pytest.mark.parametrize("allowed", [1, 2], ids=["unpinned", "partly-pinned"])
def test_what_is_not_pinned_goes_through_the_ring(make_rig, monkeypatch, allowed, page, to_host):
    monkeypatch.setattr(ring, "RING_BYTES", 5 << 20)  # So that it is filled several times.
    rig = make_rig(page=page, allowed=allowed)
    pinned = rig.copy_and_check(rig.scattered(), np.arange(rig.count // 2), to_host)
    assert sum(pinned) == (allowed - 1) * rig.slots_per_registration
    with rig.hold(np.array([0, rig.count - 1])) as hold:
        assert list(map(rig.is_pinned, hold.addresses)) == [allowed == 2, False]


@with_pinning
@both_ways
@both_page_sizes
def test_where_nothing_can_be_pinned_copies_are_pageable(make_rig, page, to_host):
    rig = make_rig(page=page, allowed=0)
    assert not any(rig.copy_and_check(rig.scattered(), rig.scattered(), to_host))


@with_pinning
def test_a_pin_that_the_driver_refuses_leaves_no_error_pending(make_rig, monkeypatch):
    register, calls = Watched.register_host, []

    def twice(runtime, address, size):
        calls.append(address)
        pinned = register(runtime, address, size)
        if len(calls) == 3:  # Every driver refuses a range that it holds already.
            assert not runtime.inner.register_host(address, size)
            runtime.unregister_host(address)
            return False
        return pinned

    monkeypatch.setattr(Watched, "register_host", twice)
    monkeypatch.setattr(mappings, "RETRY_SECONDS", 2)
    rig = make_rig()
    assert len(calls) == 3, "it rests"
    assert not all(rig.copy_and_check(rig.scattered(), np.arange(rig.count // 2), to_host=False))
    eventually(lambda: rig.mappings.wait_until_prepared(1))


@with_pinning
def test_pinning_stops_at_a_floor_of_gpu_memory(make_rig, monkeypatch):
    monkeypatch.setattr(mappings, "FLOOR_CHECK_BYTES", 0)
    rig = make_rig()
    pinned = len(rig.runtime.registered)
    assert rig.device.spare_bytes() > mappings.GPU_FLOOR_BYTES
    monkeypatch.setattr(rig.device, "spare_bytes", lambda: mappings.GPU_FLOOR_BYTES - 1)
    rig.add_segment(SEGMENT + 1)
    assert not rig.mappings.wait_until_prepared(60)
    assert len(rig.runtime.registered) == pinned


def test_a_store_follows_the_compute_that_fills_its_blocks(make_rig):
    rig = make_rig()
    for value in range(1, ROUNDS + 1):
        with rig.hold(slots := rig.scattered()) as hold:
            rig.compute(lambda: rig.pool.fill_(value))  # noqa: B023
            rig.store(rig.moves(rig.scattered()), hold)
        assert (rig.segment[slots, : rig.block_bytes] == value).all()


@both_page_sizes
def test_a_load_in_another_thread_follows_the_marked_compute(make_rig, page):
    rig = make_rig(page=page)
    with ThreadPoolExecutor(1, initializer=rig.device.enter_thread) as thread:
        for value in range(1, ROUNDS + 1):
            blocks, slots = rig.scattered(), rig.scattered()
            pool, segment = rig.contents()
            expected = rig.expect(blocks, slots, False, (np.full_like(pool, value), segment))
            with rig.hold(slots) as hold:
                rig.compute(lambda: rig.pool.fill_(value))  # noqa: B023
                mark = rig.copier.marks.set()
                for _ in range(streams.MARKS * (value - 1)):  # Its own stream is marked again.
                    rig.copier.marks.set()
                thread.submit(rig.load, blocks, hold, mark).result()
            rig.check(*expected)


@pytest.mark.parametrize("has_slots", [True, False], ids=["to slots", "to the ring"])
def test_the_fence_holds_compute_back_until_a_store_has_read_its_blocks(make_rig, has_slots):
    rig = make_rig()
    outbound = rig.copier.outbound
    for _ in range(ROUNDS):
        noise = torch.from_numpy(rig.noise(*rig.pool.shape))
        fresh = noise.to(rig.pool.device)
        # The copy reaches the first blocks last, and the overwrite reaches them first.
        blocks, slots = np.arange(rig.count)[::-1], np.arange(rig.count)
        pool, segment = rig.expect(blocks, slots, True, (noise.numpy(), rig.segment.copy()))
        with rig.hold(slots) as hold:
            rig.compute(lambda: rig.pool.copy_(fresh))  # noqa: B023
            moves = rig.moves(blocks)
            for move, slot in zip(moves, hold.addresses, strict=True) if has_slots else ():
                outbound.send(move, slot, pinned=True)
            assert outbound.advance(urgent=moves) == []
            for stream in outbound.streams_of(moves):
                stream.make_compute_wait()
            rig.compute(rig.pool.zero_)
            assert has_slots or Place.SLOT not in {move.place for move in moves}
            rig.store(moves, hold)
        rig.check(np.zeros_like(pool), segment)


@both_page_sizes
def test_the_self_check_passes_and_changes_only_its_scratch_blocks(make_rig, page):
    rig = make_rig(page=page)
    pool, segment = rig.contents()
    direct, by_ring = self_check(rig.copier, rig.mappings)
    assert min(*direct, *by_ring) > 0
    cleared = np.flatnonzero(~rig.contents()[0].any(axis=(0, 2)))
    assert cleared[0] == 1, "block 0 is vLLM's null block"
    pool[:, cleared] = 0
    rig.check(pool, segment)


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
    with rig.hold(everything) as hold:
        rig.mappings.remove(SEGMENT, unmapped.set)
        assert rig.mappings.hold([SEGMENT], [0]) is None
        assert not unmapped.wait(0.1)
        assert set(map(rig.is_pinned, hold.addresses)) == {rig.kind != "cpu"}
        assert is_mapped(hold.addresses[0])
        rig.store(rig.moves(everything), hold)
    eventually(unmapped.is_set)
    assert not any(map(rig.is_pinned, hold.addresses))
    assert not is_mapped(hold.addresses[0])
    rig.check(*expected)


@with_pinning
def test_closing_unpins_everything(make_rig):
    rig = make_rig()
    addresses = list(rig.runtime.registered)
    assert list(map(rig.is_pinned, addresses)) == [True] * (1 + REGISTRATIONS)
    rig.close()
    assert not any(map(rig.is_pinned, addresses))


@with_pinning
def test_pinning_works_where_stream_capture_cannot_be_relaxed(make_rig, monkeypatch):
    """As on ROCm, which lacks the symbol."""

    def without_the_symbol(runtime, *args, init=Watched.__init__):
        init(runtime, *args)
        runtime.relax_stream_capture = lambda: runtime.cudaThreadExchangeStreamCaptureMode

    monkeypatch.setattr(Watched, "__init__", without_the_symbol)
    rig = make_rig()
    assert all(rig.copy_and_check(rig.scattered(), rig.scattered(), to_host=False))


@with_pinning
@pytest.mark.parametrize("stepping", [False, True], ids=["idle", "stepping"])
def test_pinning_and_unpinning_pause_only_while_the_engine_steps(make_rig, monkeypatch, stepping):
    rig, pauses, unmapped = make_rig(), [], threading.Event()
    monkeypatch.setattr(mappings, "time", SimpleNamespace(monotonic=lambda: 0, sleep=pauses.append))
    if stepping:
        rig.mappings.engine_stepped()
    rig.add_segment(SEGMENT + 1)
    assert rig.mappings.wait_until_prepared(60)
    rig.mappings.remove(SEGMENT + 1, unmapped.set)
    eventually(unmapped.is_set)
    assert len(pauses) == 2 * REGISTRATIONS * stepping
