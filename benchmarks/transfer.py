"""RAM <-> pool throughput, planning included, beside one plain copy of the same bytes."""

import argparse
import contextlib
import ctypes
import itertools
import mmap
import os
from functools import partial

import numpy as np
import torch

from pendra_vllm.rules.units import KIB, MIB
from pendra_vllm.transfer.copier import Copier
from pendra_vllm.transfer.device import Runtime
from pendra_vllm.transfer.mappings import Mappings
from tests.support.torch_runtime import runtime_for

from . import measure
from .measure import BLOCK_BYTES, BLOCK_TOKENS, PAGE_BYTES, require

SEGMENT_SLOTS = 64 * MIB // BLOCK_BYTES  # The smallest segments, so the most to plan.


class Rig:
    """One prompt: scattered over a pool of twice its size, and side by side in segments."""

    def __init__(self, runtime: Runtime, device: str, count: int, page: int) -> None:
        layers = BLOCK_BYTES // page
        self.size = count * BLOCK_BYTES
        self._on_gpu = device == "cuda"
        self._pool = torch.zeros((layers, 2 * count, page), dtype=torch.uint8, device=device)
        self._blocks = np.random.default_rng(0).permutation(2 * count)[:count]
        self._plain = torch.zeros(self.size, dtype=torch.uint8, pin_memory=self._on_gpu)
        self._copier = Copier(runtime, [page] * layers)
        self._mappings = Mappings(runtime)
        self._segments = [slot // SEGMENT_SLOTS for slot in range(count)]
        self._indexes = [slot % SEGMENT_SLOTS for slot in range(count)]
        for segment in range(self._segments[-1] + 1):
            fd = os.memfd_create("pendra-benchmark")
            os.ftruncate(fd, SEGMENT_SLOTS * BLOCK_BYTES)
            mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE).close()  # As the keeper does.
            self._mappings.add(segment, fd, SEGMENT_SLOTS, BLOCK_BYTES)
        measure.wait_until(lambda: self._mappings.prepared, "the segments' pinning")

    def close(self) -> None:
        self._mappings.close()

    def copy(self, to_host: bool) -> None:
        _, pool_size, page = self._pool.shape
        blocks = measure.pool_blocks(self._pool.data_ptr(), pool_size, self._blocks, page)
        hold = self._mappings.hold(self._segments, self._indexes)
        assert hold is not None
        require(hold.pinned or not self._on_gpu, "the segments couldn't be pinned")
        pieces = blocks.pieces(0, hold.slots)
        copied = self._copier.start(pieces, to_host=to_host, pinned=hold.pinned).finish()
        self._mappings.let_go(hold)
        require(copied, "a copy failed")

    def copy_raw(self, to_host: bool) -> None:
        span = self._pool.view(-1)[: self.size]
        target, source = (self._plain, span) if to_host else (span, self._plain)
        if self._on_gpu:
            target.copy_(source, non_blocking=True)
            torch.cuda.synchronize()
        else:
            ctypes.memmove(target.data_ptr(), source.data_ptr(), self.size)

    def check_round_trip(self) -> None:
        """It warms both sides up, too."""
        words, blocks = self._pool.view(torch.int64), self._blocks.tolist()
        sent = words.random_()[:, blocks]
        self.copy(to_host=True)
        self.copy_raw(to_host=True)
        words.zero_()
        self.copy(to_host=False)
        require(torch.equal(words[:, blocks], sent), "the bytes changed on their way")
        self.copy_raw(to_host=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=measure.whole_blocks, nargs="+", default=[2048, 8192])
    parser.add_argument("--rounds", type=measure.positive, default=21)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    runtime = runtime_for(device)
    if device == "cuda":
        print(f"{torch.cuda.get_device_name()}. Raw is one large pinned copy.")
    else:
        print("No GPU. Raw is one memcpy, in one thread; the engine may use several.")
    print(f"Copy engine: {type(runtime).__module__}.{type(runtime).__name__}. {measure.machine()}.")
    rows = [["copy", "tokens", "MiB", "pieces, KiB", "Pendra, GB/s", "raw, GB/s", "ratio"]]
    for tokens, page in itertools.product(options.tokens, (64 * KIB, PAGE_BYTES)):
        with contextlib.closing(Rig(runtime, device, tokens // BLOCK_TOKENS, page)) as rig:
            rig.check_round_trip()
            for name, to_host in (("RAM to pool", False), ("pool to RAM", True)):
                comparison = measure.Comparison(rig.size)
                for _ in range(options.rounds):
                    comparison.run(partial(rig.copy, to_host), partial(rig.copy_raw, to_host))
                sizes = f"{tokens:,}", f"{rig.size // MIB}", f"{page // KIB}"
                rows.append([name, *sizes, *comparison.cells()])
    measure.print_table(*rows)
    print(f"\nMedian (least-most) of {options.rounds} interleaved rounds. Target: 90% or more.")


if __name__ == "__main__":
    main()
