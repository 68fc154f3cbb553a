"""Our host copy kernel beside plain `memmove`, in two threads each, on scattered pieces."""

import ctypes
import mmap
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from pendra_vllm.transfer.kernels.cpu import CpuEngine
from pendra_vllm.transfer.runtime import Addresses

from . import measure

BYTES, ROUNDS = 128 << 20, 9


def by_kernel(engine: CpuEngine, *pieces: Addresses) -> None:
    batch, stream = engine.new_batch(len(pieces[0])), engine.new_stream()
    batch.dst_ptrs[:], batch.src_ptrs[:], batch.sizes[:] = pieces
    stream.submit(batch, len(pieces[0]))
    stream.synchronize()


def by_memmove(helper: ThreadPoolExecutor, *pieces: Addresses) -> None:
    def half(first: int) -> None:
        list(map(ctypes.memmove, *(column[first::2].tolist() for column in pieces)))

    other = helper.submit(half, 1)
    half(0)
    other.result()


def run_python() -> None:
    """As a model's thread does between its kernel launches."""
    while True:
        for _ in range(2000):
            pass
        time.sleep(0)


def main() -> None:
    target, source = (np.frombuffer(mmap.mmap(-1, BYTES), np.uint8) for _ in range(2))
    target[:], source[:], random = 1, 2, np.random.default_rng(0)
    ways = (
        partial(by_kernel, CpuEngine(2, lambda: 2, True)),
        partial(by_memmove, ThreadPoolExecutor(1)),
    )
    rows = [["piece", "another thread", "kernel, GB/s", "memmove, GB/s"]]
    for other in ("idle", "runs Python"):
        if other != "idle":
            threading.Thread(target=run_python, daemon=True).start()
        for size in (8 << 10, 64 << 10, 2 << 20):
            ends = [
                x.ctypes.data + random.permutation(BYTES // size) * size for x in (target, source)
            ]
            sizes = np.full(BYTES // size, size)
            times = [
                [measure.timed(partial(way, *ends, sizes)) for way in ways] for _ in range(ROUNDS)
            ]
            speeds = (BYTES / statistics.median(own) / 1e9 for own in zip(*times, strict=True))
            rows.append([f"{size >> 10:,} KiB", other, *(f"{speed:.1f}" for speed in speeds)])
    measure.print_table(*rows)
    print(f"{measure.machine()}.")


if __name__ == "__main__":
    main()
