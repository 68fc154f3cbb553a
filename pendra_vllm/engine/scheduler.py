"""vLLM's offloading scheduler. It chooses the blocks; our batches carry and fence the stores."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
    TransferJob,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import (
    OffloadingConnectorScheduler,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import RequestOffloadState
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.store_triggers import on_compute
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import (
    GPULoadStoreSpec,
    OffloadingSpec,
    OffloadKey,
    ReqContext,
    StoreTrigger,
)
from vllm.v1.outputs import KVConnectorOutput

from .batches import Batches, Offer
from .jobs import Step
from .manager import PendraManager

DECODED_TOKENS_AT_ONCE = 64  # An offer costs the scheduler and the keeper far more than a block.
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


class PendraScheduler(OffloadingConnectorScheduler):
    manager: PendraManager

    def __init__(self, spec: OffloadingSpec, config: VllmConfig, caches: KVCacheConfig) -> None:
        super().__init__(spec, config, caches)
        self._on_compute = _OnCompute(self.config, self._events_tracker)
        self._store_handlers[_OnCompute.trigger] = self._on_compute
        # A window's blocks, and states, are freed while their request still runs.
        largest = max(group.tokens_per_chunk for group in self.config.kv_group_configs)
        self._lag = 0 if self._sliding_window_groups else (DECODED_TOKENS_AT_ONCE - 1) // largest
        self.is_crowded: Callable[[], bool] = lambda: True  # So freed blocks are reused at once.
        self.batches = Batches(self.config.num_workers)
        self._already_whole: set[int] = set()  # Of this step's store jobs.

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
        hits = self.manager.leading_hits(keys, req_context)
        probe.readable_keys.update(hits)
        rest = super()._maximal_prefix_lookup(
            keys[len(hits) :],
            req_context,
            req,
            group_config,
            start_chunk_idx + len(hits),
            probe=probe,
        )
        probe.num_readable_prefix_chunks += len(hits)
        return None if rest is None else len(hits) + rest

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
            self._already_whole.add(job_id)
        return job_id

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        self._on_compute.lag = 0 if self.is_crowded() else self._lag
        written = self._current_batch_write_candidate_block_ids  # The next call fills it in.
        meta = super().build_connector_meta(scheduler_output)
        assert isinstance(meta, OffloadingConnectorMetadata)
        idle = not scheduler_output.total_num_scheduled_tokens
        step = Step(idle, meta.load_jobs, meta.jobs_to_flush or set(), overwritten=None)
        with self.manager.contained:
            # A finished request's blocks may be reused in this very step. Others it still makes.
            while self._already_whole:
                self._add(meta.store_jobs.pop(self._already_whole.pop()))
            ram_blocks = self.manager.lookups.ram_blocks
            step.stores, step.overwritten = self.batches.take(written, idle, ram_blocks)
            for job in meta.store_jobs.values():
                self._add(job)
            return step
        with self.manager.contained:  # Nothing says any longer that the pool still holds them.
            self.batches.drop_unsent()
        return step

    def _add(self, job: TransferJob) -> None:
        offer, source = job.dst_spec, job.src_spec
        assert isinstance(offer, Offer) and isinstance(source, GPULoadStoreSpec)
        groups = [group for group, size in enumerate(source.group_sizes) for _ in range(size)]
        assert len(groups) == len(offer.span.keys)
        self.batches.add(offer, groups, source.block_ids.tolist())

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if isinstance(meta := connector_output.kv_connector_worker_meta, OffloadingWorkerMetadata):
            for id in [id for id in meta.completed_jobs if id < 0]:
                ranks = meta.completed_jobs.pop(id)
                with self.manager.contained:
                    self.batches.reported(id, ranks)
        super().update_connector_output(connector_output)

    def has_pending_push_work(self) -> bool:
        return self.batches.pending or super().has_pending_push_work()
