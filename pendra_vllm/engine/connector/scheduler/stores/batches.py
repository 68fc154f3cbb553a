"""Gathers the blocks to store into batches, and knows which of them the pool must keep a while.

The scheduler's thread owns it. It knows no request, so any block of the pool can be offered.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np
from msgspec.structs import replace
from vllm.v1.kv_offload.base import LoadStoreSpec

from .....ipc import protocol as p
from .....rules.units import MIB
from ...jobs import StoreBatch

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

    def add(self, offer: Offer, groups: list[int], ids: list[int], is_urgent: bool = False) -> None:
        """For each key, its group's number and its block. They must be whole by the next `take`."""
        batch = self._open
        batch.opened_at = -math.inf if is_urgent else batch.opened_at or time.monotonic()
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
        least = min(MIN_LEASE_BYTES // self.slot_bytes, ram_blocks // 4 or p.MAX_KEYS)
        size, count = max(size, least, 1), 0
        spans: list[p.Span] = []
        for offer in offers:
            span, start = offer.span, 0
            while keys := span.keys[start : start + size - count]:
                spans.append(replace(span, keys=keys, position=span.position + start))
                start, count = start + len(keys), count + len(keys)
                if count == size:
                    yield msgspec.msgpack.encode(p.Reserve(spans)), count
                    spans, count = [], 0
        if spans:
            yield msgspec.msgpack.encode(p.Reserve(spans)), count

    def reported(self, id: int, ranks: int | None = None) -> None:
        """By so many ranks, or by all."""
        self._sent[id].reports += ranks or self._ranks
        if self._sent[id].reports == self._ranks:
            self._end(self._sent.pop(id))

    def drop_unsent(self, salt: bytes | None = None) -> None:
        """Of this tenant, or of all."""
        batch, self._open, dropped, start = self._open, _Gathered(), _Gathered(), 0
        for offer in batch.offers:
            own = slice(start, start := start + len(offer.span.keys))
            if salt in (None, offer.span.salt):
                dropped.offers.append(offer)
            else:
                self.add(offer, batch.groups[own], batch.ids[own])
        self._end(dropped)

    def tags(self, salt: bytes | None = None) -> set[int]:
        """Of this tenant's offers, or of all. From any thread."""
        batches = [self._open, *list(self._sent.values())]  # In the order that an offer takes.
        spans = [offer.span for batch in batches for offer in list(batch.offers)]
        return {span.tag for span in spans if salt in (None, span.salt)}

    def _end(self, batch: _Gathered) -> None:
        for offer in batch.offers:
            offer.on_end()
