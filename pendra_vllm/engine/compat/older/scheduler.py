"""The scheduler's side on vLLM 0.35 and 0.34, on the scheduler's thread.

Types are checked against the newest vLLM, so what only these have is `Any`.
"""

from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_offload.base import OffloadKey, PrepareStoreOutput, ReqContext
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from ...connector.scheduler.stores.hints import Actions
from ..scheduler import Manager, Scheduler
from ..wraps import require, require_overridden, unsupported, wrap


class Manager035(Manager):
    def get_load_source(self, key: OffloadKey, req_context: ReqContext) -> CacheHitSource:
        sources = self.sources([key], req_context)
        return sources[key] if sources else CacheHitSource.EXTERNAL_UNSPECIFIED

    def complete_load(self, keys: Collection[OffloadKey], req_context: Any) -> None:
        """It comes for a failed load too, and only the scheduler's own record tells which."""
        status = req_context._scheduler._req_status[req_context.req_id]
        self.load_ended(req_context, not status.load_failed)


class Scheduler035(Scheduler):
    manager_class = Manager035
    _current_batch_allocated_block_ids: set[int]

    def bind_pool(self, manager: KVCacheManager) -> None:
        require_overridden(self.manager_class, "get_load_source complete_load")
        pool: Any = manager.block_pool
        self._taken: set[int] = set()  # From the free queue, since the last step.
        scheduled: set[int] = set()  # Cached as this step is scheduled, so not computed yet.
        pool.is_block_unmaterialized = lambda block: block.block_id in scheduled

        @wrap(manager, "new_step_starts")
        def begin_step(original: Any) -> None:
            scheduled.clear()
            original()

        @wrap(pool, "_insert_block_hash")
        def cache(original: Any, block_hash_with_group_id: Any, block: Any, **more: Any) -> None:
            scheduled.add(block.block_id)
            original(block_hash_with_group_id, block, **more)

        @wrap(pool, "get_new_blocks")
        def take(original: Any, num_blocks: int) -> Any:
            blocks = original(num_blocks)
            self._taken.update(block.block_id for block in blocks)
            return blocks

        super().bind_pool(manager)

    def read_hints(self, request: Request) -> Actions:
        hints = import_module("vllm.v1.kv_offload.cpu.hints")
        releases, retains = hints.parse_cpu_actions(request.kv_hints)
        return Actions(retains, releases)

    def _written(self) -> set[int]:
        """vLLM overlooks some blocks that the step takes, such as those of other groups."""
        require(self, "_current_batch_allocated_block_ids")
        self._current_batch_allocated_block_ids |= self._taken
        self._taken.clear()
        return self._current_batch_allocated_block_ids

    def reset_cache(self) -> None:
        """Requests then offer all again, also a window's blocks that others have since reused."""
        super().reset_cache()
        for status in self._req_status.values():
            for group in self._sliding_window_groups:
                ids = status.group_states[group].block_ids
                ids[:] = [0] * len(ids)


class Manager034(Manager035):
    is_handoff = False  # Set around such offers, since vLLM doesn't say.

    def prepare_store(
        self, keys: Collection[OffloadKey], req_context: ReqContext, **more: Any
    ) -> PrepareStoreOutput:
        return self.offer(keys, req_context, self.is_handoff)


class Scheduler034(Scheduler035):
    """Its stores are built and tracked in one go, so we take each job back afterwards."""

    manager_class = Manager034
    manager: Manager034
    _jobs: dict[int, Any]

    def _take_over_stores(self) -> bool:
        require(self, "_jobs _block_id_to_pending_jobs _current_batch_jobs_to_flush")
        if "access_mode" in self.session.offloading.extra_config:
            raise unsupported("access_mode in kv_connector_extra_config", "0.35")
        # Its pool then gives a whole block's hash to a state from the middle of that block.
        groups, unit = self.config.kv_group_configs, self.config.tokens_per_hash
        if any(group.requires_cow_source and group.tokens_per_block > unit for group in groups):
            causes = "--prefix-match-unit, or a draft model with smaller blocks"
            raise unsupported(f"a hybrid that matches partial blocks ({causes})", "0.35")

        @wrap(self, "_final_swa_alignment_blocks")
        def never_look_back(original: Any, group_config: Any) -> None:
            """A finished request would offer a window's blocks that others have since reused."""

        @wrap(self, "_build_partial_tail_store_jobs")
        def hand_off(original: Any, scheduler_output: SchedulerOutput) -> Any:
            self.manager.is_handoff = True
            return self._untrack(original(scheduler_output))

        @wrap(self, "_build_store_jobs")
        def build(original: Any, scheduler_output: SchedulerOutput) -> Any:
            self.manager.is_handoff = False
            jobs = self._untrack(original(self._only_with_news(scheduler_output)))
            requests = ((id, self._req_status[job.req_id].req) for id, job in jobs.items())
            self.already_whole.update(id for id, request in requests if request.is_finished())
            return jobs

        return True

    def _untrack(self, jobs: dict[int, Any]) -> dict[int, Any]:
        for job_id, job in jobs.items():
            del self._jobs[job_id]
            self._req_status[job.req_id].transfer_jobs.remove(job_id)
            self._current_batch_jobs_to_flush.discard(job_id)
        self._block_id_to_pending_jobs.clear()  # Only stores are in it.
        return jobs

    def _offered_chunks(self) -> Mapping[str, Sequence[int]]:
        statuses: dict[str, Any] = self._req_status
        return {
            id: [group.next_stored_chunk_idx for group in status.group_states]
            for id, status in statuses.items()
        }

    def _block_bytes(self) -> int:
        """It knows only the first pipeline stage's."""
        return self.session.offloading.worker_kv_bytes_per_block * self._ranks

    def read_hints(self, request: Request) -> Actions:
        return Actions({})  # It defines none for a cache in RAM.
