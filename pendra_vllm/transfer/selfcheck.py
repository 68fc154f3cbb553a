"""The check at each start: scratch blocks go from the pool to RAM and back, by both paths.

It runs on the model's thread before any request, when no block of the pool is in use.
"""

import mmap
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .copier import Copier
from .mappings import Hold, Mappings
from .outbound import Move
from .plan import Blocks

CHECK_BYTES = 32 << 20
CPU_CHECK_BYTES = 4 << 20  # There it comes out of the model's own memory, and no link is timed.
MAX_BLOCKS = 256
TIMEOUT_SECONDS = 20.0
_SEGMENT = -1
Bytes = NDArray[np.uint8]


class CheckFailed(Exception):
    pass


class Speeds(NamedTuple):
    """In bytes a second."""

    store: float
    load: float


def self_check(copier: Copier, mappings: Mappings) -> tuple[Speeds | None, Speeds]:
    """The speeds straight to the slots, unless they couldn't be pinned, and through the ring."""
    pool, size = copier.pool, CHECK_BYTES if copier.device.is_gpu else CPU_CHECK_BYTES
    groups = [number for number, pages in enumerate(pool.groups) if pages]
    # Some of each group. Block 0 is vLLM's null block.
    count = max(min(size // copier.slot_bytes, MAX_BLOCKS), len(groups))
    count = min(count, min(len(page) for pages in pool.groups for page in pages) - 1)
    blocks = np.stack([np.sort(np.resize(groups, count)), np.arange(1, count + 1)], 1)
    fd = os.memfd_create("pendra-check")
    os.ftruncate(fd, count * copier.slot_bytes)
    slots = np.frombuffer(mmap.mmap(fd, 0), np.uint8).reshape(count, -1)
    mappings.add(_SEGMENT, fd, count, copier.slot_bytes)
    mappings.wait_until_prepared(TIMEOUT_SECONDS)
    if (hold := mappings.hold([_SEGMENT] * count, range(count))) is None:
        raise CheckFailed("shared memory can't be mapped")
    try:
        with torch.inference_mode():  # As the pool was made.
            copier.inbound.load(blocks, hold, copier.marks.set())  # A kernel compiles, untimed.
            reached = all(hold.pinned) or not copier.ring.is_pinned
            direct = _round_trip(copier, blocks, hold, slots, by_ring=False) if reached else None
            unpinned = Hold(hold.addresses, [False] * count, set())
            return direct, _round_trip(copier, blocks, unpinned, slots, by_ring=True)
    finally:
        copier.outbound.recover()
        mappings.let_go(hold)
        mappings.remove(_SEGMENT)
        _clear(copier, blocks, slots)


def _pages(copier: Copier, blocks: Blocks, slots: Bytes) -> Iterator[tuple[torch.Tensor, Bytes]]:
    """Each page of the blocks, with its place in their slots, found without our planning."""
    for number, pages in enumerate(copier.pool.groups):
        first, last = np.searchsorted(blocks[:, 0], [number, number + 1])
        start = 0
        for page in pages:
            span = slice(start, start := start + page.shape[1])
            yield page[first + 1 : last + 1].view(torch.uint8), slots[first:last, span]


def _clear(copier: Copier, blocks: Blocks, slots: Bytes) -> None:
    """Noise could read as NaN, which some kernels carry in from a block's unwritten end."""
    with torch.inference_mode():
        for page, _ in _pages(copier, blocks, slots):
            page.zero_()


def _round_trip(copier: Copier, blocks: Blocks, hold: Hold, slots: Bytes, by_ring: bool) -> Speeds:
    path = "through the ring" if by_ring else "directly"
    noise = np.random.SFC64().random_raw(slots.size // 8).view(np.uint8).reshape(slots.shape)
    for page, expected in _pages(copier, blocks, noise):
        page.copy_(torch.from_numpy(expected))
    copier.marks.wait(mark := copier.marks.set())
    began = time.perf_counter()
    _store(copier, [Move(group, id, mark) for group, id in blocks.tolist()], hold, by_ring)
    store_seconds = time.perf_counter() - began
    used = copier.pool.block_bytes[blocks[:, 0]]
    if any((a[:size] != b[:size]).any() for a, b, size in zip(slots, noise, used, strict=True)):
        raise CheckFailed(f"blocks changed on their way to RAM, {path}")

    _clear(copier, blocks, slots)
    copier.marks.wait(mark := copier.marks.set())
    began = time.perf_counter()
    copier.inbound.load(blocks, hold, mark)
    load_seconds = time.perf_counter() - began
    for page, expected in _pages(copier, blocks, noise):
        if not np.array_equal(page.cpu().numpy(), expected):
            raise CheckFailed(f"blocks changed on their way to the pool, {path}")
    return Speeds(used.sum() / store_seconds, used.sum() / load_seconds)


def _store(copier: Copier, moves: list[Move], hold: Hold, by_ring: bool) -> None:
    outbound, deadline = copier.outbound, time.monotonic() + TIMEOUT_SECONDS
    if by_ring:
        outbound.advance(urgent=moves)
    for move, slot, pinned in zip(moves, hold.addresses, hold.pinned, strict=True):
        outbound.send(move, slot, pinned)
    while outbound.is_busy:
        if time.monotonic() > deadline:
            raise CheckFailed("a copy to RAM never ended")
        outbound.advance()
        time.sleep(0)
