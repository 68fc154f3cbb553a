"""One `Clear`, on the keeper's loop: the engines first, then every folder, then RAM."""

import itertools
import math
from collections.abc import Generator, Iterator

from msgspec.structs import replace

from ..tiers.disk import footprint
from ..tiers.folder import Run
from ..tiers.shelf import Copy
from . import protocol as p
from .cache import Cache
from .drives import Drives
from .peer import Peer

ENGINE_SECONDS = 10.0
RELAY_SECONDS = 300.0  # A relay gives up sooner, and says which host it lacks.
DRIVE_SECONDS, RESET_DRIVE_SECONDS = 20.0, 0.5  # Without progress.
_order_ids = itertools.count(1)


class Erasure:
    def __init__(self, cache: Cache, drives: Drives, request: p.Clear) -> None:
        self._cache, self._drives, self._request = cache, drives, request
        self._result = p.Cleared(0, 0, chains=list(request.chains))

    def run(self) -> Generator[None, None, p.Cleared]:
        """It yields while it waits."""
        cache, request, result = self._cache, self._request, self._result
        if request.thorough:
            yield from self._tell_engines()
        cache.leases.ban(result.chains)
        cache.saver.cancel(lambda copy: request.matches(copy.shelf.layout, copy.salt))
        self._drives.erase(self._takes_run, "cleared", request.thorough)
        for disk in cache.disks if request.thorough else ():
            disk.scanner.scan(math.inf if request.takes_all else -math.inf)
        # After the disk, from which a load could still bring a copy.
        cache.slices.add(cache.ram.erase(self._takes_copy, "cleared"))
        while cache.slices:
            yield
        yield from self._await_drives(DRIVE_SECONDS if request.thorough else RESET_DRIVE_SECONDS)
        result.folders += [str(path) for path in self._drives.places]
        result.problems += self._drive_problems()
        return result

    def _takes_run(self, run: Run) -> bool:
        if taken := self._request.matches(run.header.layout, run.header.salt):
            self._result.disk_bytes += footprint(run.size)
        return taken

    def _takes_copy(self, copy: Copy) -> bool:
        if taken := self._request.matches(copy.shelf.layout, copy.salt):
            self._result.ram_bytes += copy.shelf.block_bytes
        return taken

    def _tell_engines(self) -> Iterator[None]:
        """One that has yet to attach may be of any model, and decides for itself."""
        request, result, engines = self._request, self._result, self._cache.engines
        named = [x for x in engines if x.shelf is None or request.matches_model(x.shelf.layout)]
        result.engines += [x.engine_id for x in engines if x.is_scheduler and x not in named]
        yield from self._ask([x for x in named if x.is_scheduler], ENGINE_SECONDS)
        if request.relayed:
            return
        spanning = [peer for peer in named if peer.spans_hosts]
        yield from self._ask([x for x in spanning if not x.is_scheduler], RELAY_SECONDS)
        relayed = {peer.shelf for peer in spanning if not peer.is_scheduler}
        result.problems += [
            f"{peer.name} has workers on other hosts, which can't be reached from this one"
            for peer in spanning
            if peer.shelf not in relayed
        ]

    def _ask(self, peers: list[Peer], seconds: float) -> Iterator[None]:
        cache, result, id = self._cache, self._result, next(_order_ids)
        for peer in peers:
            peer.erasures[id] = None
            names = [] if peer.shelf else self._request.model_names  # Its shelf knows more of them.
            request = replace(self._request, model_names=names, chains=result.chains)
            peer.send(0, p.Erase(id, request, result.engines), None)
        deadline = cache.clock() + seconds
        while cache.clock() < deadline and any(
            peer.erasures[id] is None and peer in cache.peers for peer in peers
        ):
            yield
        for peer in peers:
            if answer := peer.erasures.pop(id):
                result.add(answer)
            else:
                result.engines.append(peer.engine_id)
                result.problems.append(f"{peer.name} didn't answer, so its pool may hold copies")

    def _await_drives(self, seconds: float) -> Iterator[None]:
        cache, least, deadline = self._cache, math.inf, math.inf
        stage = -1
        while backlog := (
            sum(disk.backlog for disk in cache.disks)
            + cache.saver.has_cancelled_writes
            + self._drives.is_exploring
        ):
            if backlog < least or stage != self._result.disk_bytes:
                least, stage, deadline = backlog, self._result.disk_bytes, cache.clock() + seconds
            elif cache.clock() > deadline:
                return
            yield

    def _drive_problems(self) -> Iterator[str]:
        cache = self._cache
        if cache.saver.has_cancelled_writes:
            yield "a write to the drive hangs; its file is deleted once it ends"
        if self._drives.current is None:
            yield "the cache folder's drive doesn't answer"
        for place in self._drives.places.values():
            if place.disk is None and (place.unexplored or place.is_taken):
                yield place.problem or f"the drive of {place.path} doesn't answer"
        for disk in cache.disks:
            yield from disk.leftovers()
