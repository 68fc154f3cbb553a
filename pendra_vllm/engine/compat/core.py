"""Tells the scheduler's side what vLLM doesn't: sleep, new weights, adapters, cached blocks.

Its wraps run on the scheduler's thread.
"""

import sys
import weakref
from functools import partial
from typing import Any

from vllm import envs
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager

from ..connector.connector import Connector
from ..connector.jobs import StoreBatch
from ..connector.scheduler.engine_core import Core
from ..connector.scheduler.session import EngineSession
from ..telemetry.events import Events
from .release import since
from .wraps import require, wrap

# vLLM makes these itself, some at each probe of its health. Any other call may change the weights.
_HARMLESS = (
    "checkpoint_prepare checkpoint_restore compute_weight_checksums flush_aux_output "
    "get_model_inspection has_incomplete_weight_update init_weight_transfer_engine "
    "notify_kv_cache_ready set_kv_cache_reclaimable shutdown_weight_transfer_engine "
    "synchronize_device"
).split()
SAVE_SECONDS = 10.0  # For the pool's blocks, at a reset, a sleep or a stop.


def children_of(connector: Any) -> list[Any]:
    """Of a MultiConnector. Any other is its own."""
    if type(connector).__name__ != "MultiConnector":
        return [connector]
    require(connector, "_connectors")
    return list(connector._connectors)


def _session_of(core: Any) -> EngineSession | None:
    connector = core.scheduler.get_kv_connector() if hasattr(core, "scheduler") else None
    return next((x.side.session for x in children_of(connector) if isinstance(x, Connector)), None)


def _save_here(worker: Any, batch: StoreBatch, seconds: float) -> None:
    """Runs in each worker."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    for child in children_of(get_kv_transfer_group()):
        if isinstance(child, Connector):
            child.worker.save_now(batch, seconds)


def _watch_model(model: Any, session: EngineSession) -> None:
    """Trainers that share its process load weights past the engine core."""
    model.pendra_session = weakref.ref(session)

    @wrap(type(model), "load_weights")
    def load_weights(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if session := getattr(self, "pendra_session", lambda: None)():
            session.weights.before_load()
        return original(self, *args, **kwargs)


def watch_core() -> None:
    from vllm.v1.engine.core import EngineCore, EngineCoreProc
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    @wrap(EngineCore, "_set_kv_connector_handshake_metadata")
    def meet_core(original: Any, self: Any) -> None:
        if (session := _session_of(self)) and session.core is None:  # Again after each wake-up.
            with session.starting():
                require(self.scheduler, "kv_event_publisher connector_prefix_cache_stats")
                is_local = isinstance(executor := self.model_executor, UniProcExecutor)
                require(executor, "sleeping_tags" + " driver_worker" * is_local)
                require(self, "input_queue" * isinstance(self, EngineCoreProc))
                if hasattr(model := (core := Core(self)).own_model(), "load_weights"):
                    _watch_model(model, session)
                session.bind(core, partial(core.call_workers, _save_here))
        original(self)

    @wrap(EngineCore, "_finish_pause")
    def finish_pause(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if session := _session_of(self):
            with session.pause():
                return original(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    @wrap(EngineCore, "collective_rpc")
    def call_workers(original: Any, self: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if (session := _session_of(self)) and method not in _HARMLESS:
            with session.weights.worker_call():
                return original(self, method, *args, **kwargs)
        return original(self, method, *args, **kwargs)

    @wrap(EngineCore, "reset_prefix_cache")
    def reset_pool(
        original: Any,
        self: Any,
        reset_running_requests: bool = False,
        reset_connector: bool = False,
    ) -> Any:
        if session := _session_of(self):
            session.weights.at_pool_reset(asked_for=not session.is_pausing)
            if reset_connector:  # It would erase what it had just saved.
                session.spills.owners.forget()
        return original(self, reset_running_requests, reset_connector)

    def step(original: Any, self: Any) -> Any:
        try:
            return original(self)
        except BaseException:  # Ctrl-C too, where the caller takes the steps.
            if session := _session_of(self):
                session.step_failed()
            raise

    wrap(EngineCore, "step")(step)
    wrap(EngineCore, "step_with_batch_queue")(step)

    @wrap(EngineCore, "shutdown")
    def stop(original: Any, self: Any) -> None:
        # After an error, nothing says that the pool is sound.
        if (session := _session_of(self)) and isinstance(sys.exception(), SystemExit | None):
            session.save_pool(min(envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS / 2, SAVE_SECONDS))
        original(self)

    @wrap(EngineCore, "wake_up")
    def wake_up(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if session := _session_of(self):
            session.weights.check()
        return result

    @wrap(EngineCore, "sleep")
    def sleep(
        original: Any, self: Any, level: int = 1, mode: str = "abort", reset_connector: bool = True
    ) -> Any:
        if session := _session_of(self):
            session.before_sleep(level)
        return original(self, level, mode, reset_connector and not session)

    @wrap(EngineCore, "release_kv_cache_memory")
    def release_pool(original: Any, self: Any, reset_connector: bool = True) -> Any:
        return original(self, reset_connector and not _session_of(self))

    @wrap(EngineCore, "add_lora")
    def add_adapter(original: Any, self: Any, lora_request: Any) -> Any:
        if session := _session_of(self):
            with session.requests.adapters.load(lora_request):
                return original(self, lora_request)
        return original(self, lora_request)

    @wrap(EngineCore, "remove_lora")
    def remove_adapter(original: Any, self: Any, lora_id: int) -> Any:
        if session := _session_of(self):
            session.requests.adapters.removed(lora_id)
        return original(self, lora_id)

    if not since("0.36"):  # From then on, vLLM refuses it itself.

        @wrap(EngineCoreProc, "checkpoint_prepare")
        def refuse(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
            """The checkpoint could hold the RAM tier, with its private copies."""
            if _session_of(self):
                return "PendraConnector does not support process checkpoints"
            return original(self, *args, **kwargs)


def watch_pool(pool: BlockPool, session: EngineSession) -> None:
    """The pool keeps only hashes, so we note whose each block is as it is cached."""
    eraser, owners, contained = session.eraser, session.spills.owners, session.manager.contained
    require(pool, "cached_block_hash_to_block")
    require(pool.free_block_queue, "iter_blocks_after")
    require(pool.null_block, "block_hash_num_tokens")

    @wrap(pool.free_block_queue, "popleft_n")
    def reuse(original: Any, n: int) -> Any:
        blocks = original(n)
        with contained:
            owners.reused(blocks)
        return blocks

    @wrap(pool, "reset_prefix_cache")
    def reset(original: Any) -> Any:
        if pool.get_num_free_blocks() == pool.num_gpu_blocks - 1:  # Or it will refuse.
            session.save_pool(SAVE_SECONDS)
        return original()

    @wrap(pool, "cache_full_blocks")
    def cache_full(
        original: Any,
        request: Any,
        blocks: list[Any],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        first, end, group = num_cached_blocks, num_full_blocks, kv_cache_group_id
        with eraser.caching(request, blocks[first:end], group):
            return original(request, blocks, first, end, block_size, group, *args, **kwargs)

    @wrap(pool, "cache_partial_block")
    def cache_partial(original: Any, request: Any, block: Any, *args: Any, **kwargs: Any) -> Any:
        with eraser.caching(request, [block]):
            return original(request, block, *args, **kwargs)

    @wrap(pool, "move_block_hashes")
    def move(original: Any, src_block: Any, dst_block: Any) -> Any:
        eraser.moved(src_block.block_id, dst_block.block_id)
        return original(src_block, dst_block)


def filter_pool_events(manager: KVCacheManager, events: Events) -> None:
    """vLLM gets none. We drop the private ones, and publish the rest in order with our own."""

    @wrap(manager, "take_events")
    def take_events(original: Any) -> list[Any]:
        events.from_pool(original())
        return []
