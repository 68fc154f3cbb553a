"""Carries one `Clear` out, on the keeper's loop: in the engines, then in the store and in RAM."""

from collections.abc import Generator, Iterator

from msgspec.structs import replace

from ..ipc import protocol as p
from ..tiers.base import Erasure, Scope
from .cache.cache import Cache
from .cache.peer import Peer

ENGINE_SECONDS, RECORD_SECONDS = 10.0, 2.0
RELAY_SECONDS = 300.0  # A relay gives up sooner, and says which host it lacks.


def clear(cache: Cache, request: p.Clear) -> Generator[None, None, p.Cleared]:
    """It yields while it waits."""
    result = p.Cleared(0, 0, tags=list(request.tags))
    if request.thorough:
        yield from _tell_engines(cache, request, result)
    cache.leases.ban(result.tags)
    cache.keeps.erase(request.matches)
    cache.misses.erased(request.matches)
    saved = Erasure(request.matches, "cleared", request.thorough, request.takes_all)
    cache.erase_saved(saved)
    cache.ram.erase(held := Erasure(request.matches, "cleared"))
    shared = Erasure(request.matches, "cleared", request.thorough, scope=scope_of(request))
    if request.shared and cache.shared.address:
        cache.shared.erase(shared)
        yield from cache.until(lambda: not cache.shared.is_recording, RECORD_SECONDS)
    else:
        shared.problems = []
    while held.problems is None or saved.problems is None:
        yield
    while request.thorough and shared.problems is None:  # An engine's reset can't wait so long.
        yield
    result.add(p.Cleared(held.erased_bytes, saved.erased_bytes, saved.problems, saved.places))
    result.add(p.Cleared(0, 0, shared.problems or [], shared.places))
    result.shared_blocks = shared.erased_objects
    return result


def scope_of(request: p.Clear) -> Scope:
    return Scope(
        request.weights if request.model_names else (None,), request.namespace, request.salt
    )


def _tell_engines(cache: Cache, request: p.Clear, result: p.Cleared) -> Iterator[None]:
    def ask(peers: list[Peer], seconds: float) -> Iterator[None]:
        orders = {}
        for peer in peers:
            names = [] if peer.pool else request.model_names  # Its pool knows more of them.
            own = replace(request, model_names=names, tags=result.tags)
            orders[peer] = peer.order_erasure(own, result.engines)
        yield from cache.until(
            lambda: all(x.erasures[id] or x not in cache.peers for x, id in orders.items()), seconds
        )
        for peer, id in orders.items():
            silent = f"{peer.name} didn't answer, so its pool may hold copies"
            result.add(peer.erasures.pop(id) or p.Cleared(0, 0, [silent], engines=[peer.engine_id]))

    # One that has yet to attach may be of any model, and decides for itself.
    named = [x for x in cache.engines if x.pool is None or request.matches_model(x.pool.layout)]
    result.engines += [x.engine_id for x in cache.engines if x.is_scheduler and x not in named]
    yield from ask([x for x in named if x.is_scheduler], ENGINE_SECONDS)
    spanning = [peer for peer in named if peer.spans_hosts and not request.relayed]
    yield from ask(relays := [x for x in spanning if not x.is_scheduler], RELAY_SECONDS)
    result.problems += [
        f"{peer.name} has workers on other hosts, which can't be reached from this one"
        for peer in spanning
        if all(relay.pool is not peer.pool for relay in relays)
    ]
