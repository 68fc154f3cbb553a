"""Answers the keeper's messages. It knows no socket, so a simulation can drive it."""

import logging
import os
from collections.abc import Callable

import msgspec

from ..rules.settings import SettingsError
from ..rules.units import GIB, PAGE
from ..tiers.segment import Node
from ..tiers.shelf import Shelf
from . import protocol as p
from .cache import Cache
from .changes import Followers
from .governor import Governor
from .peer import Peer
from .status import Ledger, build_status

logger = logging.getLogger(__name__)

LINGER_SECONDS = 5.0  # For the engine that started this keeper to arrive, or to come back.
STOP_SECONDS = 60.0
MAX_SHARDS = 256
MAX_SLOT_BYTES = 4 * GIB


class Service:
    def __init__(self, cache: Cache, governor: Governor) -> None:
        self.cache = cache
        self.governor = governor
        self.stop_by: float | None = None
        self._ledger = Ledger(cache.clock())
        self._followers = Followers(cache)
        self._needed_at = cache.clock()
        self._owed: list[tuple[Callable[[], bool], Callable[[], None]]] = []  # When, and what.

    def connect(self, peer: Peer) -> None:
        self.cache.peers[peer] = None

    def disconnect(self, peer: Peer) -> None:
        del self.cache.peers[peer]
        self.cache.leases.disconnect(peer)
        self._followers.forget(peer)

    def handle(self, peer: Peer, id: int, message: p.Request) -> None:
        cache = self.cache
        match message:
            case p.Stop():
                self.stop()
                peer.reply(id, p.Done())
            case p.Hello() if peer.hello is None:
                peer.reply(id, self._greet(peer, message))
            case _ if peer.hello is None:
                raise p.ProtocolError("the first message must be a Hello")
            case p.Reserve() | p.Fetch() if self.stop_by is not None:
                peer.reply(id, p.Refused("the keeper is stopping"))
            case p.Reserve() | p.Fetch():
                cache.leases.request(peer, id, message)
            case p.Release():
                cache.leases.release(peer, message.lease, message.filled, message.lost)
                peer.reply(id, p.Done())
            case p.Lookup():
                cache.lookup(peer, id, _shelf_of(peer), message)
            case p.Used():
                cache.used(peer, _shelf_of(peer), message)
            case p.Report():
                peer.report = message
                self._ledger.record(peer.hello.engine_id if peer.hello else "", message)
            case p.GetStatus():
                peer.reply(id, build_status(cache, self.governor, self._ledger))
            case p.GetChanges():
                peer.reply(id, self._followers.changes(peer, _shelf_of(peer), message.afresh))
            case p.Attach() if peer.is_engine and peer.shelf is None:
                self._attach(peer, message)
                peer.reply(id, p.Done())
            case p.Reload():
                self.governor.follow_file(at_once=True)
                self.tick()
                problem = self.governor.settings_problem
                peer.reply(id, p.Refused(f"the keeper ignores {problem}") if problem else p.Done())
            case p.Unmapped():
                cache.sharing.unmapped(peer, message.segment)
            case p.Distrust():
                if disk := cache.disk_for(peer, private=False):
                    shelf, keys = _shelf_of(peer), dict.fromkeys(message.keys)
                    runs = disk.runs_of(shelf.layout.namespace)
                    disk.evict(filter(None, map(runs.get, keys)), "damaged")
                    cache.leases.drop_unread(shelf.held(keys))
            case p.Clear():
                self._clear(peer, id, message)
            case p.MakeRoom():
                logger.info("Making room for %d bytes.", message.size)
                self.governor.govern_ram(wanted=message.size)
                self._owed.append((self._gave_back, lambda: peer.reply(id, p.Done())))
            case _:
                raise p.ProtocolError(f"{type(message).__name__} is out of place")

    def _greet(self, peer: Peer, hello: p.Hello) -> p.Message:
        alone = not self.cache.engines
        if hello.version != p.VERSION:
            if hello.role != "tool" and alone and self.governor.self_started:
                self.stop()
            return p.Refused(
                f"the keeper (pid {os.getpid()}) is version {p.VERSION}, not {hello.version}; "
                "`pendra-vllm stop` ends it"
            )
        if self.stop_by is not None and hello.role != "tool":
            return p.Refused("the keeper is stopping")
        peer.hello = hello
        if peer.is_engine:
            try:
                self.governor.admit(peer, hello.variables, first=alone)
            except SettingsError as error:
                peer.hello = None
                return p.Refused(str(error))
        return p.Welcome(os.getpid())

    def _attach(self, peer: Peer, request: p.Attach) -> None:
        layout, sizes = request.layout, request.layout.slot_bytes
        known = self.cache.ram.shelves.get(layout.namespace)
        if (
            not (request.shard or 0) < len(sizes) <= MAX_SHARDS
            or any(size % PAGE or not 0 < size <= MAX_SLOT_BYTES for size in sizes)
            or len(layout.namespace + layout.weights + layout.model) > PAGE
            or (known is not None and known.layout.slot_bytes != sizes)
        ):
            raise p.ProtocolError("the layout is out of bounds")
        shelf = peer.shelf = self.cache.ram.shelf_for(layout)
        # It keeps the names that earlier engines gave it, for `clear --model`.
        names = dict.fromkeys(f"{layout.model}\n{shelf.layout.model}".split("\n"))
        shelf.layout = msgspec.structs.replace(layout, model="\n".join(names)[:2048])
        peer.shard, peer.model = request.shard, layout.model.split("\n")[0]
        if request.shard is not None and request.numa_node is not None:
            shelf.nodes[request.shard] = Node(request.numa_node, request.cores)
        peer.pins = request.pins
        for segment in shelf.owners:
            self.cache.sharing.share(peer, segment)
        self.governor.attached(peer, layout, starting=not request.again)

    def _clear(self, peer: Peer, id: int, request: p.Clear) -> None:
        def erased() -> bool:
            return disk is None or (not disk.busy and not cache.saver.has_cancelled_writes)

        def answer() -> None:
            if disk is None and self.governor.folder_problem:
                peer.reply(id, p.Refused(self.governor.folder_problem))
            elif disk is not None and disk.has_undeleted_files:
                peer.reply(id, p.Refused(f"some files in {disk.folder.root} can't be deleted"))
            else:
                peer.reply(id, p.Cleared(ram_bytes, disk.erased_bytes - before if disk else 0))

        cache = self.cache
        self.governor.open_disk(create=False)
        disk, held = cache.disk, cache.ram.held
        before = disk.erased_bytes if disk else 0
        cache.erase_ram(request.matches, "cleared")
        cache.erase_disk(request.matches, "cleared")
        ram_bytes = held - cache.ram.held
        self._owed.append((erased, answer))

    def _gave_back(self) -> bool:
        ram = self.cache.ram
        return ram.mapped <= ram.capacity and not self.cache.sharing.leaving_bytes()

    def advance(self) -> None:
        self.cache.advance(hurry=self.stop_by is not None)
        for debt in [debt for debt in self._owed if debt[0]()]:
            self._owed.remove(debt)
            debt[1]()

    def tick(self) -> None:
        """Housekeeping, several times a second: none of it may need traffic."""
        cache, now = self.cache, self.cache.clock()
        self.governor.tick()
        cache.leases.tick()
        self.advance()
        for peer in {lease.peer for lease in cache.leases.waiting}:
            peer.send(0, p.Alive(), None)
        if cache.engines or cache.ram.held or self._owed or not self.governor.self_started:
            self._needed_at = now
        elif now - self._needed_at > LINGER_SECONDS:
            self.stop()

    def stop(self) -> None:
        if self.stop_by is None:
            logger.info("Stopping, with %d blocks to write.", self.cache.saver.pending_blocks)
            self.stop_by = self.cache.clock() + STOP_SECONDS

    def has_stopped(self) -> bool:
        if self.stop_by is None:
            return False
        cache = self.cache
        if cache.disk is not None:
            cache.disk.stamp()
        disks = filter(None, (cache.disk, *self.governor.retiring))
        busy = cache.saver.pending_blocks or cache.leases.storing_blocks() or self._owed
        return not (busy or any(disk.busy for disk in disks)) or cache.clock() > self.stop_by


def _shelf_of(peer: Peer) -> Shelf:
    if peer.shelf is None:
        raise p.ProtocolError("this needs an Attach first")
    return peer.shelf
