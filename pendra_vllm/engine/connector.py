"""The connector: vLLM's offloading scheduler and worker, over our manager and transfers."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
)
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import CanonicalKVCaches, LoadStoreSpec
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from ..keeper.home import Home, own_variables
from ..rules.keys import Layout
from . import lifecycle
from .hooks import Hooks
from .identity import Shard, describe_shard
from .lookups import forget_answer
from .metrics import PendraMetrics
from .pages import narrow_packed_rows
from .scheduler import PendraScheduler
from .setup import complete_transfer_config
from .spec import PendraSpec
from .tenant import START_PATIENCE_SECONDS, Tenant
from .worker import PendraWorker


@dataclass
class Step(OffloadingConnectorMetadata):
    idle: bool = False
    crowded: bool = False  # The next step may overwrite blocks that this one offers.
    seats: dict[int, tuple[Layout, int]] = field(default_factory=dict)  # Sent once.


class PendraConnector(Hooks, OffloadingConnector):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        # Not the parent's, which builds a spec that sees neither config.
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        complete_transfer_config(vars(self._kv_transfer_config))
        config = build_offloading_config(vllm_config, kv_cache_config)
        self._canonical_layout = False
        self.connector_scheduler = self.connector_worker = None
        if role == KVConnectorRole.SCHEDULER:
            self.tenant = Tenant(vllm_config, kv_cache_config, config)
            self._seated = False
            spec = PendraSpec(config, manager=self.tenant.manager)
            scheduler = PendraScheduler(spec, vllm_config, kv_cache_config)
            self.tenant.manager.grid.has_partial_tails = scheduler.config.supports_partial_tail
            self.connector_scheduler = scheduler
            lifecycle.watch(vllm_config, self)
        else:
            self._engine_id = config.engine_id
            self._unasked: dict[int, LoadStoreSpec] = {}  # This step's stores.
            spec = PendraSpec(config, build_worker=self._build_worker)
            self.connector_worker = OffloadingConnectorWorker(spec, vllm_config, kv_cache_config)

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> KVConnectorPromMetrics:
        return PendraMetrics(*args, **kwargs)

    def shutdown(self) -> None:
        super().shutdown()
        if self.connector_scheduler is not None:
            self.tenant.close()

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._layers = kv_caches
        super().register_kv_caches(kv_caches)

    def _build_worker(self, caches: CanonicalKVCaches) -> PendraWorker:
        self._only_own_bytes = narrow_packed_rows(caches, self._layers, self._kv_cache_config)
        # The shapes show the kernels' own block size.
        self._shapes = {name: list(view.shape[1:]) for name, view in self._layers.items()}
        del self._layers
        self._worker = PendraWorker(caches, Home.from_environ(), own_variables(), self._engine_id)
        return self._worker

    def get_handshake_metadata(self) -> Shard:
        worker = self._worker
        worker.client.wait_until_connected(START_PATIENCE_SECONDS)
        configs = self._vllm_config, self._kv_cache_config
        shard = describe_shard(
            *configs, worker.page_sizes, self._only_own_bytes, worker.client.home
        )
        shard.facts["shapes"] = self._shapes
        return shard

    def handle_preemptions(self, kv_connector_metadata: KVConnectorMetadata) -> None:
        """The first call of each step."""
        step, worker = kv_connector_metadata, self._worker
        assert isinstance(step, Step)
        if step.seats:
            worker.attach(*step.seats[self._vllm_config.parallel_config.rank])
        worker.begin_step(step.idle)
        self._unasked = {job_id: job.dst_spec for job_id, job in step.store_jobs.items()}
        self._ask_for_slots(step.store_jobs if step.crowded else step.jobs_to_flush or ())
        super().handle_preemptions(step)
        worker.start_stores()

    def wait_for_save(self) -> None:
        """Stores that can wait ask for slots only now, so as not to slow the forward pass."""
        self._ask_for_slots(self._unasked)
        super().wait_for_save()  # type: ignore[no-untyped-call]

    def _ask_for_slots(self, job_ids: Container[int]) -> None:
        for job_id in [job_id for job_id in self._unasked if job_id in job_ids]:
            self._worker.expect_store(job_id, self._unasked.pop(job_id))

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        self.tenant.pool = gpu_block_pool

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        self.tenant.start([shard for shard in metadata.values() if isinstance(shard, Shard)])

    def on_new_request(self, request: Request) -> None:
        tenant = self.tenant
        tracked = tenant.requests.admit(request, tenant.manager.grid.has_partial_tails)
        if tenant.events:
            tenant.events.admit(tracked)
        super().on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tracked = self.tenant.requests.by_id[request.request_id]
        tracked.pool_tokens = num_computed_tokens
        if not request.skip_reading_external_kv and not self.tenant.manager.lookups.has_answer(
            tracked
        ):
            return None, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        tracked = self.tenant.requests.by_id[request.request_id]
        tracked.waiting_since = None
        if num_external_tokens:
            sources = super().get_external_cache_hit_sources(request, num_external_tokens)
            # What a sliding window has left behind came from no tier: the slowest one saved it.
            ram = sources.get(CacheHitSource.HOST, 0)
            disk = num_external_tokens - ram if CacheHitSource.DISK in sources else 0
            tracked.loaded = Counter(ram=num_external_tokens - disk, disk=disk)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        counts_early = not hasattr(Scheduler, "_settle_connector_lookup")  # A patch adds it.
        tracked = self.tenant.requests.by_id[request.request_id]
        return self.tenant.counts.admitted(tracked, counts_early)

    def get_kv_connector_stats(self) -> KVConnectorStats | None:
        if self.connector_scheduler is not None and (core := self.tenant.core()):
            self.tenant.counts.correct(core.scheduler.connector_prefix_cache_stats)
        return super().get_kv_connector_stats()

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVConnectorMetadata:
        tenant = self.tenant
        for request_id in scheduler_output.preempted_req_ids or ():
            if tracked := tenant.requests.by_id.get(request_id):
                forget_answer(tracked)
        pool_is_on = bool(self._vllm_config.cache_config.enable_prefix_caching)
        for new in scheduler_output.scheduled_new_reqs:
            if (tracked := tenant.requests.by_id[new.req_id]).reused_tokens is None:
                tenant.counts.started(tracked, new.num_computed_tokens, pool_is_on)
                tenant.counts.lost(
                    tenant.divergences.observe(tracked.request, new.num_computed_tokens)
                )
                tenant.manager.pace.prefill_began(tracked, new.num_computed_tokens)
        if scheduler_output.scheduled_new_reqs:
            tenant.report()
        step = Step(**vars(super().build_connector_meta(scheduler_output)))
        step.idle = not scheduler_output.total_num_scheduled_tokens
        step.crowded = tenant.pool is not None and tenant.pool.get_usage() > 0.5
        # Then vLLM starts loads before the forward pass, not after it, which saves them a step.
        scheduler_output.has_sync_kv_loads |= bool(step.load_jobs)
        if not self._seated and tenant.identity is not None:
            step.seats, self._seated = tenant.identity.seats, True
        return step

    def reset_cache(self) -> bool:
        """An external reset, or a pause that clears the caches. A sleep doesn't come here."""
        tenant, erased = self.tenant, True

        def erase() -> None:
            nonlocal erased
            erased = tenant.erase_copies()

        def resume() -> None:
            erase()  # Stores that were in flight have landed by now.
            tenant.manager.paused = False

        tenant.manager.paused, tenant.manager.on_flushed = True, resume
        super().reset_cache()
        if tenant.manager.paused:
            erase()
        return erased or tenant.pausing  # vLLM would leave a failed pause half done.
