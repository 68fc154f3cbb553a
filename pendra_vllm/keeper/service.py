"""Answers messages, on the keeper's loop. It knows no socket, so a simulation can drive it."""

import logging
import os
from collections.abc import Callable, Generator

from .. import __version__
from ..ipc import protocol as p
from ..rules.privacy import Reach
from ..rules.settings import SettingsError
from ..rules.units import GIB, PAGE
from ..tiers.ram.segment import Node
from .cache.cache import Cache
from .cache.changes import Followers
from .cache.peer import Peer
from .erasure import clear
from .governor import Governor
from .insight.inquiries import Inquiries
from .status import ReportedStats, build_status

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
        self._reported = ReportedStats(cache.wall_clock())
        self._followers = Followers(cache)
        self._inquiries = Inquiries(cache, governor)
        self._needed_at = cache.clock()
        self._deferred: dict[Deferred, tuple[Peer, int]] = {}
        self.on_housekeeping_due: Callable[[], None] = lambda: None

    def connect(self, peer: Peer) -> None:
        self.cache.peers[peer] = None

    def disconnect(self, peer: Peer) -> None:
        self.cache.disconnect(peer)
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
                cache.lookup(peer, id, peer.attached_pool, message)
            case p.RequestStarted():
                cache.request_started(peer, peer.attached_pool, message)
            case p.RequestEnded():
                peer.reply(id, p.Wanted(cache.request_ended(peer, peer.attached_pool, message)))
            case p.PoolEnding():
                peer.reply(id, p.Order(cache.pool_ending(peer, message.tags)))
            case p.Report():
                peer.report = message
                self._reported.record(peer.engine_id, message)
            case p.GetStatus():
                status = build_status(cache, self.governor, self._reported)
                peer.reply(id, status if message.with_passwords else status.hide_passwords())
            case _ if isinstance(message, p.Inquiry):
                self._inquiries.handle(peer, id, message)
            case p.Keep() | p.Unkeep():
                message.reach = peer.reach(message.reach)
                peer.reply(id, self._keep(peer, message))
            case p.GetChanges():
                peer.reply(id, self._followers.changes(peer, peer.attached_pool, message.afresh))
            case p.Attach() if peer.is_engine and peer.pool is None:
                self._attach(peer, message)
                peer.reply(id, p.Done())
            case p.Reload():
                self._defer(peer, id, self._reload())
            case p.Unmapped():
                cache.sharing.unmapped(peer, message.segment)
            case p.Invalidate():
                if peer.policy.reach is Reach.ANY:
                    pool, keys = peer.attached_pool, list(dict.fromkeys(message.keys))
                    store = cache.shared if message.is_shared else cache.store
                    store.discard(pool.layout.namespace, keys, "damaged")
                    cache.ram.drop_unfilled(pool.held(keys))
            case p.Clear() if message.unless_shared and self._is_shared(peer):
                cache.leases.ban(message.tags)  # A later `clear` wouldn't know of them.
                peer.reply(id, p.Cleared(0, 0))
            case p.Clear():
                message.shared &= not peer.is_engine or peer.may_share
                self._defer(peer, id, clear(cache, message))
            case p.Erased():
                if message.order in peer.erasures:
                    peer.erasures[message.order] = message.result
            case p.MakeRoom():
                self._defer(peer, id, self._make_room(message.size))
            case _:
                raise p.ProtocolError(f"{type(message).__name__} is out of place")

    def _keep(self, peer: Peer, request: p.Keep | p.Unkeep) -> p.Message:
        keeps, pool = self.cache.keeps, peer.attached_pool
        if peer.policy.mode == "off":
            return p.Refused("the cache is off")
        if pool.spans_hosts:  # Its other keepers would evict their shards all the same.
            return p.Refused("nothing is kept for a model across hosts")
        if isinstance(request, p.Unkeep):
            keeps.release(pool.layout.namespace, request)
            return p.Done()
        request.seconds = min(request.seconds, self.governor.settings.ttl)
        return keeps.keep(pool.layout, request)

    def _defer(self, peer: Peer, id: int, reply: Deferred) -> None:
        self._deferred[reply] = peer, id
        self._resume(reply)

    def _resume(self, reply: Deferred) -> None:
        try:
            next(reply)
        except StopIteration as end:
            peer, id = self._deferred.pop(reply)
            peer.reply(id, end.value)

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
            yield from self.cache.until(lambda: self.governor.folders.is_ready, FOLDER_SECONDS)
        return p.Welcome(os.getpid())

    def _reload(self) -> Deferred:
        cache, file, folders = self.cache, self.governor.file, self.governor.folders
        file.follow(at_once=True)
        read = file.reads_begun
        yield from cache.until(lambda: file.reads_ended >= read, HOME_SECONDS)
        if file.reads_ended < read:
            return p.Refused("the keeper can't read the settings file: its drive doesn't answer")
        yield from cache.until(lambda: folders.is_ready and not self.governor.has_work, 0.5)
        return p.Refused(f"the keeper ignores {file.problem}") if file.problem else p.Done()

    def _make_room(self, size: int) -> Deferred:
        def gave_back() -> bool:
            return ram.mapped <= ram.capacity and not self.cache.sharing.leaving_bytes()

        logger.info("Making room for %d bytes.", size)
        ram = self.cache.ram
        self.governor.govern_ram(wanted=size)
        yield from self.cache.until(gave_back, ROOM_SECONDS)
        return p.Done()

    def _is_shared(self, peer: Peer) -> bool:
        """The engines of one data-parallel server have ids that end in their rank."""
        users = (other for other in self.cache.engines if other.pool is peer.pool)
        return len({x.engine_id.split("_dp")[0] for x in users if x.is_scheduler}) > 1

    def _attach(self, peer: Peer, request: p.Attach) -> None:
        layout, sizes = request.layout, request.layout.slot_bytes
        known = self.cache.ram.pools.get(layout.namespace)
        if (
            not (request.shard or 0) < len(sizes) <= MAX_SHARDS
            or any(size % PAGE or not 0 < size <= MAX_SLOT_BYTES for size in sizes)
            or len(layout.namespace + layout.weights + layout.model) > PAGE
            or (known is not None and known.layout.slot_bytes != sizes)
        ):
            raise p.ProtocolError("the layout is out of bounds")
        pool = peer.pool = self.cache.ram.pool_for(layout)
        pool.add_names(layout.model)
        peer.shard, peer.model = request.shard, layout.name
        if request.shard is not None and request.numa_node is not None:
            pool.nodes[request.shard] = Node(request.numa_node, request.cores)
        peer.pins, peer.spans_hosts = request.pins, request.spans_hosts
        pool.spans_hosts |= request.spans_hosts
        if peer.is_scheduler and not request.again:  # Or its pool has what was last used.
            self.cache.read_ahead.after_restart(peer, pool)
        for segment in pool.owners:
            self.cache.sharing.share(peer, segment)
        self.governor.attached(peer, layout, starting=not request.again)

    def advance(self) -> None:
        self.cache.advance(is_stopping=self.stop_by is not None)
        for reply in list(self._deferred):
            self._resume(reply)
        if self.governor.has_work or self._inquiries.inventories.chores:
            self.on_housekeeping_due()

    def housekeep(self) -> None:
        """One slice, after which lookups have their turn."""
        self.governor.housekeep()
        self._inquiries.inventories.chores.run()
        self.advance()

    def tick(self) -> None:
        """Several times a second: no chore may need traffic."""
        cache, now = self.cache, self.cache.clock()
        self.governor.tick()
        cache.leases.tick()
        self.advance()
        waiting = {lease.peer for lease in cache.leases.waiting}
        for peer in waiting.union(peer for peer, _ in self._deferred.values()):
            peer.send(0, p.Alive(), None)
        has_copies = cache.ram.held or any(x.size or x.busy for x in self.governor.folders.indexes)
        if cache.engines or has_copies or self._deferred or not self.governor.self_started:
            self._needed_at = now
        elif now - self._needed_at > LINGER_SECONDS:
            self.stop()

    def stop(self) -> None:
        if self.stop_by is None:
            blocks = self.cache.write_behind.pending_blocks
            logger.info("Stopping, with %d blocks to write.", blocks)
            self.stop_by = self.cache.clock() + STOP_SECONDS
            self.governor.folders.stop_encrypting()

    def has_stopped(self) -> bool:
        if self.stop_by is None:
            return False
        cache, indexes = self.cache, self.governor.folders.indexes
        for index in indexes:
            index.stamp()
        busy = cache.pending_writes or self._deferred
        return not (busy or any(index.busy for index in indexes)) or cache.clock() > self.stop_by
