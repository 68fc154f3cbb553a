"""Tells vLLM which blocks hit, and which are worth storing. The scheduler's thread owns it.

`compat/scheduler.py` has the subclass that is built, with the calls that vary by release.
"""

import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar, cast

from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.base import LoadStoreSpec, LookupResult, OffloadKey, ReqContext
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ....faults import Contained
from ....ipc import protocol as p
from ....ipc.client import KeeperClient
from ....ipc.connection import Connection
from ....ipc.protocol import Tier
from ....rules.keys import SlotLayout, block_keys_of
from ....rules.privacy import Reach
from ...telemetry.stats import EngineStats
from ..jobs import LoadOrder
from .block_keys import BlockKeys
from .erasure import NamespaceReset
from .load_cost import LoadCostModel
from .lookups import Lookups, forget_answer, may_still_wait
from .requests import Requests, RequestState
from .stores.batches import Offer
from .stores.spills import Spills

# For vLLM's own count of a load's tokens. Its word for a remote store also means "no block".
SOURCES = {"ram": CacheHitSource.HOST, "disk": CacheHitSource.DISK, "shared": CacheHitSource.P2P}
_SOURCES = {int(Tier[name.upper()]): source for name, source in SOURCES.items()}
_PLACES = {
    int(Tier.RAM): (base.Medium.CPU, base.Locality.LOCAL),
    int(Tier.DISK): (base.Medium.STORAGE, base.Locality.LOCAL),
    int(Tier.SHARED): (base.Medium.STORAGE, base.Locality.REMOTE),
}
F = TypeVar("F", bound=Callable[..., Any])


def _or_else(miss: Callable[[], object]) -> Callable[[F], F]:
    """For what vLLM calls, which would end the engine on an exception."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def contained(manager: "PendraManager", *args: Any, **kwargs: Any) -> Any:
            with manager.contained:
                return method(manager, *args, **kwargs)
            return miss()

        return cast(F, contained)

    return decorate


def _no_store() -> base.PrepareStoreOutput:
    return base.PrepareStoreOutput([], LoadStoreSpec(), [])


class PendraManager(base.OffloadingManager):
    def __init__(
        self,
        block_keys: BlockKeys,
        client: KeeperClient,
        requests: Requests,
        spills: Spills,
        stats: EngineStats,
    ) -> None:
        self.reset = NamespaceReset(client)
        self.problem: str | None = None  # Why this engine serves uncached, from now on.
        self.contained = Contained("track a request, and so caches no more", self._give_up)
        self._client, self._requests, self._stats = client, requests, stats
        self._spills, self._storing = spills, spills.storing
        self.block_keys = block_keys
        self.load_cost = LoadCostModel()
        self.lookups = Lookups(block_keys, self.connection_for, spills, self.load_cost, stats)

    def start(self, layout: SlotLayout) -> None:
        """In the session's thread, before there is a connection to use."""
        self.reset.namespace, self.load_cost.block_bytes = layout.namespace, layout.block_bytes

    def _give_up(self, error: Exception) -> None:
        self.problem = self.problem or f"{type(error).__name__} in Pendra; see the engine's log"

    @property
    def connection(self) -> Connection | None:
        """If the tiers may be used."""
        return None if self.reset.is_due or self.problem else self._client.connection

    def connection_for(self, state: RequestState) -> Connection | None:
        self._requests.check_adapter(state)
        return None if state.reach is Reach.NOWHERE else self.connection

    @_or_else(base.RequestOffloadingContext)
    def on_new_request(self, req_context: ReqContext) -> base.RequestOffloadingContext:
        if state := self._requests.by_id.get(req_context.req_id):
            if state.hints and (connection := self.connection_for(state)):
                state.hints.begin(connection, state.request, state.owner, self.block_keys)
            self.lookups.ask(state, may_queue=len(self._requests.by_id) > 1)
        return base.RequestOffloadingContext()

    @_or_else(list)
    def leading_hits(self, keys: Iterable[OffloadKey], req_context: ReqContext) -> list[OffloadKey]:
        """Some of those at the start for which `lookup` would say HIT."""
        if req_context.load_tier_filter is not base.TierFilter.ALL:
            return []
        return list(itertools.takewhile(self._requests.by_id[req_context.req_id].tiers.get, keys))

    @_or_else(lambda: LookupResult.MISS)
    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        state = self._requests.by_id[req_context.req_id]
        if tier := state.tiers.get(key):
            if req_context.load_tier_filter.allows(*_PLACES[tier]):
                return LookupResult.HIT
        elif key in self._storing and state.tiers and may_still_wait(state):
            state.awaited_store = key
            return LookupResult.RETRY
        return LookupResult.MISS

    @_or_else(lambda: None)
    def sources(
        self, keys: Collection[OffloadKey], req_context: ReqContext
    ) -> Mapping[OffloadKey, CacheHitSource] | None:
        """Where each would be loaded from. None unless all are hits."""
        tiers = list(filter(None, map(self._requests.by_id[req_context.req_id].tiers.get, keys)))
        if not keys or len(tiers) < len(keys) or self.problem:
            return None
        return dict(zip(keys, map(_SOURCES.__getitem__, tiers), strict=True))

    @_or_else(LoadStoreSpec)  # Which no worker can load.
    def prepare_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> LoadStoreSpec:
        state = self._requests.by_id[req_context.req_id]
        state.load_began = time.monotonic()
        tiers = bytes([state.tiers.get(key) or Tier.DISK for key in keys])
        self.load_cost.load_began(state, tiers)
        return LoadOrder(b"".join(block_keys_of(keys)), tiers, state.reach)

    @_or_else(_no_store)
    def offer(
        self, keys: Collection[OffloadKey], req_context: ReqContext, is_handoff: bool
    ) -> base.PrepareStoreOutput:
        """`is_handoff`: they end at a recurrent state, and no spill would bring them."""
        state, block_keys = self._requests.by_id[req_context.req_id], self.block_keys
        found, reach = state.found, state.reach
        if self.connection_for(state) is None:
            self._stats.skipped(len(keys), "not_ready" if state.reach else "erased")
            keys = ()
        elif (found and not (found.ram_usable or found.disk_usable or found.shared)) or (
            state.hints and state.hints.stores_nothing
        ):
            keys = ()
        held = (Tier.RAM,) if found and found.ram_usable else (Tier.RAM, Tier.DISK)
        due = keys if is_handoff else self._spills.to_store_now(state.owner, keys)
        unheld = (key for key in due if state.tiers.get(key) not in held)
        if not (wanted := [key for key in unheld if self._storing.reach_of(key) < reach]):
            return _no_store()
        end = req_context.get_offload_key_position(wanted[0]) or 0
        if is_handoff and not block_keys.is_whole_block(end):
            reach = Reach.PRIVATE  # The rest of a partial block may hold another request's tokens.
        start = max(end - block_keys.block_tokens[base.get_offload_group_idx(wanted[0])], 0)
        self._storing.began(wanted, reach)
        self._spills.took_room(len(wanted))
        state.stores += 1
        position = block_keys.keys_before(start)
        span = p.Span(block_keys_of(wanted), reach, state.owner.tag, position, state.owner.salt)
        on_end = functools.partial(self._store_ended, state, wanted)
        return base.PrepareStoreOutput(wanted, Offer(span, on_end), [])

    def _store_ended(self, state: RequestState, keys: list[OffloadKey]) -> None:
        state.stores -= 1
        self._storing.ended(keys)
        self._retire(state)

    @_or_else(lambda: None)
    def load_ended(self, req_context: ReqContext, success: bool) -> None:
        state = self._requests.by_id[req_context.req_id]
        self._stats.load_ended(state, success)
        state.load_began = 0.0
        if not success:
            forget_answer(state)
        self._retire(state)

    @_or_else(lambda: None)
    def on_request_finished(self, req_context: ReqContext) -> None:
        if state := self._requests.by_id.get(req_context.req_id):
            state.finished = True
            self._retire(state)

    def _retire(self, state: RequestState) -> None:
        if not state.finished or state.stores or state.load_began:
            return
        request, reused = state.request, state.reused_tokens
        if self._requests.by_id.get(request.request_id) is state:  # A caller may reuse its id.
            del self._requests.by_id[request.request_id]
        if reused is not None and (connection := self.connection_for(state)):
            computed = min(request.num_computed_tokens, request.num_tokens)
            block_keys = self.block_keys
            keys, known = block_keys.keys(request, computed), block_keys.keys_before(reused + 1)
            # A prompt of whole blocks always computes its last block again, which is no work.
            is_repeat = (
                block_keys.is_whole_block(computed) and computed == request.num_prompt_tokens
            )
            worked = not is_repeat or computed - reused > min(block_keys.block_tokens.values())
            ended = p.RequestEnded(block_keys_of(keys), state.reach, state.owner.tag, known, worked)
            ended.prompt_keys = block_keys.keys_before(request.num_prompt_tokens)
            ended.tokens, ended.reply_tokens = computed, request.num_output_tokens
            if state.hints:
                state.hints.end(connection, state.owner, ended.keys)
            self._spills.request_ended(connection, state.owner, keys, ended)

    @_or_else(lambda: None)
    def reset_cache(self) -> None:
        """vLLM forgets the loads in flight, so they never reach `load_ended`."""
        for state in list(self._requests.by_id.values()):
            if state.load_began:
                self._stats.load_ended(state, success=False)
            state.load_began = 0.0
            forget_answer(state)
            self._retire(state)
