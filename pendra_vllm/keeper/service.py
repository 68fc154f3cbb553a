"""Answers the keeper's messages. It knows no socket, so a simulation can drive it."""

import logging
import os
from collections.abc import Callable, Generator

import msgspec

from .. import __version__
from ..rules.settings import SettingsError
from ..rules.units import GIB, PAGE
from ..tiers.segment import Node
from ..tiers.shelf import Shelf
from . import protocol as p
from .cache import Cache
from .changes import Followers
from .erasure import Erasure
from .governor import Governor
from .peer import Peer
from .status import Ledger, build_status

logger = logging.getLogger(__name__)

LINGER_SECONDS = 5.0  # For the engine that started this keeper to arrive, or to come back.
STOP_SECONDS = 60.0
FOLDER_SECONDS = 0.5  # How long a new engine waits for the disk tier to open.
HOME_SECONDS = 3.0
ROOM_SECONDS = 20.0
MAX_SHARDS = 256
MAX_SLOT_BYTES = 4 * GIB
Deferred = Generator[None, None, p.Message]  # Yields until it has its reply.


class Service:
    def __init__(self, cache: Cache, governor: Governor) -> None:
        self.cache = cache
        self.governor = governor
        self.stop_by: float | None = None
        self._ledger = Ledger(cache.wall_clock())
        self._followers = Followers(cache)
        self._needed_at = cache.clock()
        self._owed: dict[Deferred, tuple[Peer, int]] = {}
        self.on_housekeeping_due: Callable[[], None] = lambda: None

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
                self._defer(peer, id, self._greet(peer, message))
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
                self._ledger.record(peer.engine_id, message)
            case p.GetStatus():
                peer.reply(id, build_status(cache, self.governor, self._ledger))
            case p.GetChanges():
                peer.reply(id, self._followers.changes(peer, _shelf_of(peer), message.afresh))
            case p.Attach() if peer.is_engine and peer.shelf is None:
                self._attach(peer, message)
                peer.reply(id, p.Done())
            case p.Reload():
                self._defer(peer, id, self._reload())
            case p.Unmapped():
                cache.sharing.unmapped(peer, message.segment)
            case p.Distrust():
                if disk := cache.disk_for(peer, private=False):
                    shelf, keys = _shelf_of(peer), list(dict.fromkeys(message.keys))
                    disk.evict(disk.runs_of(shelf.layout.namespace).held(keys), "damaged")
                    cache.leases.drop_unread(shelf.held(keys))
            case p.Clear() if message.unless_shared and self._is_shared(peer):
                peer.reply(id, p.Cleared(0, 0))
            case p.Clear():
                self._defer(peer, id, Erasure(cache, self.governor.drives, message).run())
            case p.Erased():
                if message.order in peer.erasures:
                    peer.erasures[message.order] = message.result
            case p.MakeRoom():
                self._defer(peer, id, self._make_room(message.size))
            case _:
                raise p.ProtocolError(f"{type(message).__name__} is out of place")

    def _defer(self, peer: Peer, id: int, reply: Deferred) -> None:
        self._owed[reply] = peer, id
        self._resume(reply)

    def _resume(self, reply: Deferred) -> None:
        try:
            next(reply)
        except StopIteration as end:
            peer, id = self._owed.pop(reply)
            peer.reply(id, end.value)

    def _until(self, check: Callable[[], object], seconds: float) -> Generator[None, None, bool]:
        deadline = self.cache.clock() + seconds
        while not check():
            if self.cache.clock() > deadline:
                return False
            yield
        return True

    def _greet(self, peer: Peer, hello: p.Hello) -> Deferred:
        alone = not self.cache.engines
        if hello.version != p.VERSION:
            if hello.can_replace and alone and self.governor.self_started:
                self.stop()
            elif hello.role != "tool":  # Were this one to go, it would only start the next.
                self._needed_at = self.cache.clock()
            whose = f"the keeper (pid {os.getpid()}, pendra-vllm {__version__})"
            return p.Refused(f"{whose} speaks protocol {p.VERSION}, not {hello.version}", True)
        if self.stop_by is not None and hello.role != "tool":
            return p.Refused("the keeper is stopping")
        peer.hello = hello
        if peer.is_engine:
            try:
                self.governor.admit(peer, first=alone)
            except SettingsError as error:
                peer.hello = None
                return p.Refused(str(error))
            yield from self._until(lambda: self.governor.drives.is_ready, FOLDER_SECONDS)
        return p.Welcome(os.getpid())

    def _reload(self) -> Deferred:
        file, drives = self.governor.file, self.governor.drives
        file.follow(at_once=True)
        read = file.reads_begun
        if not (yield from self._until(lambda: file.reads_ended >= read, HOME_SECONDS)):
            return p.Refused("the keeper can't read the settings file: its drive doesn't answer")
        cache = self.cache
        yield from self._until(lambda: drives.is_ready and not cache.needs_housekeeping, 0.5)
        return p.Refused(f"the keeper ignores {file.problem}") if file.problem else p.Done()

    def _make_room(self, size: int) -> Deferred:
        def gave_back() -> bool:
            return ram.mapped <= ram.capacity and not self.cache.sharing.leaving_bytes()

        logger.info("Making room for %d bytes.", size)
        ram = self.cache.ram
        self.governor.govern_ram(wanted=size)
        yield from self._until(gave_back, ROOM_SECONDS)
        return p.Done()

    def _is_shared(self, peer: Peer) -> bool:
        """The engines of one data-parallel server have ids that end in their rank."""
        users = (other for other in self.cache.engines if other.shelf is peer.shelf)
        return len({x.engine_id.split("_dp")[0] for x in users if x.is_scheduler}) > 1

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
        peer.pins, peer.spans_hosts = request.pins, request.spans_hosts
        for segment in shelf.owners:
            self.cache.sharing.share(peer, segment)
        self.governor.attached(peer, layout, starting=not request.again)

    def advance(self) -> None:
        self.cache.advance(hurry=self.stop_by is not None)
        for reply in list(self._owed):
            self._resume(reply)
        if self.cache.needs_housekeeping or self.cache.slices:
            self.on_housekeeping_due()

    def housekeep(self) -> None:
        """One slice, after which lookups have their turn."""
        self.cache.needs_housekeeping = self.governor.housekeep()
        self.advance()

    def tick(self) -> None:
        """Several times a second: no chore may need traffic."""
        cache, now = self.cache, self.cache.clock()
        self.governor.tick()
        cache.leases.tick()
        self.advance()
        for peer in {x.peer for x in cache.leases.waiting} | {x for x, _ in self._owed.values()}:
            peer.send(0, p.Alive(), None)
        has_copies = cache.ram.held or any(disk.size or disk.busy for disk in cache.disks)
        if cache.engines or has_copies or self._owed or not self.governor.self_started:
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
        for disk in cache.disks:
            disk.stamp()
        busy = cache.saver.pending_blocks or cache.leases.storing_blocks() or self._owed
        return not (busy or any(disk.busy for disk in cache.disks)) or cache.clock() > self.stop_by


def _shelf_of(peer: Peer) -> Shelf:
    if peer.shelf is None:
        raise p.ProtocolError("this needs an Attach first")
    return peer.shelf
