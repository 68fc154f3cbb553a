"""Watches the engine core for what a connector is never told: sleep, new weights, adapters."""

import weakref
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from .tenant import Tenant
from .wraps import wrap

_UPDATES = {"reload_weights", "reset_weights", "start_weight_update", "start_draft_weight_update"}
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
_tenants: weakref.WeakValueDictionary[str, Tenant] = weakref.WeakValueDictionary()


def _tenant_of(core: Any) -> Tenant | None:
    transfer = core.vllm_config.kv_transfer_config
    return _tenants.get(transfer.engine_id) if transfer and hasattr(core, "scheduler") else None


def _own_model(core: Any) -> Any:
    """The model, if it lives in this process."""
    worker = getattr(core and core.model_executor, "driver_worker", None)
    return worker.get_model() if worker is not None else None


def _watch_model(kind: type) -> None:
    """Trainers that share our process load weights past the engine core."""
    if hasattr(kind, "load_weights"):

        @wrap(kind, "load_weights")
        def load_weights(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            for tenant in list(_tenants.values()):
                if _own_model(tenant.core()) is model:
                    tenant.weights_may_have_changed("new weights were loaded into the model")
            return original(model, *args, **kwargs)


def watch(config: VllmConfig, tenant: Tenant) -> None:
    from vllm.v1.engine.core import EngineCore

    assert config.kv_transfer_config is not None
    _tenants[str(config.kv_transfer_config.engine_id)] = tenant

    @wrap(EngineCore, "_set_kv_connector_handshake_metadata")
    def meet_core(original: Any, core: Any) -> None:
        if tenant := _tenant_of(core):
            tenant.core = weakref.ref(core)
            if model := _own_model(core):
                _watch_model(type(model))
        original(core)

    @wrap(EngineCore, "_finish_pause")
    def finish_pause(original: Any, core: Any, *args: Any, **kwargs: Any) -> Any:
        if (tenant := _tenant_of(core)) is None:
            return original(core, *args, **kwargs)
        tenant.pausing = True
        try:
            return original(core, *args, **kwargs)
        finally:
            tenant.pausing = False

    @wrap(EngineCore, "collective_rpc")
    def call_workers(original: Any, core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if (tenant := _tenant_of(core)) and not (isinstance(method, str) and method in _HARMLESS):
            name = method if isinstance(method, str) else "a function"
            if name in _UPDATES:
                tenant.erase_copies()
            tenant.weights_may_have_changed(
                f"the workers ran {name[:80]!r}, which may change weights"
            )
        return original(core, method, *args, **kwargs)

    @wrap(EngineCore, "sleep")
    def sleep(
        original: Any, core: Any, level: int = 1, mode: str = "abort", reset_connector: bool = True
    ) -> Any:
        if (tenant := _tenant_of(core)) is None:
            return original(core, level, mode, reset_connector)
        if level == 1:
            tenant.make_room(tenant.footprint.weight_bytes)
        elif level > 1:
            tenant.weights_may_have_changed("sleep level 2 discards the weights")
        return original(core, level, mode, False)

    @wrap(EngineCore, "release_kv_cache_memory")
    def release_pool(original: Any, core: Any, reset_connector: bool = True) -> Any:
        return original(core, reset_connector and _tenant_of(core) is None)

    @wrap(EngineCore, "add_lora")
    def add_adapter(original: Any, core: Any, lora_request: LoRARequest) -> Any:
        if (tenant := _tenant_of(core)) is None:
            return original(core, lora_request)
        tenant.requests.adapters.loading(lora_request)
        try:
            return original(core, lora_request)
        except Exception:
            tenant.requests.adapters.refused(lora_request)
            raise

    @wrap(EngineCore, "remove_lora")
    def remove_adapter(original: Any, core: Any, lora_id: int) -> Any:
        if tenant := _tenant_of(core):
            tenant.requests.adapters.removed(lora_id)
        return original(core, lora_id)
