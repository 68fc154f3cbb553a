"""Both tiers as one cache: lookups, what a finished request refreshes, and expiry."""

from collections.abc import Callable

from ..rules.privacy import may_use_disk
from ..tiers.context import Jobs, Slices, Tally
from ..tiers.disk import DiskTier
from ..tiers.ram import RamTier
from ..tiers.saver import Saver
from ..tiers.shelf import Shelf
from .leases import Leases
from .peer import Peer
from .protocol import Found, Lookup, Tier, Used
from .sharing import Sharing


class Cache:
    def __init__(
        self, clock: Callable[[], float], wall_clock: Callable[[], float], jobs: Jobs
    ) -> None:
        """`clock` never steps. The wall's is only for stamps that others read."""
        self.clock, self.wall_clock = clock, wall_clock
        self.disks: list[DiskTier] = []  # Every open folder, the disk tier's too.
        self.slices = Slices()
        self.needs_housekeeping = False
        self.on_disk_change: Callable[[], None] = lambda: None
        self.jobs = jobs
        self.tally = Tally()
        self.peers: dict[Peer, None] = {}
        self.sharing = Sharing(self.peers, clock, jobs)
        self.ram = RamTier(clock, self.tally, self.sharing)
        self.saver = Saver(self.ram, clock, jobs, self.tally)
        self.leases = Leases(self.ram, self.saver, clock, self.tally)
        self.sharing.on_ready = self.leases.memory_is_ready

    @property
    def disk(self) -> DiskTier | None:
        return self.saver.disk

    @property
    def engines(self) -> list[Peer]:
        return [peer for peer in self.peers if peer.is_engine]

    def disk_for(self, peer: Peer, private: bool) -> DiskTier | None:
        return self.disk if may_use_disk(peer.policy, private) else None

    def blocks(self) -> int:
        """About how many the indexes hold, of the namespaces in use."""
        shelves = self.ram.shelves
        runs = (disk.runs_of(name) for disk in self.disks for name in shelves)
        return sum(map(len, runs)) + sum(len(shelf.copies) for shelf in shelves.values())

    def uses_ram(self, peer: Peer) -> bool:
        return peer.policy.mode != "off" and self.ram.limit > 0

    def advance(self, hurry: bool = False) -> None:
        """Call after anything that may have freed a slot or finished a job."""
        self.leases.advance()
        self.saver.advance(hurry or self.leases.short_of_room)
        self.leases.advance()  # The saver may have let slots go.
        if not self.ram.is_shrinking:
            self.ram.trim("full")
        self.needs_housekeeping |= self.ram.is_shrinking or bool(self.slices)
        self.needs_housekeeping |= any(disk.has_work for disk in self.disks)

    def lookup(self, peer: Peer, id: int, shelf: Shelf, request: Lookup) -> None:
        keys, namespace = request.keys, shelf.layout.namespace
        disk = self.disk_for(peer, request.private)
        uses_ram = self.uses_ram(peer)
        copies = shelf.copies.get_all(keys) if uses_ram or disk else [None] * len(keys)
        has_buffer = self.ram.capacity >= shelf.block_bytes
        runs = disk.readable(namespace, keys) if disk and has_buffer else [None] * len(keys)
        # With no RAM tier, a copy in the buffer is on its way to or from the disk.
        none, saved, held = int(Tier.NONE), int(Tier.DISK), int(Tier.RAM if uses_ram else Tier.DISK)
        tiers = bytes(
            [
                held if copy is not None and not copy.missing else saved if run else none
                for run, copy in zip(runs, copies, strict=True)
            ]
        )
        private = not may_use_disk(peer.policy, request.private)
        asked, rate = disk is not None and disk.limit > 0, disk and disk.read_rate.recent()
        rest = rate or None, peer.policy.all_private, self.ram.limit // shelf.block_bytes
        peer.reply(id, Found(tiers, uses_ram, asked, private, *rest))
        if uses_ram:
            self.ram.touch(list(filter(None, copies)))
        if disk is not None:
            disk.touch(namespace, keys)

    def used(self, peer: Peer, shelf: Shelf, request: Used) -> None:
        if peer.policy.mode == "off" or request.chain in self.leases.banned:
            return
        self.ram.request_ended(shelf, request.keys, request.reused)
        if not request.marked:
            self.ram.make_public(shelf, request.keys)
        if (disk := self.disk_for(peer, request.private)) is None:
            return
        runs = disk.runs_of(shelf.layout.namespace).get_all(request.keys)
        for position, copy in enumerate(shelf.copies.get_all(request.keys)):
            if copy is None or runs[position]:
                continue
            reused = position < request.reused
            if not copy.savable or (reused and (request.worked or not copy.lapsed)):
                copy.savable = True  # This public request has the very same tokens.
                self.saver.offer([copy], request.chain, position, reused)
        self.saver.finish(request.chain, shelf.layout.namespace, request.keys)

    def expire(self, ttl: float) -> bool:
        """A slice of it. Returns whether more is due."""
        more = self.ram.expire(ttl)
        for disk in self.disks:
            runs, is_due = disk.expire(ttl)
            more |= is_due
            for run in runs:
                if shelf := self.ram.shelves.get(run.header.layout.namespace):
                    for copy in shelf.held(run.header.keys):
                        copy.lapsed = True
        return more
