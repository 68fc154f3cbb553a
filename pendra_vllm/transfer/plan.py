"""Turns blocks and slots into the fewest copies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .device import Addresses


class Slots(NamedTuple):
    """For each block: its slot's address (0 to leave it out), and the slot's host registration."""

    addresses: Addresses
    registrations: Addresses


class Pieces(NamedTuple):
    device: Addresses
    host: Addresses
    sizes: Addresses


class DeviceBlocks:
    """Where a job's blocks lie in the pool. In a slot, a block's pages stand end to end."""

    def __init__(self, groups: Sequence[tuple[Addresses, Addresses]]) -> None:
        """For each KV group: addresses as (blocks, pages), and the size of each page."""
        blocks = [len(addresses) for addresses, _ in groups]
        self._device = np.concatenate([addresses.ravel() for addresses, _ in groups])
        self._sizes = np.concatenate([np.tile(s, len(a)) for a, s in groups])
        self._offsets = np.concatenate([np.tile(s.cumsum() - s, len(a)) for a, s in groups])
        self._pages = np.repeat([len(sizes) for _, sizes in groups], blocks)
        self._starts = np.concatenate([[0], self._pages.cumsum()])
        self.block_bytes: Addresses = np.repeat([sizes.sum() for _, sizes in groups], blocks)

    def pieces(self, first: int, slots: Slots) -> Pieces:
        """Of the blocks from `first` on, merged where they are adjacent at both ends."""
        last = first + len(slots.addresses)
        span, pages = slice(self._starts[first], self._starts[last]), self._pages[first:last]
        bases = slots.addresses.repeat(pages)
        wanted = bases != 0
        device, sizes = self._device[span][wanted], self._sizes[span][wanted]
        host = (bases + self._offsets[span])[wanted]
        registrations = slots.registrations.repeat(pages)[wanted]
        begins = np.ones(len(sizes), bool)
        begins[1:] = (
            (device[:-1] + sizes[:-1] != device[1:])
            | (host[:-1] + sizes[:-1] != host[1:])
            | (registrations[:-1] != registrations[1:])  # CUDA refuses a copy across two.
        )
        if begins.all():
            return Pieces(device, host, sizes)
        starts = np.flatnonzero(begins)
        return Pieces(device[starts], host[starts], np.add.reduceat(sizes, starts))


def join(parts: Sequence[Pieces]) -> Pieces:
    return parts[0] if len(parts) == 1 else Pieces(*map(np.concatenate, zip(*parts, strict=True)))
