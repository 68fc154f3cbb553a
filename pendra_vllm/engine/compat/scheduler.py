"""Our changes to the private parts of vLLM's offloading scheduler, on the scheduler's thread."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import RequestOffloadState
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.store_triggers import on_compute
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import OffloadKey, ReqContext, StoreTrigger

from ..connector.jobs import Step
from ..connector.scheduler.session import EngineSession
from ..connector.scheduler.side import SchedulerSide
from .wraps import require, require_overridden

DECODED_TOKENS_AT_ONCE = 64  # An offer costs the scheduler and the keeper far more than a block.
require(on_compute, "_OfferResult")
_NOTHING_NEW = on_compute._OfferResult(done=True)


class _OnCompute(on_compute.OnComputeStoreHandler):
    lag = 0  # How many decoded blocks may wait for the next. A finished request's never do.

    def _offer(
        self, req_status: RequestOffloadState, scheduler_output: Any, sink: Any, *, drain: bool
    ) -> on_compute._OfferResult:
        """Most steps of a decode have nothing to offer, and vLLM's own search is slow to see it."""
        request = req_status.req
        if drain or (offered := self._next_stored_chunk_idxs.get(request.request_id)) is None:
            return super()._offer(req_status, scheduler_output, sink, drain=drain)
        lag = self.lag if request.num_computed_tokens >= request.num_prompt_tokens else 0
        for number, group in enumerate(self._config.kv_group_configs):
            if len(request.block_hashes) // group.hashes_per_chunk > offered[number] + lag:
                return super()._offer(req_status, scheduler_output, sink, drain=drain)
        return _NOTHING_NEW


class PendraScheduler(SchedulerSide):
    def __init__(self, session: EngineSession, config: VllmConfig, caches: KVCacheConfig) -> None:
        super().__init__(session, config, caches)
        require_overridden(PendraScheduler, "_maximal_prefix_lookup _track_store_job")
        require_overridden(_OnCompute, "_offer")
        require(self, "_events_tracker _store_handlers _sliding_window_groups _req_status")
        require(self, "_generate_job_id _current_batch_write_candidate_block_ids")
        require(SchedulerOutput, "has_sync_kv_loads")
        self._on_compute = _OnCompute(self.config, self._events_tracker)
        require(self._on_compute, "_next_stored_chunk_idxs _config")
        self._store_handlers[_OnCompute.trigger] = self._on_compute
        # A spill can't serve a window or a state: the pool frees and rewrites those early.
        require(self, "access_mode")
        groups = self.config.kv_group_configs
        can_spill = self.access_mode.can_write and not any(
            x.host_resident for x in caches.kv_cache_groups
        )
        self.spilling_groups = [
            group.group_idx
            for group in groups
            if can_spill
            and group.sliding_window_size_in_chunks is None
            and not group.requires_cow_source
        ]
        # A window's blocks, and states, are freed while their request still runs.
        largest = max(group.tokens_per_chunk for group in self.config.kv_group_configs)
        self._lag = 0 if self._sliding_window_groups else (DECODED_TOKENS_AT_ONCE - 1) // largest

    def _maximal_prefix_lookup(
        self,
        keys: Iterable[OffloadKey],
        req_context: ReqContext,
        req: Any,
        group_config: Any,
        start_chunk_idx: int,
        *,
        probe: Any,
    ) -> int | None:
        """Its walk over a prompt's known hits is done in one go."""
        assert isinstance(keys, Sequence)
        probe.readable_keys.update(hits := self.manager.leading_hits(keys, req_context))
        count, start, walk = len(hits), start_chunk_idx + len(hits), super()._maximal_prefix_lookup
        rest = walk(keys[count:], req_context, req, group_config, start, probe=probe)
        probe.num_readable_prefix_chunks += count
        return None if rest is None else count + rest

    def _track_store_job(
        self,
        req_id: str,
        keys: Collection[OffloadKey],
        *,
        trigger: StoreTrigger,
        fenced_block_ids: list[int] | None,
        deferred_fence_block_ids: list[int] | None,
    ) -> int:
        """Not tracked by vLLM, which would fence a whole job for the sake of one block."""
        job_id = self._generate_job_id()
        if not fenced_block_ids and self._req_status[req_id].req.is_finished():
            self.already_whole.add(job_id)
        return job_id

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        self._on_compute.lag = 0 if self.pool_is_crowded() else self._lag
        step = self.build_step(scheduler_output, self._current_batch_write_candidate_block_ids)
        # Then vLLM starts loads before the forward pass, not after it, which saves them a step.
        scheduler_output.has_sync_kv_loads |= bool(step.loads)
        return step
