"""RAM <-> pool throughput, planning included, beside one plain copy. Then what pinning costs."""

import argparse
import contextlib
import ctypes
import itertools
import mmap
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import psutil
import torch

from pendra_vllm.rules.units import GB, GIB, KIB, MIB
from pendra_vllm.transfer.copier import Copier
from pendra_vllm.transfer.device import Device
from pendra_vllm.transfer.mappings import Hold, Mappings
from pendra_vllm.transfer.outbound import Move
from pendra_vllm.transfer.plan import PoolPages, blocks_of
from pendra_vllm.transfer.ring import Ring
from tests.support.strict_cuda import StrictCard
from tests.support.torch_runtime import device_for

from . import measure
from .measure import BLOCK_BYTES, BLOCK_TOKENS, require

SEGMENT_SLOTS = 64 * MIB // BLOCK_BYTES
SEGMENT_BYTES = SEGMENT_SLOTS * BLOCK_BYTES
LAUNCHES = 400  # About as many as a step without a CUDA graph makes.


def new_segment() -> int:
    fd = os.memfd_create("pendra-benchmark")
    os.ftruncate(fd, SEGMENT_BYTES)
    mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE).close()  # As the keeper does.
    return fd


class Rig:
    """One prompt: scattered over a pool of twice its size, and side by side in segments."""

    def __init__(self, device: Device, count: int, page: int) -> None:
        self.size, self._device = count * BLOCK_BYTES, device
        shape, place = (BLOCK_BYTES // page, 2 * count, page), "cuda" if device.is_gpu else "cpu"
        self._pool = torch.zeros(shape, dtype=torch.uint8, device=place)
        self._blocks = np.random.default_rng(0).permutation(2 * count)[:count]
        self._plain = torch.zeros(self.size, dtype=torch.uint8, pin_memory=device.is_gpu)
        self._copier = Copier(device, PoolPages([list(self._pool)]), Ring(device, BLOCK_BYTES))
        self._mappings = Mappings(device, self._copier.ring.is_pinned)
        self._slots = list(
            zip(*(divmod(slot, SEGMENT_SLOTS) for slot in range(count)), strict=True)
        )
        for segment in set(self._slots[0]):
            self._mappings.add(segment, new_segment(), SEGMENT_SLOTS, BLOCK_BYTES)
        pinned = self._mappings.wait_until_prepared(60) and self._copier.ring.is_pinned
        require(pinned or not device.is_gpu, "the segments couldn't be pinned")

    def close(self) -> None:
        self._mappings.close()
        self._copier.ring.close()

    def copy(self, to_host: bool, by_ring: bool = False) -> None:
        hold, mark = self._mappings.hold(*self._slots), self._copier.marks.set()
        slots = Hold(hold.addresses, [False] * len(hold.pinned), set()) if by_ring else hold
        if to_host:
            outbound = self._copier.outbound
            for block, *slot in zip(
                self._blocks.tolist(), slots.addresses, slots.pinned, strict=True
            ):
                outbound.send(Move(0, block, mark), *slot)
            while not outbound.advance() and outbound.is_busy:
                time.sleep(0.0001)
        else:
            self._copier.inbound.load(blocks_of(self._blocks, [len(self._blocks)]), slots, mark)
        self._mappings.let_go(hold)

    def copy_raw(self, to_host: bool) -> None:
        span = self._pool.view(-1)[: self.size]
        target, source = (self._plain, span) if to_host else (span, self._plain)
        if self._device.is_gpu:
            target.copy_(source, non_blocking=True)
            self._device.synchronize()
        else:
            ctypes.memmove(target.data_ptr(), source.data_ptr(), self.size)

    def check_round_trip(self, by_ring: bool) -> None:
        """It warms both sides up, too."""
        words, blocks = self._pool.view(torch.int64), self._blocks.tolist()
        sent = words.random_()[:, blocks]
        self.copy(True, by_ring)
        self.copy_raw(to_host=True)
        words.zero_()
        self.copy(False, by_ring)
        require(torch.equal(words[:, blocks], sent), "the bytes changed on their way")
        self.copy_raw(to_host=False)


def copy_rows(device: Device, lengths: list[int], rounds: int) -> Iterator[list[str]]:
    yield ["copy", "tokens", "MiB", "pages, KiB", "Pendra, GB/s", "raw, GB/s", "ratio"]
    for tokens, page in itertools.product(lengths, (8 * KIB, 64 * KIB, 512 * KIB)):
        with contextlib.closing(Rig(device, tokens // BLOCK_TOKENS, page)) as rig:
            for by_ring in (False, True) if device.is_gpu else (False,):
                rig.check_round_trip(by_ring)
                for name, to_host in (("RAM to pool", False), ("pool to RAM", True)):
                    comparison = measure.Comparison(rig.size)
                    for _ in range(rounds):
                        ours = partial(rig.copy, to_host, by_ring)
                        comparison.run(ours, partial(rig.copy_raw, to_host))
                    sizes = f"{tokens:,}", f"{rig.size // MIB}", f"{page // KIB}"
                    yield [name + ", by the ring" * by_ring, *sizes, *comparison.cells()]


def pinning_rows(device: Device, place: str, size: int) -> Iterator[list[str]]:
    """A step here is many small launches and a wait, which is what the driver's lock delays."""
    mappings, segments = Mappings(device, pins=True), range(size // SEGMENT_BYTES)
    state, unmapped = torch.zeros(1024, device=place), threading.Event()

    def step() -> None:
        mappings.engine_stepped()
        for _ in range(LAUNCHES):
            state.add_(1)
        device.synchronize()

    def row(name: str, has_ended: Callable[[], bool], moved: int) -> list[str]:
        began, times = time.monotonic(), [measure.timed(step)]
        while not has_ended():
            require(time.monotonic() < began + 30, f"{name} never ended")
            times.append(measure.timed(step))
        rate = f"{moved / GB / (time.monotonic() - began):.1f}" if moved else "-"
        figures = statistics.mean(times), statistics.median(times), max(times)
        return [name, str(len(times)), *(f"{1000 * each:.2f}" for each in figures), rate]

    yield ["steps", "n", "mean, ms", "median, ms", "longest, ms", "GB/s"]
    fds = [new_segment() for _ in segments]
    step()
    until, spare = time.monotonic() + 1, device.spare_bytes()
    yield row("alone", lambda: time.monotonic() > until, 0)
    for segment, fd in enumerate(fds):
        mappings.add(segment, fd, SEGMENT_SLOTS, BLOCK_BYTES)
    yield row("while pinning", lambda: mappings.wait_until_prepared(0), size)
    taken = spare - device.spare_bytes()
    for segment in segments:
        mappings.remove(segment, unmapped.set if segment == segments[-1] else lambda: None)
    yield row("while giving back", unmapped.is_set, size)
    mappings.close()
    print(
        f"\nPinning {size / GIB:.1f} GiB of small pages took {taken / MIB:.1f} MiB of the device."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=measure.whole_blocks, nargs="+", default=[2048, 8192])
    parser.add_argument("--rounds", type=measure.positive, default=21)
    options = parser.parse_args()
    place = "cuda" if torch.cuda.is_available() else "cpu"
    device = device_for(place)
    if device.is_gpu:
        print(f"{torch.cuda.get_device_name()}. Raw is one large pinned copy.")
    else:
        print("No GPU. Raw is one memcpy, in one thread; the engine may use several.")
    print(f"Copy engine: {type(device.runtime).__name__}. {measure.machine()}.")
    measure.print_table(*copy_rows(device, options.tokens, options.rounds))
    print(
        f"\nMedian (least-most) of {options.rounds} interleaved rounds. "
        "Target: 90% or more, without the ring.",
        flush=True,
    )
    size = min(8, max(psutil.virtual_memory().available // GIB // 4, 1)) * GIB
    if not device.is_gpu:
        print("\nThe rest is a rehearsal on a stand-in for CUDA, and says nothing of a GPU.")
        device, size = StrictCard(free_bytes=GIB), 512 * MIB
    measure.print_table(*pinning_rows(device, place, size))


if __name__ == "__main__":
    main()
