"""Decides which spills RAM takes, and ranks what has been stored. The keeper's loop owns it."""

import functools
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
        if not any(span.cause for span in spans):
            return [True] * len(spans)
        admitted, slots = [], sum(len(span.keys) for span in spans) // 2 + 1
        price_of = functools.cache(functools.partial(self._ram.price, pool, slots))
        for span in spans:
            name = span.tag, span.cause, span.keys[0]
            if span.cause is not Cause.IN_USE and name not in self._decided:
                is_capped = self._ram.is_past_share(span.salt, slots * pool.block_bytes)
                price = price_of(span.salt if is_capped else None)
                self._decided[name] = self._is_wanted(peer, pool, span, price)
            admitted.append(self._decided.get(name, True))
        while len(self._decided) > REMEMBERED_SPANS:
            self._decided.popitem(last=False)
        return admitted

    def _is_wanted(self, peer: Peer, pool: NamespacePool, span: Span, price: Worth) -> bool:
        uses = [use for use, _ in self._history.parts(span.tag, span.position, len(span.keys))]
        if not uses or self._clock() - uses[0].used_at >= self.ttl:
            return False
        if span.keys[0] in self._ram.kept.keys.get(pool.layout.namespace, ()):
            return True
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
        self._stats.note_skip("ram", "low_worth", pool.layout.namespace, span.keys)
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
        offers, in_use = list[Offer](), list[CachedBlock]()
        # With no RAM to wait in, or no word of a request's end, it is now or never.
        can_wait = self._ram.limit and not pool.spans_hosts
        writes_all = not (can_wait and self._write_behind.ration.binds)
        chance = self._history.table.chance(UNKNOWN)
        for span, blocks in spans:
            reach, uses = peer.reach(span.reach), self._history.by_tag.get(span.tag)
            for block in blocks:
                block.stored_for(reach)
            if span.cause or (uses and uses[0].used_at >= asked_at):
                bound = self._rank(span, blocks, filled)
                offers += bound if reach is Reach.ANY else ()
                continue
            in_use += blocks
            if writes_all and reach is Reach.ANY:
                offers += [(x, span.tag, at, chance) for at, x in enumerate(blocks, span.position)]
        self._write_behind.offer(pool, offers)
        self._ram.touch([block for block in in_use if not block.dropped])

    def _rank(
        self, span: Span, blocks: list[CachedBlock], filled: Container[CachedBlock]
    ) -> list[Offer]:
        """Of a request that has ended. Returns those that are bound for the store."""
        offers, is_write = list[Offer](), span.cause is Cause.WRITE
        for use, part in self._history.parts(span.tag, span.position, len(blocks)):
            own, position = blocks[part], span.position + part.start
            # Any other has been used since, and is ranked by that.
            ranked = ((x, x.cohort.holder > 0) for x in own if x.cohort)
            due = [x for x, is_pooled in ranked if x in filled or (is_pooled and not is_write)]
            self._ram.rank(due, use, use.holder * is_write, position)
            if use.is_bound_for_store or is_write:
                chance = self._history.table.chance(use.kind or UNKNOWN)
                offers += [(x, span.tag, at, chance) for at, x in enumerate(own, position)]
            use.is_bound_for_store &= not is_write
        return offers
