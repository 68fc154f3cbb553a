"""Watches the engine core for what a connector is never told: sleep, new weights, adapters."""

import weakref
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from .hooks import Hooks
from .wraps import wrap

# vLLM makes these itself, some at each probe of its health. Any other call is followed by a check.
_HARMLESS = {
    "checkpoint_prepare",
    "checkpoint_restore",
    "compute_weight_checksums",
    "flush_aux_output",
    "get_model_inspection",
    "has_incomplete_weight_update",
    "init_weight_transfer_engine",
    "notify_kv_cache_ready",
    "set_kv_cache_reclaimable",
    "shutdown_weight_transfer_engine",
    "synchronize_device",
}
_connectors: weakref.WeakValueDictionary[str, Hooks] = weakref.WeakValueDictionary()


def _hooks_of(core: Any) -> Hooks | None:
    transfer = core.vllm_config.kv_transfer_config
    return _connectors.get(transfer.engine_id) if transfer and hasattr(core, "scheduler") else None


def _own_model(core: Any) -> Any:
    """The model, if it lives in this process."""
    worker = getattr(core and core.model_executor, "driver_worker", None)
    return worker.get_model() if worker is not None else None


def watch_model(core: Any) -> bool:
    """Trainers that share its process load weights past the engine core. False if it isn't ours."""
    if hasattr(kind := type(own := _own_model(core)), "load_weights"):

        @wrap(kind, "load_weights", unless="on_model_load_weights")
        def load_weights(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            for hooks in list(_connectors.values()):
                if _own_model(hooks.tenant.core()) is model:
                    hooks.on_model_load_weights()
            return original(model, *args, **kwargs)

    return own is not None


def watch(config: VllmConfig, hooks: Hooks) -> None:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.engine.core import EngineCore

    assert config.kv_transfer_config is not None
    _connectors[str(config.kv_transfer_config.engine_id)] = hooks

    @wrap(EngineCore, "_set_kv_connector_handshake_metadata", unless="bind_engine_core")
    def meet_core(original: Any, core: Any) -> None:
        if hooks := _hooks_of(core):
            hooks.bind_engine_core(core)
        original(core)

    if hooks.tenant.events is not None:

        @wrap(KVCacheManager, "take_events", unless="filter_kv_events")
        def take_events(original: Any, manager: Any) -> Any:
            own = (h for h in _connectors.values() if h.tenant.pool is manager.block_pool)
            hooks = next(own, None)
            return hooks.filter_kv_events(original(manager)) if hooks else original(manager)

    @wrap(EngineCore, "_finish_pause")
    def finish_pause(original: Any, core: Any, *args: Any, **kwargs: Any) -> Any:
        if (hooks := _hooks_of(core)) is None:
            return original(core, *args, **kwargs)
        hooks.tenant.pausing = True
        try:
            return original(core, *args, **kwargs)
        finally:
            hooks.tenant.pausing = False

    @wrap(EngineCore, "collective_rpc")
    def call_workers(original: Any, core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if (hooks := _hooks_of(core)) is None or (isinstance(method, str) and method in _HARMLESS):
            return original(core, method, *args, **kwargs)
        follow = hooks.tenant.weights.after_worker_call
        try:
            return original(core, method, *args, **kwargs)
        except TimeoutError:  # It may still be running.
            follow = hooks.tenant.weights.assume_changed
            raise
        finally:
            with hooks.tenant.manager.contained:
                follow()

    @wrap(EngineCore, "reset_prefix_cache")
    def reset_pool(original: Any, core: Any, *args: Any, **kwargs: Any) -> Any:
        if hooks := _hooks_of(core):
            with hooks.tenant.manager.contained:
                hooks.tenant.weights.at_pool_reset(asked_for=not hooks.tenant.pausing)
        return original(core, *args, **kwargs)

    @wrap(EngineCore, "wake_up")
    def wake_up(original: Any, core: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(core, *args, **kwargs)
        if hooks := _hooks_of(core):
            with hooks.tenant.manager.contained:
                hooks.tenant.weights.check()
        return result

    @wrap(EngineCore, "sleep", unless="on_memory_release")
    def sleep(
        original: Any, core: Any, level: int = 1, mode: str = "abort", reset_connector: bool = True
    ) -> Any:
        keeps = (hooks := _hooks_of(core)) and hooks.on_memory_release(level)
        return original(core, level, mode, reset_connector and not keeps)

    @wrap(EngineCore, "release_kv_cache_memory", unless="on_memory_release")
    def release_pool(original: Any, core: Any, reset_connector: bool = True) -> Any:
        return original(core, reset_connector and _hooks_of(core) is None)

    @wrap(EngineCore, "add_lora", unless="on_lora_load")
    def add_adapter(original: Any, core: Any, lora_request: LoRARequest) -> Any:
        if (hooks := _hooks_of(core)) is None:
            return original(core, lora_request)
        hooks.on_lora_load(lora_request)
        try:
            return original(core, lora_request)
        except Exception:
            hooks.on_lora_load_failed(lora_request)
            raise

    @wrap(EngineCore, "remove_lora", unless="on_lora_remove")
    def remove_adapter(original: Any, core: Any, lora_id: int) -> Any:
        if hooks := _hooks_of(core):
            hooks.on_lora_remove(lora_id)
        return original(core, lora_id)
