"""The connector: vLLM's offloading scheduler over our manager, and our own worker."""

from collections import Counter
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
)
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from ..keeper.home import Home
from . import lifecycle
from .cpu_runner import fence_before_zeroing
from .hooks import Hooks
from .identity import Shard, describe_shard
from .jobs import Step
from .lookups import forget_answer
from .metrics import PendraMetrics
from .pages import PageFinder
from .scheduler import PendraScheduler
from .setup import complete_transfer_config
from .spec import PendraSpec
from .tenant import START_PATIENCE_SECONDS, Tenant
from .worker import PendraWorker


class PendraConnector(Hooks, OffloadingConnector):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        # Not the parent's, which builds a spec that sees neither config.
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        complete_transfer_config(vars(self._kv_transfer_config))
        self._offloading = config = build_offloading_config(vllm_config, kv_cache_config)
        self._canonical_layout = False
        self.connector_scheduler = self.connector_worker = None
        if role == KVConnectorRole.SCHEDULER:
            self.tenant = Tenant(vllm_config, kv_cache_config, config)
            self._manager, self._seated = self.tenant.manager, False
            spec = PendraSpec(config, self._manager)
            scheduler = PendraScheduler(spec, vllm_config, kv_cache_config)
            self._manager.grid.has_partial_tails = scheduler.config.supports_partial_tail
            self.connector_scheduler = self._scheduler = scheduler
            lifecycle.watch(vllm_config, self)

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> KVConnectorPromMetrics:
        return PendraMetrics(*args, **kwargs)

    def shutdown(self) -> None:
        super().shutdown()
        if self.connector_scheduler is not None:
            self.tenant.close()
        elif hasattr(self, "worker"):
            self.worker.close()

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        finder = PageFinder(PendraSpec(self._offloading), self._vllm_config, self._kv_cache_config)
        pool, self._only_own_bytes = finder.find(kv_caches)
        # The shapes show the kernels' own block size.
        self._shapes = {name: list(view.shape[1:]) for name, view in kv_caches.items()}
        self.worker = PendraWorker(pool, self._vllm_config, self._offloading.engine_id)
        self._step: Step | None = None
        fence_before_zeroing()

    def get_handshake_metadata(self) -> Shard:
        worker, configs = self.worker, (self._vllm_config, self._kv_cache_config)
        worker.start()
        if worker.transfers:
            worker.transfers.client.wait_until_connected(START_PATIENCE_SECONDS)
        home = Home.from_environ()
        shard = describe_shard(*configs, worker.pool.page_sizes, self._only_own_bytes, home)
        shard.facts["shapes"], shard.problem = self._shapes, worker.problem
        return shard

    def unregister_kv_caches(self) -> None:
        """Before a sleep, which frees GPU memory that waking will need again."""
        self.worker.pool_is_released(True)

    def restore_kv_caches(self) -> None:
        self.worker.pool_is_released(False)

    def handle_preemptions(self, kv_connector_metadata: KVConnectorMetadata) -> None:
        """The first call of each step. On a CPU it may come twice."""
        assert isinstance(kv_connector_metadata, Step)
        if kv_connector_metadata is not self._step:
            self._step = kv_connector_metadata
            self.worker.begin_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        assert isinstance(self._connector_metadata, Step)
        self.worker.start_loads(self._connector_metadata)

    def wait_for_save(self) -> None:
        """A step's blocks come with a later one."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self.worker.take_results()

    def build_connector_worker_meta(self) -> OffloadingWorkerMetadata | None:
        return self.worker.take_report()

    # In the scheduler. vLLM's own part of each call goes on, whatever becomes of ours.

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        self.tenant.pool = pool = gpu_block_pool
        self.tenant.eraser.watch(pool)
        self._scheduler.is_crowded = lambda: not pool.enable_caching or pool.get_usage() > 0.75

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        with self._manager.contained:
            shards = [shard for shard in metadata.values() if isinstance(shard, Shard)]
            self._scheduler.batches.slot_bytes = max(shard.slot_bytes for shard in shards)
            self.tenant.start(shards)

    def on_new_request(self, request: Request) -> None:
        with self._manager.contained:
            self.tenant.weights.before_request()
        with self._manager.contained:
            tracked = self.tenant.requests.admit(request, self._manager.grid.has_partial_tails)
            if self.tenant.events:
                self.tenant.events.admit(tracked)
        self._apply_erasures()
        super().on_new_request(request)

    def _apply_erasures(self) -> None:
        with self._manager.contained:
            if self.tenant.pool is not None:
                self.tenant.eraser.apply(self.tenant.pool, self._scheduler.batches)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        with self._manager.contained:
            self.tenant.weights.after_request()
        return super().request_finished_all_groups(request, block_ids)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        with self._manager.contained:
            tracked = self.tenant.requests.by_id[request.request_id]
            tracked.pool_tokens = num_computed_tokens
            if not (request.skip_reading_external_kv or self._manager.lookups.has_answer(tracked)):
                return None, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        with self._manager.contained:
            tracked = self.tenant.requests.by_id[request.request_id]
            tracked.waiting_since = None
            if num_external_tokens:
                sources = super().get_external_cache_hit_sources(request, num_external_tokens)
                # What a sliding window left behind came from no tier: the slowest one saved it.
                ram = sources.get(CacheHitSource.HOST, 0)
                disk = num_external_tokens - ram if CacheHitSource.DISK in sources else 0
                tracked.loaded = Counter(ram=num_external_tokens - disk, disk=disk)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        with self.tenant.reporting:
            counts_early = not hasattr(Scheduler, "_settle_connector_lookup")  # A patch adds it.
            tracked = self.tenant.requests.by_id[request.request_id]
            return self.tenant.counts.admitted(tracked, counts_early)
        return super().get_external_cache_hit_sources(request, num_external_tokens)

    def get_kv_connector_stats(self) -> KVConnectorStats | None:
        if self.connector_scheduler is not None and (core := self.tenant.core()):
            with self.tenant.reporting:
                self.tenant.counts.correct(core.scheduler.connector_prefix_cache_stats)
        return super().get_kv_connector_stats()

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        tenant = self.tenant
        if tenant.eraser.due:
            self._apply_erasures()
        with self._manager.contained:
            self._manager.lookups.step_ended()
            for request_id in scheduler_output.preempted_req_ids or ():
                if tracked := tenant.requests.by_id.get(request_id):
                    forget_answer(tracked)
        if scheduler_output.scheduled_new_reqs:
            with tenant.reporting:
                self._count_starts(scheduler_output)
        step = self._scheduler.build_connector_meta(scheduler_output)
        # Then vLLM starts loads before the forward pass, not after it, which saves them a step.
        scheduler_output.has_sync_kv_loads |= bool(step.loads)
        if self._has_seats_to_send() and tenant.identity:
            step.seats, self._seated = tenant.identity.seats, True
        return step

    def _count_starts(self, scheduler_output: SchedulerOutput) -> None:
        tenant, pool_is_on = self.tenant, bool(self._vllm_config.cache_config.enable_prefix_caching)
        for new in scheduler_output.scheduled_new_reqs:
            if (tracked := tenant.requests.by_id[new.req_id]).reused_tokens is None:
                tenant.counts.started(tracked, new.num_computed_tokens, pool_is_on)
                tenant.counts.lost(
                    tenant.divergences.observe(tracked.request, new.num_computed_tokens)
                )
                tenant.manager.pace.prefill_began(tracked, new.num_computed_tokens)
        tenant.report()

    def _has_seats_to_send(self) -> bool:
        return not (self._seated or self._manager.problem) and self.tenant.identity is not None

    def has_pending_push_work(self) -> bool:
        if self.tenant.eraser.due:  # An idle engine asks only this when it wakes.
            self._apply_erasures()
        return self._has_seats_to_send() or super().has_pending_push_work()

    def reset_cache(self) -> bool:
        """An external reset, or a pause that clears the caches. A sleep doesn't come here."""
        tenant, batches, erased = self.tenant, self._scheduler.batches, False
        pausing = tenant.pausing

        def erase() -> None:
            nonlocal erased
            with self._manager.contained:
                erased = tenant.erase_copies(unless_shared=pausing)

        def resume() -> None:
            erase()  # Stores that were in flight have landed by now.
            self._manager.paused = False

        self._manager.paused, self._manager.on_flushed = True, lambda: batches.when_idle(resume)
        with self._manager.contained:
            batches.drop_unsent()
        super().reset_cache()
        if self._manager.paused:
            erase()
        return erased or pausing  # vLLM would leave a failed pause half done.
