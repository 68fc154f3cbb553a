"""RAM and the store as one cache: lookups, finished requests, expiry. The keeper's loop owns it."""

from collections.abc import Callable, Iterator

from ...ipc.protocol import Found, Lookup, RequestEnded, Tier
from ...rules.privacy import Reach
from ...tiers.base import Erasure, Store
from ...tiers.context import Context
from ...tiers.ram.pool import NamespacePool
from ...tiers.ram.tier import RamTier
from .leases import Leases
from .peer import Peer
from .sharing import Sharing
from .write_behind import Offer, WriteBehind


class Cache:
    def __init__(self, context: Context, store: Store) -> None:
        self.clock, self.wall_clock, self.jobs, self.stats = context
        self.store = store
        self.peers: dict[Peer, None] = {}
        self.sharing = Sharing(self.peers, context, lambda: self.leases.memory_is_ready())
        self.ram = RamTier(self.clock, self.stats, self.sharing)
        self.write_behind = WriteBehind(self.ram, store, context)
        self.leases: Leases = Leases(self.ram, store, self.write_behind, context)

    @property
    def engines(self) -> list[Peer]:
        return [peer for peer in self.peers if peer.is_engine]

    @property
    def has_work(self) -> bool:
        return self.ram.has_work or self.store.has_work

    def until(self, check: Callable[[], object], seconds: float) -> Iterator[None]:
        """For a deferred reply: yields until that holds, or the time is up."""
        deadline = self.clock() + seconds
        while not check() and self.clock() <= deadline:
            yield

    def uses_ram(self, peer: Peer) -> bool:
        return peer.policy.mode != "off" and self.ram.limit > 0

    def advance(self, hurry: bool = False) -> None:
        """Call after anything that may have freed a slot or finished a job."""
        self.leases.advance()
        self.write_behind.advance(hurry or self.leases.short_of_room)
        self.leases.advance()  # The write-behind may have let slots go.
        if not self.ram.is_shrinking:
            self.ram.trim()

    def lookup(self, peer: Peer, id: int, pool: NamespacePool, request: Lookup) -> None:
        keys, namespace, reach = request.keys, pool.layout.namespace, peer.reach(request.reach)
        uses_ram, may_use_store, absent = (
            self.uses_ram(peer),
            reach is Reach.ANY,
            [None] * len(keys),
        )
        blocks = pool.blocks.get_all(keys) if uses_ram or may_use_store else absent
        can_read = may_use_store and self.ram.capacity >= pool.block_bytes
        extents = self.store.contains(namespace, keys, readable=True) if can_read else absent
        # With no RAM tier, a block in the buffer is on its way to or from the disk.
        none, saved, held = int(Tier.NONE), int(Tier.DISK), int(Tier.RAM if uses_ram else Tier.DISK)
        tiers = [
            held if block is not None and not block.missing else saved if extent else none
            for extent, block in zip(extents, blocks, strict=True)
        ]
        asked, fits = may_use_store and self.store.limit > 0, self.ram.limit // pool.block_bytes
        peer.reply(id, Found(bytes(tiers), uses_ram, asked, reach, self.store.read_rate, fits))
        if uses_ram:
            self.ram.touch(list(filter(None, blocks)))
        if may_use_store:
            self.store.touch(namespace, keys)

    def request_ended(self, peer: Peer, pool: NamespacePool, request: RequestEnded) -> None:
        if peer.policy.mode == "off" or request.tag in self.leases.banned:
            return
        keys, namespace, reach = request.keys, pool.layout.namespace, peer.reach(request.reach)
        self.ram.request_ended(pool, keys, request.reused)
        blocks = pool.blocks.get_all(keys)
        widened = {block for block in blocks if block and block.reach < reach}
        for each in widened:
            each.widen_reach(reach)
        self.stats.journal.note(namespace, (block.key for block in widened))
        if reach is not Reach.ANY:
            return
        saved, offers = self.store.contains(namespace, keys), list[Offer]()
        for position, block in enumerate(blocks):
            if block is None or saved[position]:
                continue
            reused = position < request.reused
            if block in widened or (reused and (request.worked or not block.lapsed)):
                offers.append((block, request.tag, position, reused))
        self.write_behind.offer(pool, offers)
        self.write_behind.finish(request.tag, namespace, keys)

    def erase_saved(self, erasure: Erasure) -> None:
        """From the store, with what is on its way there."""
        self.write_behind.cancel(erasure)
        self.store.erase(erasure)

    def expire(self, ttl: float) -> bool:
        """A slice of it. Returns whether more is due."""
        extents, more = self.store.expire(ttl)
        for extent in extents:
            if pool := self.ram.pools.get(extent.layout.namespace):
                for block in pool.held(extent.keys):
                    block.set_lapsed(True)
        return self.ram.expire(ttl) or more
