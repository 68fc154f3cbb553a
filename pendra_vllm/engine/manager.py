"""The scheduler side: which blocks hit, and which are worth storing."""

import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar, cast

from vllm.v1.kv_offload.base import (
    LoadStoreSpec,
    Locality,
    LookupResult,
    Medium,
    OffloadingManager,
    OffloadKey,
    PrepareStoreOutput,
    ReqContext,
    RequestOffloadingContext,
    StepEndContext,
    StepResult,
    StoreTrigger,
    TierFilter,
    get_offload_group_idx,
)
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ..keeper import protocol as p
from ..keeper.client import KeeperClient
from ..keeper.link import Link
from ..keeper.protocol import Tier
from ..rules.keys import copy_keys
from ..transfer.faults import Contained
from .batches import Offer
from .counts import Counts
from .erasure import NamespaceReset
from .grid import Grid
from .jobs import LoadOrder
from .lookups import Lookups, forget_answer, is_patient
from .pace import Pace
from .requests import Requests, Tracked

_SOURCES = {int(Tier.RAM): CacheHitSource.HOST, int(Tier.DISK): CacheHitSource.DISK}
_MEDIA = {int(Tier.RAM): Medium.CPU, int(Tier.DISK): Medium.STORAGE}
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


def _no_store() -> PrepareStoreOutput:
    return PrepareStoreOutput([], LoadStoreSpec(), [])


class PendraManager(OffloadingManager):
    def __init__(
        self, config: OffloadingConfig, client: KeeperClient, requests: Requests, counts: Counts
    ) -> None:
        self.paused = False
        self.reset = NamespaceReset(client)
        self.problem: str | None = None  # Why this engine serves uncached, from now on.
        self.contained = Contained("keep its books, and so caches no more", self._give_up)
        self.on_flushed: Callable[[], None] = lambda: None
        self._client = client
        self._requests = requests
        self._counts = counts
        self._storing: dict[bytes, bool] = {}  # With whether it is for a private request.
        self.grid = Grid(config)
        self.pace = Pace()
        self.lookups = Lookups(self.grid, self._link_for, self._storing, self.pace, counts)

    def _give_up(self, error: Exception) -> None:
        self.problem = self.problem or f"{type(error).__name__} in Pendra; see the engine's log"

    def _link_for(self, tracked: Tracked) -> Link | None:
        unusable = self.paused or self.reset.is_due or self.problem
        return None if self._requests.is_spoiled(tracked) or unusable else self._client.link

    @_or_else(RequestOffloadingContext)
    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        if tracked := self._requests.by_id.get(req_context.req_id):
            self.lookups.ask(tracked)
        return RequestOffloadingContext()

    @_or_else(list)
    def leading_hits(self, keys: Iterable[OffloadKey], req_context: ReqContext) -> list[OffloadKey]:
        """Some of those at the start for which `lookup` would say HIT."""
        if req_context.load_tier_filter is not TierFilter.ALL:
            return []
        return list(itertools.takewhile(self._requests.by_id[req_context.req_id].tiers.get, keys))

    @_or_else(lambda: LookupResult.MISS)
    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        tracked = self._requests.by_id[req_context.req_id]
        if tier := tracked.tiers.get(key):
            if req_context.load_tier_filter.allows(_MEDIA[tier], Locality.LOCAL):
                return LookupResult.HIT
        elif key in self._storing and tracked.tiers and is_patient(tracked):
            tracked.awaited_store = key
            return LookupResult.RETRY
        return LookupResult.MISS

    @_or_else(lambda: None)
    def commit_hits(
        self, keys: Collection[OffloadKey], req_context: ReqContext
    ) -> Mapping[OffloadKey, CacheHitSource] | None:
        """Nothing is pinned: the lookup made them the newest, and a failed load is a miss."""
        tiers = list(filter(None, map(self._requests.by_id[req_context.req_id].tiers.get, keys)))
        if not keys or len(tiers) < len(keys) or self.problem:
            return None
        return dict(zip(keys, map(_SOURCES.__getitem__, tiers), strict=True))

    @_or_else(LoadStoreSpec)  # Which no worker can load.
    def prepare_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> LoadStoreSpec:
        tracked, ram = self._requests.by_id[req_context.req_id], int(Tier.RAM)
        tracked.load_began = time.monotonic()
        on_disk = bytes([tier != ram for tier in map(tracked.tiers.get, keys)])
        self.pace.load_began(tracked, on_disk.count(1))
        return LoadOrder(b"".join(copy_keys(keys)), on_disk, tracked.off_disk)

    @_or_else(_no_store)
    def prepare_store(
        self,
        keys: Collection[OffloadKey],
        req_context: ReqContext,
        *,
        trigger: StoreTrigger,
        drain: bool = False,
    ) -> PrepareStoreOutput:
        tracked, grid = self._requests.by_id[req_context.req_id], self.grid
        found, private = tracked.found, tracked.off_disk
        if self._link_for(tracked) is None:
            self._counts.skipped(len(keys), "erased" if tracked.spoiled else "not_ready")
            keys = ()
        elif found and not found.ram_asked and not found.disk_asked:
            keys = ()
        held = (Tier.RAM,) if found and found.ram_asked else (Tier.RAM, Tier.DISK)
        wanted = [
            key
            for key in keys
            if tracked.tiers.get(key) not in held and self._storing.get(key) not in (False, private)
        ]
        if not wanted:
            return _no_store()
        end = req_context.get_offload_key_position(wanted[0]) or 0
        if trigger is StoreTrigger.ON_HANDOFF and not grid.is_whole_block(end):
            private = True  # The rest of a partial block may hold another request's tokens.
        start = max(end - grid.block_tokens[get_offload_group_idx(wanted[0])], 0)
        self._storing.update(dict.fromkeys(wanted, private))
        tracked.stores += 1
        position = grid.keys_before(start)
        span = p.Span(copy_keys(wanted), private, tracked.chain, position, tracked.salt)
        on_end = functools.partial(self._store_ended, tracked, wanted)
        return PrepareStoreOutput(wanted, Offer(span, on_end), [])

    def _store_ended(self, tracked: Tracked, keys: list[OffloadKey]) -> None:
        tracked.stores -= 1
        for key in keys:
            self._storing.pop(key, None)
        self._retire(tracked)

    @_or_else(StepResult)
    def on_step_end(self, context: StepEndContext) -> StepResult:
        for load in context.transfers:
            tracked = self._requests.by_id[load.req_context.req_id]
            self._counts.load_ended(tracked, load.success)
            tracked.load_began = 0.0
            if not load.success:
                forget_answer(tracked)
            self._retire(tracked)
        self.pace.step_ended()
        self._counts.price(self.pace.prefill.recent())
        return StepResult(stats=self._counts.take_stats())

    @_or_else(lambda: None)
    def on_request_finished(self, req_context: ReqContext) -> None:
        if tracked := self._requests.by_id.get(req_context.req_id):
            tracked.finished = True
            self._retire(tracked)

    def _retire(self, tracked: Tracked) -> None:
        if not tracked.finished or tracked.stores or tracked.load_began:
            return
        request, reused = tracked.request, tracked.reused_tokens
        if self._requests.by_id.get(request.request_id) is tracked:  # A caller may reuse its id.
            del self._requests.by_id[request.request_id]
        if reused is not None and (link := self._link_for(tracked)):
            computed = min(request.num_computed_tokens, request.num_tokens)
            keys = copy_keys(self.grid.keys(request, computed))
            # A prompt of whole blocks always computes its last token again, which is no work.
            worked = computed - reused > min(self.grid.block_tokens.values())
            known = self.grid.keys_before(reused + 1)
            link.tell(
                p.Used(keys, tracked.off_disk, tracked.chain, known, worked, not tracked.is_public)
            )

    @_or_else(lambda: None)
    def reset_cache(self) -> None:
        """vLLM forgets the loads in flight, so they never reach `on_step_end`."""
        for tracked in list(self._requests.by_id.values()):
            if tracked.load_began:
                self._counts.load_ended(tracked, success=False)
            tracked.load_began = 0.0
            forget_answer(tracked)
            self._retire(tracked)

    @_or_else(lambda: None)
    def on_reset_flushed(self) -> None:
        self.on_flushed()
