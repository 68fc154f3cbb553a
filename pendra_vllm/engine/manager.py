"""The scheduler side: which blocks hit, and which are worth storing."""

import itertools
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import wait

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
    get_offload_group_idx,
)
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ..keeper import protocol as p
from ..keeper.client import KeeperClient
from ..keeper.link import Link
from ..keeper.protocol import Tier
from ..rules.keys import KEY_BYTES, copy_keys
from .counts import Counts
from .jobs import LoadOrder, StoreOrder
from .pace import Pace
from .requests import Requests, Tracked

BLOCKING_SECONDS = 0.003  # All that the scheduler itself waits for one answer.
GIVE_UP_SECONDS = 1.0  # All that a request waits for its answer.
FRESH_SECONDS = 2.0
_SOURCES = {int(Tier.RAM): CacheHitSource.HOST, int(Tier.DISK): CacheHitSource.DISK}
_MEDIA = {int(Tier.RAM): Medium.CPU, int(Tier.DISK): Medium.STORAGE}


def _is_patient(tracked: Tracked) -> bool:
    return time.monotonic() - (tracked.waiting_since or 0) < GIVE_UP_SECONDS


class PendraManager(OffloadingManager):
    def __init__(
        self, config: OffloadingConfig, client: KeeperClient, requests: Requests, counts: Counts
    ) -> None:
        self.has_partial_tails = False
        self.unsavable = True  # Until the engine's identity is known.
        self.paused = False
        self.pace = Pace()
        self.on_flushed: Callable[[], None] = lambda: None
        self._client = client
        self._requests = requests
        self._counts = counts
        self._tokens_per_hash = config.cache.tokens_per_hash
        self._block_tokens = {group.group_id: group.tokens_per_block for group in config.groups}
        self._storing: dict[bytes, bool] = {}  # With whether it is for a private request.

    def _keys(self, tracked: Tracked, tokens: int, partial_tails: bool = False) -> list[bytes]:
        """Of the first `tokens`, in the order of the prompt, over all groups."""
        hashes = tracked.request.block_hashes[: tokens // self._tokens_per_hash]
        strides = {
            group: 1 if partial_tails else size // self._tokens_per_hash
            for group, size in self._block_tokens.items()
        }
        lists = [copy_keys(hashes[step - 1 :: step], group) for group, step in strides.items()]
        if len(lists) == 1:
            return lists[0][: p.MAX_KEYS]
        ends = [range(step, len(hashes) + 1, step) for step in strides.values()]
        ordered = sorted(itertools.chain(*map(zip, ends, lists)))
        return [key for _, key in ordered[: p.MAX_KEYS]]

    def _keys_before(self, tokens: int) -> int:
        return sum(tokens // size for size in self._block_tokens.values())

    def _is_private(self, tracked: Tracked) -> bool:
        return tracked.private or not tracked.cleared_for_disk or self.unsavable

    def _usable_link(self, tracked: Tracked) -> Link | None:
        return None if self.paused or self._requests.is_spoiled(tracked) else self._client.link

    def _ask(self, tracked: Tracked) -> None:
        """One question for the whole request, never one a block."""
        tracked.asked_at, tracked.awaited_store = time.monotonic(), None
        tracked.question, tracked.found, tracked.tiers = None, None, {}
        if link := self._usable_link(tracked):
            keys = self._keys(tracked, tracked.request.num_tokens, self.has_partial_tails)
            answer = link.ask(p.Lookup(keys, tracked.private or self.unsavable))[1]
            tracked.question = keys, answer
            answer.add_done_callback(lambda _: tracked.learn_privacy(answer.result()))

    def has_answer(self, tracked: Tracked) -> bool:
        """Call before vLLM looks a request's keys up. If not, the request waits a step."""
        now = time.monotonic()
        first_try = tracked.waiting_since is None
        tracked.waiting_since = tracked.waiting_since or now
        if tracked.awaited_store in self._storing and _is_patient(tracked):
            return False
        # An answer that the request has already waited for is used however old: it is its turn.
        stale = now - tracked.asked_at > FRESH_SECONDS and (first_try or not tracked.question)
        if asks_again := bool(tracked.awaited_store or stale):
            self._ask(tracked)
        if tracked.question is not None:
            keys, answer = tracked.question
            if first_try or asks_again:
                wait([answer], BLOCKING_SECONDS)
            if not answer.done() and self._client.link and now - tracked.asked_at < GIVE_UP_SECONDS:
                return False
            tracked.question = None
            if answer.done() and isinstance(found := answer.result(), p.Found):
                tracked.learn_privacy(found)
                tracked.found = found
                tracked.tiers = dict(zip(keys, self._worth_loading(tracked, found), strict=True))
        if self._usable_link(tracked) is None:
            tracked.tiers = {}
        return True

    def _worth_loading(self, tracked: Tracked, found: p.Found) -> bytes:
        tokens = tracked.request.num_tokens
        past_pool = found.tiers[len(found.tiers) * tracked.pool_tokens // tokens :]
        if not self.pace.should_compute(past_pool, tokens - tracked.pool_tokens, found.disk_rate):
            return found.tiers
        self._counts.declined(tracked)
        return found.tiers.replace(bytes([Tier.DISK]), bytes([Tier.NONE]))

    def forget_answer(self, tracked: Tracked) -> None:
        tracked.asked_at, tracked.waiting_since, tracked.tiers = float("-inf"), None, {}

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        if tracked := self._requests.by_id.get(req_context.req_id):
            self._ask(tracked)
        return RequestOffloadingContext()

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        tracked = self._requests.by_id[req_context.req_id]
        if tier := tracked.tiers.get(short := key[-KEY_BYTES:]):
            wanted = req_context.load_tier_filter
            if wanted is wanted.ALL or wanted.allows(_MEDIA[tier], Locality.LOCAL):
                return LookupResult.HIT
        elif short in self._storing and tracked.tiers and _is_patient(tracked):
            tracked.awaited_store = short
            return LookupResult.RETRY
        return LookupResult.MISS

    def commit_hits(
        self, keys: Collection[OffloadKey], req_context: ReqContext
    ) -> Mapping[OffloadKey, CacheHitSource] | None:
        """Nothing is pinned: the lookup made them the newest, and a failed load is a miss."""
        if not keys:
            return None
        tiers = self._requests.by_id[req_context.req_id].tiers
        sources = {key: _SOURCES.get(tiers.get(key[-KEY_BYTES:], 0)) for key in keys}
        return None if None in sources.values() else sources  # type: ignore[return-value]

    def prepare_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> LoadStoreSpec:
        tracked = self._requests.by_id[req_context.req_id]
        tracked.load_began = time.monotonic()
        short = [key[-KEY_BYTES:] for key in keys]
        on_disk = bytes([tier != Tier.RAM for tier in map(tracked.tiers.get, short)])
        self.pace.load_began(tracked, on_disk.count(1))
        return LoadOrder(short, on_disk, self._is_private(tracked))

    def prepare_store(
        self,
        keys: Collection[OffloadKey],
        req_context: ReqContext,
        *,
        trigger: StoreTrigger,
        drain: bool = False,
    ) -> PrepareStoreOutput:
        tracked = self._requests.by_id[req_context.req_id]
        found, private = tracked.found, self._is_private(tracked)
        if self._usable_link(tracked) is None:
            self._counts.skipped(len(keys), "not_ready")
            keys = ()
        elif found and not found.ram_asked and not found.disk_asked:
            keys = ()
        held = (Tier.RAM,) if found and found.ram_asked else (Tier.RAM, Tier.DISK)
        wanted = [
            key
            for key in keys
            if tracked.tiers.get(short := key[-KEY_BYTES:]) not in held
            and self._storing.get(short) not in (False, private)
        ]
        if not wanted:
            return PrepareStoreOutput([], LoadStoreSpec(), [])
        end = req_context.get_offload_key_position(wanted[0]) or 0
        if trigger is StoreTrigger.ON_HANDOFF and any(end % n for n in self._block_tokens.values()):
            private = True  # The rest of a partial block may hold another request's tokens.
        start = end - self._block_tokens[get_offload_group_idx(wanted[0])]
        position = self._keys_before(max(start, 0))
        order = StoreOrder(
            [key[-KEY_BYTES:] for key in wanted], private, tracked.chain, position, tracked.salt
        )
        self._storing.update(dict.fromkeys(order.keys, private))
        tracked.stores += 1
        return PrepareStoreOutput(wanted, order, [])

    def on_step_end(self, context: StepEndContext) -> StepResult:
        for transfer in context.transfers:
            tracked = self._requests.by_id[transfer.req_context.req_id]
            if transfer.trigger is None:
                self._counts.load_ended(tracked, transfer.success)
                tracked.load_began = 0.0
                if not transfer.success:
                    self.forget_answer(tracked)
            else:
                tracked.stores -= 1
                for key in transfer.keys:
                    self._storing.pop(key[-KEY_BYTES:], None)
            self._retire(tracked)
        self.pace.step_ended()
        return StepResult(stats=self._counts.take_stats())

    def on_request_finished(self, req_context: ReqContext) -> None:
        if tracked := self._requests.by_id.get(req_context.req_id):
            tracked.finished = True
            self._retire(tracked)

    def _retire(self, tracked: Tracked) -> None:
        if not tracked.finished or tracked.stores or tracked.load_began:
            return
        request, reused = tracked.request, tracked.reused_tokens
        del self._requests.by_id[request.request_id]
        if reused is not None and (link := self._usable_link(tracked)):
            computed = min(request.num_computed_tokens, request.num_tokens)
            keys = self._keys(tracked, computed)
            # A prompt of whole blocks always computes its last token again, which is no work.
            worked = computed - reused > min(self._block_tokens.values())
            private = self._is_private(tracked)
            link.tell(p.Used(keys, private, tracked.chain, self._keys_before(reused + 1), worked))

    def reset_cache(self) -> None:
        """vLLM forgets the jobs in flight, so they never reach `on_step_end`."""
        self._storing.clear()
        for tracked in list(self._requests.by_id.values()):
            if tracked.load_began:
                self._counts.load_ended(tracked, success=False)
            tracked.stores, tracked.load_began, tracked.question = 0, 0.0, None
            self.forget_answer(tracked)
            self._retire(tracked)

    def on_reset_flushed(self) -> None:
        self.on_flushed()
