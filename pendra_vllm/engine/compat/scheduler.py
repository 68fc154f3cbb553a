"""Our changes to the private parts of vLLM's offloading scheduler, on the scheduler's thread.

These classes fit the newest release. Those in `older/` change what differs before it.
"""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.base import OffloadKey, ReqContext
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from ..connector.jobs import Step
from ..connector.scheduler.manager import PendraManager
from ..connector.scheduler.session import EngineSession
from ..connector.scheduler.side import SchedulerSide
from ..connector.scheduler.stores.hints import Actions
from .release import since
from .wraps import require, require_overridden, wrap

DECODED_TOKENS_AT_ONCE = 64  # An offer costs the scheduler and the keeper far more than a block.


class Manager(PendraManager):
    def commit_hits(
        self, keys: Collection[OffloadKey], req_context: ReqContext
    ) -> Mapping[OffloadKey, CacheHitSource] | None:
        """Nothing is pinned: the lookup made them the newest, and a failed load is a miss."""
        return self.sources(keys, req_context)

    def prepare_store(
        self,
        keys: Collection[OffloadKey],
        req_context: ReqContext,
        *,
        trigger: "base.StoreTrigger",
        drain: bool = False,
    ) -> base.PrepareStoreOutput:
        return self.offer(keys, req_context, trigger is base.StoreTrigger.ON_HANDOFF)

    def on_step_end(self, context: "base.StepEndContext") -> "base.StepResult":
        for load in context.transfers:
            self.load_ended(load.req_context, load.success)
        return base.StepResult()


class Scheduler(SchedulerSide):
    manager_class: ClassVar[type[Manager]] = Manager

    def __init__(self, session: EngineSession, config: VllmConfig, caches: KVCacheConfig) -> None:
        super().__init__(session, config, caches)
        require_overridden(Scheduler, "_maximal_prefix_lookup")
        require(self, "_sliding_window_groups _req_status")
        require(SchedulerOutput, "has_sync_kv_loads")
        self._caches, self._ranks = caches, config.parallel_config.world_size
        self._can_write = self._take_over_stores()
        # A window's blocks, and states, are freed while their request still runs.
        largest = max(group.tokens_per_chunk for group in self.config.kv_group_configs)
        self._lag = 0 if self._sliding_window_groups else (DECODED_TOKENS_AT_ONCE - 1) // largest

    def _take_over_stores(self) -> bool:
        """Returns whether it may store at all."""
        require_overridden(Scheduler, "_track_store_job")
        require(self, "_store_handlers _generate_job_id access_mode")
        self._on_compute: Any = self._store_handlers[base.StoreTrigger.ON_COMPUTE]
        require(self._on_compute, "_next_stored_chunk_idxs")

        @wrap(self._on_compute, "build_store_jobs")
        def build(original: Any, scheduler_output: Any, req_states: Any, sink: Any) -> None:
            original(self._only_with_news(scheduler_output), req_states, sink)

        return self.access_mode.can_write

    def bind_pool(self, manager: KVCacheManager) -> None:
        require(manager.block_pool, "is_block_unmaterialized")
        self._written()  # It checks a name.
        # A spill can't serve a window or a state: the pool frees and rewrites those early.
        is_on_host = any(group.host_resident for group in self._caches.kv_cache_groups)
        spilling = [
            group.group_idx
            for group in self.config.kv_group_configs
            if self._can_write
            and not is_on_host
            and group.sliding_window_size_in_chunks is None
            and not group.requires_cow_source
        ]
        self.session.bind_pool(manager.block_pool, self._block_bytes(), spilling)

    def _block_bytes(self) -> int:
        """Of one block of the pool, over all ranks."""
        stages = self._caches.pipeline_stages
        return sum(stage.bytes_per_block for stage in stages) * (self._ranks // len(stages))

    def read_hints(self, request: Request) -> Actions:
        from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

        assert request.kv_hints is not None
        found = parse_cpu_actions(request.kv_hints, request.session_id)
        return Actions(found.retains, found.releases, found.invalidations, found.invalidate_request)

    def _maximal_prefix_lookup(
        self,
        keys: Iterable[OffloadKey],
        req_context: ReqContext,
        req: Any,
        group_config: Any,
        start_chunk_idx: int,
        **more: Any,
    ) -> int | None:
        """Its walk over a prompt's known hits is done in one go."""
        assert isinstance(keys, Sequence)
        count = len(hits := self.manager.leading_hits(keys, req_context))
        walk, start = super()._maximal_prefix_lookup, start_chunk_idx + count
        rest = walk(keys[count:], req_context, req, group_config, start, **more)
        if since("0.36"):
            more["probe"].readable_keys.update(hits)
            more["probe"].num_readable_prefix_chunks += count
        return None if rest is None else count + rest

    def _offered_chunks(self) -> Mapping[str, Sequence[int]]:
        """By request, and then by group."""
        offered: Mapping[str, Sequence[int]] = self._on_compute._next_stored_chunk_idxs
        return offered

    def _only_with_news(self, output: SchedulerOutput) -> SchedulerOutput:
        """Most steps of a decode have nothing to offer, and vLLM's own search is slow to see it."""
        # So many decoded blocks may wait for the next. A finished request's never do.
        decode_lag = 0 if self.pool_is_crowded() else self._lag
        groups = list(enumerate(group.hashes_per_chunk for group in self.config.kv_group_configs))
        due, offered = {}, self._offered_chunks()
        for id, tokens in output.num_scheduled_tokens.items():
            if (chunks := offered.get(id)) is None:
                due[id] = tokens
                continue
            request = self._req_status[id].req
            lag = decode_lag if request.num_computed_tokens >= request.num_prompt_tokens else 0
            for number, hashes in groups:
                if len(request.block_hashes) // hashes > chunks[number] + lag:
                    due[id] = tokens
        narrowed = copy.copy(output)
        narrowed.num_scheduled_tokens = due
        return narrowed

    def _track_store_job(
        self,
        req_id: str,
        keys: Collection[OffloadKey],
        *,
        trigger: "base.StoreTrigger",
        fenced_block_ids: list[int] | None,
        deferred_fence_block_ids: list[int] | None,
    ) -> int:
        """Not tracked by vLLM, which would fence a whole job for the sake of one block."""
        job_id = self._generate_job_id()
        if trigger is base.StoreTrigger.ON_COMPUTE and self._req_status[req_id].req.is_finished():
            self.already_whole.add(job_id)
        return job_id

    def _written(self) -> set[int]:
        """The set that vLLM fills in, with the blocks that this step writes."""
        require(self, "_current_batch_write_candidate_block_ids")
        return self._current_batch_write_candidate_block_ids

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        step = self.build_step(scheduler_output, self._written())
        # Then vLLM starts loads before the forward pass, not after it, which saves them a step.
        scheduler_output.has_sync_kv_loads |= bool(step.loads)
        return step
