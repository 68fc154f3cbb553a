"""The scheduler's side of the connector, on the scheduler's thread.

vLLM's offloading scheduler chooses the blocks, and asks our manager. Its part of each call goes on,
whatever becomes of ours. `compat/scheduler.py` has the subclass that is built.
"""

from collections import Counter
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading import common, scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import GPULoadStoreSpec
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ..jobs import Step
from ..spec import PendraSpec
from .lookups import forget_answer
from .manager import SOURCES, PendraManager
from .session import EngineSession
from .stores.batches import Offer
from .stores.hints import Actions


class SchedulerSide(scheduler.OffloadingConnectorScheduler):
    manager: PendraManager

    def __init__(self, session: EngineSession, config: VllmConfig, caches: KVCacheConfig) -> None:
        super().__init__(PendraSpec(session.offloading, session.manager), config, caches)
        session.manager.block_keys.allow_partial_tails(self.config.supports_partial_tail)
        self.session = session
        self.already_whole: set[int] = set()  # Of this step's store jobs.
        self._states, self._batches = session.requests.by_id, session.batches
        self._spills, self._owners = session.spills, session.spills.owners
        self._contained = session.manager.contained
        self._has_assigned = False

    def read_hints(self, request: Request) -> Actions:
        """Of one that has `kv_hints`."""
        raise NotImplementedError

    def on_new_request(self, request: Request) -> None:
        session = self.session
        session.weights.before_request()
        with self._contained:
            state = session.requests.admit(
                request, self.config.supports_partial_tail, self.read_hints
            )
            session.eraser.admit(state)
            if session.events:
                session.events.admit(state)
        super().on_new_request(request)  # The manager then sends the `Lookup`.

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int, max_num_new_tokens: int | None = None
    ) -> tuple[int | None, bool]:
        with self._contained:
            state = self._states[request.request_id]
            self._spills.offer_evicted(self.manager.connection)  # Some may be this request's.
            state.pool_hit_tokens = num_computed_tokens
            if not (request.skip_reading_external_kv or self.manager.lookups.poll(state)):
                return None, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens, max_num_new_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)  # `prepare_load`.
        with self._contained:
            state = self._states[request.request_id]
            state.waiting_since = None
            if num_external_tokens:
                sources = super().get_external_cache_hit_sources(request, num_external_tokens)
                # What a sliding window left behind came from no tier: the slowest one saved it.
                loaded = Counter({tier: sources.get(source, 0) for tier, source in SOURCES.items()})
                slowest = max(
                    loaded, key=lambda tier: (loaded[tier] > 0, list(SOURCES).index(tier))
                )
                loaded[slowest if loaded.total() else "ram"] += num_external_tokens - loaded.total()
                state.loaded = loaded

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        with self.session.reporting:
            return self.session.stats.admitted(self._states[request.request_id])
        return super().get_external_cache_hit_sources(request, num_external_tokens)

    def get_stats(self) -> Any:
        """vLLM calls it after each step."""
        stats = super().get_stats()
        with self._contained:
            self.manager.load_cost.step_ended()
        with self.session.reporting:
            if own := self.session.count_step():
                return stats.aggregate(own) if stats else own
        return stats

    def note_finished(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> dict[str, Any] | None:
        """Returns the response's `kv_transfer_params`."""
        self.session.weights.after_request()
        reply = None
        with self._contained:
            state = self._states.get(request.request_id)
            if state and state.reused_tokens is not None:  # The keeper hears only of one that ran.
                self.session.requests.check_adapter(state)
                self._owners.finished(state.owner, block_ids)
            if state and state.hints:
                reply = state.hints.reply(request, self.manager.block_keys)
        return reply

    def pool_is_crowded(self) -> bool:
        """Then a freed block is soon reused."""
        pool = self.session.pool
        return pool is None or not pool.enable_caching or pool.get_usage() > 0.75

    def build_step(self, output: SchedulerOutput, written: set[int]) -> Step:
        """vLLM fills `written` in, with the blocks that this step writes."""
        self._begin_step(output)
        meta = super().build_connector_meta(output)
        assert isinstance(meta, common.OffloadingConnectorMetadata)
        idle = not output.total_num_scheduled_tokens
        step = Step(idle, meta.load_jobs, meta.jobs_to_flush or set(), overwritten=None)
        if self._must_assign() and self.session.identity:
            step.assignments, self._has_assigned = self.session.identity.assignments, True
        with self._contained:
            # A finished request's blocks may be reused in this very step. Others it still makes.
            while self.already_whole:
                self._add(meta.store_jobs.pop(self.already_whole.pop()))
            self._spills.gather(self.manager.connection, written)
            self.session.eraser.apply()  # One that comes later finds their tags, and bans them.
            ram_blocks = self._spills.ram_blocks
            step.stores, step.overwritten = self._batches.take(written, idle, ram_blocks)
            for job in meta.store_jobs.values():
                self._add(job)
            return step
        with self._contained:  # After an error, nothing says that the pool still holds them.
            self._batches.drop_unsent()
        return step

    def _begin_step(self, output: SchedulerOutput) -> None:
        with self._contained:
            self.session.eraser.apply()
            self.manager.lookups.step_ended()
            preempted = list(filter(None, map(self._states.get, output.preempted_req_ids or ())))
            for state in preempted:
                forget_answer(state)
                self.session.requests.check_adapter(state)
            self._owners.step_scheduled({state.owner for state in preempted})
        if output.scheduled_new_reqs:
            with self.session.reporting:
                for new in output.scheduled_new_reqs:
                    self.session.count_start(self._states[new.req_id], new.num_computed_tokens)

    def _add(self, job: common.TransferJob) -> None:
        offer, source = job.dst_spec, job.src_spec
        assert isinstance(offer, Offer) and isinstance(source, GPULoadStoreSpec)
        groups = [group for group, size in enumerate(source.group_sizes) for _ in range(size)]
        assert len(groups) == len(offer.span.keys)
        self._batches.add(offer, groups, source.block_ids.tolist())

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        meta = connector_output.kv_connector_worker_meta
        if isinstance(meta, common.OffloadingWorkerMetadata):
            for id in [id for id in meta.completed_jobs if id < 0]:
                ranks = meta.completed_jobs.pop(id)
                with self._contained:
                    self._batches.reported(id, ranks)
        super().update_connector_output(connector_output)

    def _must_assign(self) -> bool:
        return not (self._has_assigned or self.manager.problem or self.session.identity is None)

    def has_pending_push_work(self) -> bool:
        with self._contained:
            self.session.eraser.apply()  # An idle engine asks only this when it wakes.
        has_stores = self._batches.pending or self._spills.has_work
        has_counts = self.session.misses.awaits_keeper
        return self._must_assign() or has_stores or has_counts or super().has_pending_push_work()

    def reset_and_erase(self) -> bool:
        """An external reset, or a pause that clears the caches. A sleep doesn't come here."""
        self.reset_cache()
        erased, is_pausing = False, self.session.is_pausing
        with self._contained:
            self._batches.drop_unsent()
            self._owners.forget()
            tags = self._batches.tags()
            self.session.requests.retag(tags)
            erased = self.session.erase_copies(list(tags), unless_shared=is_pausing)
        return erased or is_pausing  # vLLM would leave a failed pause half done.

    def shutdown(self) -> None:
        self.session.close()
