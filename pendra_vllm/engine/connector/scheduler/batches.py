"""Gathers the blocks to store into batches, and knows which of them the pool must keep a while.

The scheduler's thread owns it. It knows no request, so any block of the pool can be offered.
"""

import itertools
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np
from vllm.v1.kv_offload.base import LoadStoreSpec

from ....ipc import protocol as p
from ....rules.units import MIB
from ..jobs import StoreBatch

# Decoding makes a few blocks at each step, and a batch has its own cost on every rank.
GATHER_SECONDS = 0.1
GATHER_BLOCKS = 256
# For each rank. Small enough to stream through the RAM tier, and otherwise few.
MIN_LEASE_BYTES, MAX_LEASE_BYTES, LEASES_IN_RAM = 32 * MIB, 512 * MIB, 64


@dataclass(eq=False)
class Offer(LoadStoreSpec):
    span: p.Span
    on_end: Callable[[], None]  # Whether or not it was stored: the keeper alone knows that.


@dataclass
class _Gathered:
    opened_at: float = 0.0
    offers: list[Offer] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    unfenced: set[int] = field(default_factory=set)
    reports: int = 0


class Batches:
    def __init__(self, ranks: int) -> None:
        self.slot_bytes = MIN_LEASE_BYTES  # The largest, once the workers have reported.
        self._ranks = ranks
        self._ids = itertools.count(-1, -1)  # vLLM's own count up, in the same reports.
        self._open = _Gathered()
        self._sent: dict[int, _Gathered] = {}

    @property
    def pending(self) -> bool:
        return bool(self._sent or self._open.offers)

    def add(self, offer: Offer, groups: list[int], ids: list[int]) -> None:
        """For each key, its group's number and its block. They must be whole by the next `take`."""
        batch = self._open
        batch.opened_at = batch.opened_at or time.monotonic()
        batch.offers.append(offer)
        batch.groups += groups
        batch.ids += ids
        batch.unfenced.update(ids)

    def take(
        self, written: set[int], hurry: bool, ram_blocks: int = 0
    ) -> tuple[StoreBatch | None, set[int]]:
        """For a step that writes these blocks: a batch if one is due, and the blocks to fence."""
        batch, sending = self._open, None
        if batch.offers and (
            hurry
            or len(batch.ids) >= GATHER_BLOCKS
            or time.monotonic() - batch.opened_at >= GATHER_SECONDS
            or not batch.unfenced.isdisjoint(written)
        ):
            blocks = np.array([batch.groups, batch.ids], np.int64).T
            leases = list(self._leases(batch.offers, ram_blocks))
            sending = StoreBatch(next(self._ids), blocks, leases)
            self._sent[sending.id], self._open = batch, _Gathered()
        overwritten: set[int] = set()
        for batch in self._sent.values():
            if common := batch.unfenced & written:
                batch.unfenced -= common
                overwritten |= common
        return sending, overwritten

    def _leases(self, offers: list[Offer], ram_blocks: int) -> Iterator[tuple[bytes, int]]:
        """Encoded here, once for all ranks."""
        size = min(ram_blocks // LEASES_IN_RAM, MAX_LEASE_BYTES // self.slot_bytes)
        size, count = max(size, MIN_LEASE_BYTES // self.slot_bytes, 1), 0
        spans: list[p.Span] = []
        for offer in offers:
            span, start = offer.span, 0
            while keys := span.keys[start : start + size - count]:
                spans.append(p.Span(keys, span.reach, span.tag, span.position + start, span.salt))
                start, count = start + len(keys), count + len(keys)
                if count == size:
                    yield msgspec.msgpack.encode(p.Reserve(spans)), count
                    spans, count = [], 0
        if spans:
            yield msgspec.msgpack.encode(p.Reserve(spans)), count

    def reported(self, id: int, ranks: int) -> None:
        self._sent[id].reports += ranks
        if self._sent[id].reports == self._ranks:
            self._end(self._sent.pop(id))

    def drop_unsent(self, tags: Container[int] | None = None) -> None:
        """Of these requests, or of all."""
        batch, self._open, dropped, start = self._open, _Gathered(), _Gathered(), 0
        for offer in batch.offers:
            own = slice(start, start := start + len(offer.span.keys))
            if tags is None or offer.span.tag in tags:
                dropped.offers.append(offer)
            else:
                self.add(offer, batch.groups[own], batch.ids[own])
        self._end(dropped)

    def tags_in_flight(self) -> set[int]:
        return {offer.span.tag for batch in self._sent.values() for offer in batch.offers}

    def _end(self, batch: _Gathered) -> None:
        for offer in batch.offers:
            offer.on_end()
