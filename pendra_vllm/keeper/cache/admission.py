"""Decides which spills RAM takes, and ranks what has been stored. The keeper's loop owns it."""

import math
from collections import OrderedDict
from collections.abc import Container

from ...ipc.protocol import Cause, Span
from ...rules.privacy import Reach
from ...rules.worth import UNKNOWN
from ...tiers.base import Store
from ...tiers.context import Context
from ...tiers.ram.pool import CachedBlock, NamespacePool
from ...tiers.ram.ranking import Worth
from ...tiers.ram.tier import RamTier
from .peer import Peer
from .write_behind import Offer, WriteBehind

REMEMBERED_SPANS = 8192


class Admission:
    def __init__(
        self, ram: RamTier, store: Store, write_behind: WriteBehind, context: Context
    ) -> None:
        self.ttl = math.inf
        self._ram, self._history, self._store = ram, ram.history, store
        self._write_behind, self._clock, self._stats = write_behind, context.clock, context.stats
        # Every rank sends the same spans, and a block is of use only with all of its shards.
        self._decided: OrderedDict[tuple[int, Cause, bytes], bool] = OrderedDict()

    def admit(self, peer: Peer, pool: NamespacePool, spans: list[Span]) -> list[bool]:
        admitted, price = [], None
        for span in spans:
            name = span.tag, span.cause, span.keys[0]
            if span.cause is not Cause.IN_USE and name not in self._decided:
                price = price or self._ram.price(pool, sum(len(x.keys) for x in spans) // 2 + 1)
                self._decided[name] = self._is_wanted(peer, pool, span, price)
            admitted.append(self._decided.get(name, True))
        while len(self._decided) > REMEMBERED_SPANS:
            self._decided.popitem(last=False)
        return admitted

    def _is_wanted(self, peer: Peer, pool: NamespacePool, span: Span, price: Worth) -> bool:
        uses = [use for use, _ in self._history.parts(span.tag, span.position, len(span.keys))]
        if not uses or self._clock() - uses[0].used_at >= self.ttl:
            return False
        if peer.reach(span.reach) is Reach.ANY and self._store.limit:
            is_saved = all(self._store.contains(pool.layout.namespace, span.keys))
            if span.cause is not Cause.SPILL and is_saved:
                return False
            if span.cause is Cause.WRITE or (uses[0].is_bound_for_store and not is_saved):
                return True
        if not self._ram.limit:
            return False
        if max(self._ram.worth(use, span.position) for use in uses).beats(price):
            return True
        self._stats.skipped_stores["ram"]["low_worth"] += len(span.keys)
        return False

    def stored(
        self,
        peer: Peer,
        pool: NamespacePool,
        spans: list[tuple[Span, list[CachedBlock]]],
        filled: Container[CachedBlock],
        asked_at: float,
    ) -> None:
        """The last shard of a lease has landed. `filled` leaves out what RAM had before."""
        offers: list[Offer] = []
        in_use: list[CachedBlock] = []
        # With no RAM to wait in, or no word of a request's end, it is now or never.
        can_wait = self._ram.limit and not pool.spans_hosts
        table, writes_all = self._history.table, not (can_wait and self._write_behind.ration.binds)
        for span, blocks in spans:
            reach, chances = peer.reach(span.reach), list[tuple[slice, float]]()
            for block in blocks:
                block.widen_reach(reach)
                block.set_ahead(False)
            parts = list(self._history.parts(span.tag, span.position, len(blocks)))
            if span.cause is Cause.IN_USE and not (parts and parts[0][0].used_at >= asked_at):
                in_use += blocks
                chances += [(slice(len(blocks)), table.chance(UNKNOWN))] * writes_all
                parts = []
            holder = parts[0][0].holder if parts and span.cause is Cause.WRITE else 0
            for use, part in parts:
                # Any other has been used since, and is ranked by that.
                own = [
                    block
                    for block in blocks[part]
                    if block.cohort and (block in filled or (block.cohort.holder and not holder))
                ]
                self._ram.rank(own, use, holder, span.position + part.start)
                if use.is_bound_for_store or span.cause is Cause.WRITE:
                    chances.append((part, table.chance(use.kind or UNKNOWN)))
                use.is_bound_for_store &= span.cause is not Cause.WRITE
            for part, chance in chances if reach is Reach.ANY else ():
                places = range(span.position, span.position + len(blocks))[part]
                offers += [
                    (x, span.tag, at, chance) for x, at in zip(blocks[part], places, strict=True)
                ]
        self._write_behind.offer(pool, offers)
        self._ram.touch([block for block in in_use if not block.dropped])
