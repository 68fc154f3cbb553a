"""The CPU copy engine moves the bytes asked for, and no others."""

import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pendra_vllm.transfer.kernels import cpu

SPACE = 1 << 18
SOURCE = np.random.default_rng(1).integers(1, 256, SPACE, np.uint8)  # No zeros: the target's fill.
# The streaming path starts at 4096 bytes, for targets and sizes that are multiples of 64.
sizes = st.sampled_from([0, 1, 64, 4032, 4095, 4096, 4097, 4128, 4160, 8192]) | st.integers(0, 9000)
misalignments = st.sampled_from([0, 0, 0, 1, 8, 16, 32, 63])


@pytest.fixture(scope="module")
def runtime():
    with mock.patch("torch.get_num_threads", return_value=16):
        return cpu.CpuRuntime()


@given(
    pieces=st.lists(st.tuples(sizes, misalignments, st.integers(0, SPACE - 9000)), max_size=20),
    bytes_per_thread=st.sampled_from([1, 5000, 4 << 20]),
    store=st.booleans(),
)
def test_any_sizes_and_alignments(runtime, pieces, bytes_per_thread, store):
    engine = runtime.create_copy_engine(
        device_to_cpu=store, host_memory_is_pinned=False, page_sizes=[]
    )
    target, expected = np.zeros((2, SPACE), np.uint8)
    # Batches are reused, so an entry past the count must be left alone.
    batch = engine.new_batch(len(pieces) + 1)
    batch.src_ptrs[:], batch.dst_ptrs[:], batch.sizes[:] = SOURCE.ctypes.data, target.ctypes.data, 1
    at = 1
    for index, (size, misalignment, start) in enumerate(pieces):
        at += -(target.ctypes.data + at) % 64 + misalignment
        batch.src_ptrs[index] += start
        batch.dst_ptrs[index] += at
        batch.sizes[index] = size
        expected[at : at + size] = SOURCE[start : start + size]
        at += size
    source, stream = SOURCE.copy(), engine.new_stream()
    with mock.patch.object(cpu, "MIN_BYTES_PER_THREAD", bytes_per_thread):
        stream.submit(batch, len(pieces))
    stream.synchronize()
    assert stream.done()
    assert np.array_equal(target, expected)
    assert np.array_equal(SOURCE, source)


@pytest.mark.parametrize(
    ("idle", "store", "threads"),
    [(True, False, 16), (False, False, 8), (True, True, 2), (False, True, 2)],
)
def test_only_a_load_for_an_idle_model_takes_every_core(idle, store, threads):
    state = mock.Mock(return_value=not idle)
    with mock.patch("torch.get_num_threads", return_value=16):
        engine = cpu.CpuRuntime(state).create_copy_engine(
            device_to_cpu=store, host_memory_is_pinned=False, page_sizes=[]
        )
    state.return_value = idle
    batch, stream = engine.new_batch(1), engine.new_stream()
    batch.sizes[0] = 2**30
    together = threading.Barrier(threads)  # With one more or one fewer, some thread times out.
    with mock.patch.object(batch, "copy", side_effect=lambda *_: together.wait(10)) as copy:
        stream.submit(batch, 1)
        stream.synchronize()
    assert len(copy.call_args_list) == threads


def test_a_copy_whose_thread_cannot_start_lands_at_once_and_never_later():
    engine, target = cpu.CpuEngine(1, lambda: 1, False), np.zeros(SPACE, np.uint8)
    batch, stream = engine.new_batch(1), engine.new_stream()
    batch.src_ptrs[0], batch.dst_ptrs[0] = SOURCE.ctypes.data, target.ctypes.data
    batch.sizes[0] = SPACE
    no_thread = mock.patch("threading.Thread.start", side_effect=RuntimeError)
    with no_thread:
        stream.submit(batch, 1)
    assert stream.done() and np.array_equal(target, SOURCE)
    target[:] = 0
    engine.pool.submit(int).result()  # Its thread takes the older job first.
    assert not target.any()
