"""RAM and the stores as one cache: lookups, request ends, expiry. The keeper's loop owns it."""

import math
from collections.abc import Callable, Iterator

from ...ipc.protocol import MAX_KEYS, Found, Lookup, RequestEnded, RequestStarted, SharedState, Tier
from ...rules.privacy import Reach
from ...rules.reasons import Reason
from ...rules.worth import UNKNOWN
from ...tiers.base import Erasure, Store
from ...tiers.context import Context
from ...tiers.history import Shape, Use
from ...tiers.keyring import Keyring
from ...tiers.ram.pool import CachedBlock, NamespacePool
from ...tiers.ram.tier import RamTier
from ...tiers.shared.store import SharedStore
from ...tiers.stores import Stores
from ..insight.misses import Misses
from ..insight.shadows import Shadows
from .admission import Admission
from .keeps import Keeps
from .leases import Leases
from .peer import Peer
from .read_ahead import ReadAhead
from .reads import Reads
from .sharing import Sharing
from .write_behind import Offer, WriteBehind

# Engines that serve more than this share of each other's later turns need each other's blocks.
MOST_CROSSING, CROSSING_TURNS = 0.2, 32


class Cache:
    def __init__(self, context: Context, store: Store, shared: SharedStore | None = None) -> None:
        """`store` is the disk."""
        self.clock, self.wall_clock, self.jobs, self.stats = context
        self.store, self.shared = store, shared or SharedStore(context, Keyring(context))
        stores = Stores(store, self.shared)
        self.peers: dict[Peer, None] = {}
        self.sharing = Sharing(self.peers, context, lambda: self.leases.memory_is_ready())
        self.ram = ram = RamTier(self.clock, self.stats, self.sharing)
        self.write_behind = WriteBehind(ram, store, context)
        self.writers = self.write_behind, WriteBehind(ram, self.shared, context)
        self.admission, reads = Admission(ram, self.writers, context), Reads(ram, stores)
        self.leases: Leases = Leases(ram, stores, self.admission, reads, context)
        self.read_ahead = ReadAhead(ram, store, reads, self.leases, self.peers, self.clock)
        self.keeps = Keeps(ram, store, self.write_behind, context)
        self.misses = Misses(ram, stores, context)
        self.shadows = Shadows(ram, store, self.peers, context)

    @property
    def engines(self) -> list[Peer]:
        return [peer for peer in self.peers if peer.is_engine]

    @property
    def has_work(self) -> bool:
        return self.ram.has_work or self.store.has_work or bool(self.keeps.chores)

    @property
    def pending_writes(self) -> int:
        return max(writer.pending_blocks for writer in self.writers) + self.leases.storing_blocks()

    def until(self, check: Callable[[], object], seconds: float) -> Iterator[None]:
        """For a deferred reply: yields until that holds, or the time is up."""
        deadline = self.clock() + seconds
        while not check() and self.clock() <= deadline:
            yield

    def uses_ram(self, peer: Peer) -> bool:
        return peer.policy.mode != "off" and self.ram.limit > 0

    def disconnect(self, peer: Peer) -> None:
        del self.peers[peer]
        self.leases.disconnect(peer)
        self.ram.pool_ended(peer.holder)

    def advance(self, is_stopping: bool = False) -> None:
        """Call after anything that may have freed a slot or finished a job."""
        self.keeps.advance()
        self.leases.advance()
        for writer in self.writers:
            writer.advance(is_stopping or self.leases.wants_slots)
        self.leases.advance()  # The write-behind may have let slots go.
        if not self.ram.is_shrinking:
            self.ram.trim()
        if not (is_stopping or self.ram.is_shrinking):
            self.read_ahead.advance()

    def _is_shared(self, pool: NamespacePool) -> bool:
        return sum(peer.pool is pool and peer.is_scheduler for peer in self.peers) > 1

    def _mirrors(self, pool: NamespacePool) -> bool:
        """Whether RAM repeats the engines' pools. Keepers on other hosts hear of no request."""
        return pool.spans_hosts or (pool.crossing > MOST_CROSSING and self._is_shared(pool))

    def _room(self, peer: Peer, pool: NamespacePool) -> int:
        passes_through = not self.uses_ram(peer) and not self.write_behind.ration.binds
        return MAX_KEYS if passes_through or self._mirrors(pool) else self.ram.room(pool)

    def lookup(self, peer: Peer, id: int, pool: NamespacePool, request: Lookup) -> None:
        """It waits for the shared store only if the engine has chosen to."""

        def answer() -> None:
            if peer in self.peers:
                self._answer(peer, id, pool, request)

        if request.shared_from is None or not self._may_share(peer, pool, request.reach):
            self._answer(peer, id, pool, request)
        else:
            self.shared.find(pool.layout, request.salt, request.keys[request.shared_from :], answer)

    def _may_share(self, peer: Peer, pool: NamespacePool, reach: Reach) -> bool:
        has_room = self.ram.capacity >= pool.block_bytes
        return reach is Reach.ANY and peer.may_share and has_room

    def _answer(self, peer: Peer, id: int, pool: NamespacePool, request: Lookup) -> None:
        keys, namespace, reach = request.keys, pool.layout.namespace, peer.reach(request.reach)
        uses_ram, may_use_store = self.uses_ram(peer), reach is Reach.ANY
        absent = [None] * len(keys)
        blocks = pool.blocks.get_all(keys) if uses_ram or may_use_store else absent
        can_read = may_use_store and self.ram.capacity >= pool.block_bytes
        extents = self.store.contains(namespace, keys, readable=True) if can_read else absent
        # With no RAM tier, a block in the buffer is on its way to or from the disk.
        none, saved, held = int(Tier.NONE), int(Tier.DISK), int(Tier.RAM if uses_ram else Tier.DISK)
        tiers = bytes(
            held if block and not (block.missing or block.is_ahead) else saved if extent else none
            for extent, block in zip(extents, blocks, strict=True)
        )
        present, asked = list(filter(None, blocks)), may_use_store and self.store.limit > 0
        found = Found(tiers, uses_ram, asked, reach, self.store.read_rate)
        found.ram_blocks = self.ram.tenant_limit // pool.block_bytes * uses_ram
        found.room = self._room(peer, pool)
        if self.shared.limit and self._may_share(peer, pool, reach):
            found.shared = SharedState(self.shared.round_trip, self.shared.read_rate)
            if (first := request.shared_from) is not None:
                far = zip(tiers[first:], self.shared.contains(namespace, keys[first:]), strict=True)
                found.tiers = tiers[:first] + bytes(x or Tier.SHARED * bool(y) for x, y in far)
        if saved in tiers:
            found.read_ahead = sum(block.is_ahead and not block.missing for block in present)
        peer.reply(id, found)
        if uses_ram:
            self.ram.touch(present if may_use_store else [x for x in present if not x.is_ahead])
        if may_use_store:
            self.store.touch(namespace, keys)
        if uses_ram and request.read_from is not None and saved in tiers[request.read_from :]:
            wanted = keys[request.read_from : tiers.rindex(saved) + 1]
            self.read_ahead.for_request(peer, pool, request.tag, wanted)

    def request_started(self, peer: Peer, pool: NamespacePool, request: RequestStarted) -> None:
        self.read_ahead.forget(request.tag)
        if not self._mirrors(pool):
            self.ram.touch([x for x in pool.held(request.keys) if not x.missing], peer.holder)

    def request_ended(self, peer: Peer, pool: NamespacePool, request: RequestEnded) -> list[int]:
        """Returns the places of the keys that a store wants from the engine's pool."""
        self.read_ahead.forget(request.tag)
        if peer.policy.mode == "off" or request.tag in self.leases.banned:
            return []
        keys, namespace, reach = request.keys, pool.layout.namespace, peer.reach(request.reach)
        blocks, uses = pool.blocks.get_all(keys), self._observe(peer, pool, request)
        pooled = request.pooled.ljust(len(keys), b"\0")
        holder = 0 if self._mirrors(pool) else peer.holder
        for use in uses:
            use.holder = holder
            part = list(zip(blocks[use.start : use.end], pooled[use.start : use.end], strict=True))
            self.ram.rank([x for x, flag in part if x and flag and holder], use, holder, use.start)
            self.ram.rank([x for x, flag in part if x and not (flag and holder)], use, 0, use.end)
        widened = {block for block in blocks if block and block.reach < reach}
        for each in widened:
            each.widen_reach(reach)
        self.stats.journal.note(namespace, (block.key for block in widened))
        places, is_rationed = list[int](), self.write_behind.ration.binds
        for writer in self.admission.writers_for(peer) if reach is Reach.ANY else ():
            places += self._save(writer, pool, request, uses, blocks, widened)
            writer.finish(request.tag, namespace, keys)
        self.shadows.observe(peer, pool.layout, request, uses, self.admission.ttl, is_rationed)
        return sorted(set(places))

    def _observe(self, peer: Peer, pool: NamespacePool, request: RequestEnded) -> list[Use]:
        keys, history = request.keys, self.ram.history
        if pool.spans_hosts:  # All of its keepers must drop the same, so they go by age alone.
            return [Use(None, self.clock(), request.tag, 0, len(keys))]
        shape = Shape(request.prompt_keys, request.tokens / (len(keys) or 1), request.reply_tokens)
        uses, earlier = history.observe(pool.layout.namespace, keys, request.tag, id(peer), shape)
        if not self._is_shared(pool):
            pool.crossing = 1
        elif earlier:
            pool.crossing += ((earlier.engine != id(peer)) - pool.crossing) / CROSSING_TURNS
        return uses

    def _save(
        self,
        write_behind: WriteBehind,
        pool: NamespacePool,
        request: RequestEnded,
        uses: list[Use],
        blocks: list[CachedBlock | None],
        widened: set[CachedBlock],
    ) -> list[int]:
        """Offers what is worth a write. Returns the places of those that RAM lacks."""
        store, keys, namespace = write_behind.store, request.keys, pool.layout.namespace
        saved, kept = store.contains(namespace, keys), store.kept.keys.get(namespace, ())
        # What it computed has been offered already, if any of that was skipped.
        end = request.reused if write_behind.has_skipped(request.tag) else len(blocks)
        if store is self.store:
            self.stats.seen.left(namespace, keys[end:], Reason.NOT_SAVED)

        def is_due(place: int) -> bool:
            block, is_work = blocks[place], request.worked or place >= request.reused
            if block is None:
                return is_work and request.pooled[place : place + 1] == b"\1"
            return (is_work or block in widened or not block.lapsed) and not write_behind.has(block)

        offers, absent, lacks_head = list[Offer](), list[int](), False
        for use in uses:
            due = [at for at in range(use.start, min(use.end, end)) if not saved[at] and is_due(at)]
            kind = use.kind or UNKNOWN
            if due and not pool.spans_hosts and keys[due[0]] not in kept:
                own = [keys[place] for place in due]
                lacks_head = not write_behind.ration.allows(kind, pool.layout, own, lacks_head)
            if lacks_head:
                continue
            use.bound_for += (store.name,) * bool(due)
            chance = self.ram.history.table.chance(kind)
            offers += [(x, request.tag, place, chance) for place in due if (x := blocks[place])]
            absent += [place for place in due if blocks[place] is None]
        write_behind.offer(pool, offers)
        return absent

    def pool_ending(self, peer: Peer, tags: list[int]) -> list[int]:
        """Their places, the most valuable first. One that hasn't ended is still in use."""

        def worth(place: int) -> tuple[float, ...]:
            uses = self.ram.history.by_tag.get(tags[place])
            return max(map(self.ram.worth, uses)) if uses else (math.inf,)

        self.ram.pool_ended(peer.renew_holder())
        self.ram.expect_pause()
        return sorted(range(len(tags)), key=worth, reverse=True)

    def erase_saved(self, erasure: Erasure) -> None:
        """From the disk, with what is on its way to either store."""
        for writer in self.writers:
            writer.cancel(erasure)
        self.store.erase(erasure)

    def expire(self, ttl: float) -> bool:
        """A slice of it. Returns whether more is due."""
        self.admission.ttl = ttl
        extents, more = self.store.expire(ttl)
        for extent in extents:
            if pool := self.ram.pools.get(extent.layout.namespace):
                for block in pool.held(extent.keys):
                    block.set_lapsed(True)
        return any([self.shared.expire(ttl)[1], self.ram.expire(ttl), more])
