"""The stand-in for CUDA notices each thing that it is there to forbid."""

import numpy as np
import pytest
import torch

from ..support import strict_cuda
from ..support.strict_cuda import StrictCard

PAGE = 4096


class Bench:
    """Two registrations of 16 pages, side by side, and 32 pages that aren't pinned."""

    def __init__(self):
        self.card, self.pool = StrictCard(delay=0), torch.zeros(64 * PAGE, dtype=torch.uint8)
        self.card.hold_pool(self.pool.untyped_storage())
        self.memory = np.ones(64 * PAGE, np.uint8)
        self.host = self.memory.ctypes.data
        self.card.registered = {self.host: 16 * PAGE, self.host + 16 * PAGE: 16 * PAGE}
        self.engine = self.card.create_copy_engine(
            device_to_cpu=False, host_memory_is_pinned=True, page_sizes=[PAGE]
        )
        self.stream = self.engine.new_stream()

    def load(self, offset=0, pieces=16, size=8):
        batch = self.engine.new_batch(pieces)
        batch.src_ptrs[:], batch.dst_ptrs[:] = self.host + offset, self.pool.data_ptr()
        batch.sizes[:] = size
        self.stream.submit(batch, pieces)
        return batch

    def compute(self):
        with self.card.computing():
            self.pool += 3


def rewrite_descriptors(bench):
    bench.card.computes_until = strict_cuda.time.monotonic() + 0.2
    bench.stream.wait_for_compute()
    bench.load().sizes[0] = 16


MISUSES = {
    "unpinned memory given to the kernel": lambda b: b.load(40 * PAGE),
    "a copy across a registration's edge": lambda b: b.load(16 * PAGE - 4),
    "unregistered under a copy": lambda b: (b.load(), b.card.unregister_host(b.host)),
    "unmapped under a copy": lambda b: (b.load(), b.card.before_unmapping(b.host, PAGE)),
    "unmapped while registered": lambda b: b.card.before_unmapping(b.host, PAGE),
    "a copy didn't wait for the model": lambda b: (b.compute(), b.load(size=PAGE)),
    "an oversized batch": lambda b: b.load(pieces=strict_cuda.MAX_PIECES + 1),
    "too many streams": lambda b: [b.engine.new_stream() for _ in range(strict_cuda.MAX_STREAMS)],
    "descriptors changed under a copy": rewrite_descriptors,
}


@pytest.fixture
def bench():
    yield (bench := Bench())
    bench.card.close()


@pytest.mark.parametrize("violation", MISUSES)
def test_a_misuse_is_noticed(bench, violation):
    MISUSES[violation](bench)
    bench.stream.synchronize()
    assert violation in bench.card.violations


def test_a_copy_is_asynchronous_and_proper_use_is_no_violation(bench):
    bench.compute()
    bench.card.computes_until += 0.5
    bench.stream.wait_for_compute()
    bench.load(size=PAGE)
    assert (bench.stream.done(), int(bench.pool[0])) == (False, 3)
    bench.stream.synchronize()
    assert int(bench.pool[0]) == 1
    bench.card.unregister_host(bench.host)
    assert bench.card.violations == []
