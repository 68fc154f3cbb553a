"""Decides which spills RAM takes, and ranks what has been stored. The keeper's loop owns it."""

import functools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Container, Sequence

from ...ipc.protocol import Cause, Span
from ...rules.privacy import Reach
from ...rules.worth import UNKNOWN, Kind
from ...tiers.context import Context
from ...tiers.ram.pool import CachedBlock, NamespacePool
from ...tiers.ram.ranking import Worth
from ...tiers.ram.tier import RamTier
from .peer import Peer
from .write_behind import Offer, WriteBehind

REMEMBERED_SPANS = 8192


class Admission:
    def __init__(self, ram: RamTier, writers: Sequence[WriteBehind], context: Context) -> None:
        self.ttl = math.inf
        self._ram, self._history, self._writers = ram, ram.history, writers
        self._clock, self._stats = context.clock, context.stats
        # Every rank sends the same spans, and a block is of use only with all of its shards.
        self._decided: OrderedDict[tuple[int, Cause, bytes], bool] = OrderedDict()

    def writers_for(self, peer: Peer) -> list[WriteBehind]:
        return [x for x in self._writers[: None if peer.may_share else 1] if x.store.limit]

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
        if peer.reach(span.reach) is Reach.ANY and (writers := self.writers_for(peer)):
            namespace, stores = pool.layout.namespace, [writer.store for writer in writers]
            lacking = {x.name for x in stores if not all(x.contains(namespace, span.keys))}
            if span.cause is not Cause.SPILL and not lacking:
                return False
            is_awaited = lacking.intersection(uses[0].bound_for) and not uses[0].is_fetched
            if span.cause is Cause.WRITE or is_awaited:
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
        offers, in_use = defaultdict[str, list[Offer]](list), list[CachedBlock]()
        # With no RAM to wait in, or no word of a request's end, it is now or never.
        can_wait, writers = self._ram.limit and not pool.spans_hosts, self.writers_for(peer)
        take_all = [x.store.name for x in writers if not (can_wait and x.ration.binds)]
        table, complete = self._history.table, list[int]()
        for span, blocks in spans:
            reach, uses = peer.reach(span.reach), self._history.by_tag.get(span.tag)
            for block in blocks:
                block.stored_for(reach)
            if span.cause or (uses and uses[0].used_at >= asked_at):
                parts = self._rank(span, blocks, filled)
                is_last = uses and span.position + len(span.keys) >= uses[-1].end
                complete += [span.tag] if is_last and span.cause is Cause.WRITE else []
            else:
                in_use += blocks
                parts = [(take_all, UNKNOWN, slice(0, None))]
            for names, kind, part in parts if reach is Reach.ANY else ():
                chance = table.chance(kind)
                own = enumerate(blocks[part], span.position + part.start)
                bound = [(x, span.tag, at, chance) for at, x in own] if names else []
                for name in names:
                    offers[name] += bound
        for writer in writers:
            writer.offer(pool, offers[writer.store.name])
            writer.close(complete)
        self._ram.touch([block for block in in_use if not block.dropped])

    def _rank(
        self, span: Span, blocks: list[CachedBlock], filled: Container[CachedBlock]
    ) -> list[tuple[Sequence[str], Kind, slice]]:
        """Of a request that has ended. Returns its parts, with the stores that are to get each."""
        parts, is_write = list[tuple[Sequence[str], Kind, slice]](), span.cause is Cause.WRITE
        for use, part in self._history.parts(span.tag, span.position, len(blocks)):
            # Any other has been used since, and is ranked by that.
            ranked = ((x, x.cohort.holder > 0) for x in blocks[part] if x.cohort)
            due = [x for x, is_pooled in ranked if x in filled or (is_pooled and not is_write)]
            self._ram.rank(due, use, use.holder * is_write, span.position + part.start)
            if is_write or not use.is_fetched:
                parts.append((use.bound_for, use.kind or UNKNOWN, part))
            use.is_fetched |= is_write
        return parts
