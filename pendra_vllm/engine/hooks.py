"""What the connector does on events that stock vLLM never tells it of.

A vLLM with `patches/` calls these itself. On a stock one, our wraps do the same work.
"""

import weakref
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.lora.request import LoRARequest

from . import room, setup, weights
from .tenant import Tenant


class Hooks:
    tenant: Tenant

    # In the front end.

    @classmethod
    def prepare_engine_args(cls, engine_args: Any, model_config: ModelConfig) -> None:
        setup.prepare_engine(engine_args, model_config)

    @classmethod
    def scopes_mm_uuids(cls, kv_transfer_config: object) -> bool:
        return True

    # In each worker, before its model loads.

    @classmethod
    def before_memory_snapshot(cls, vllm_config: VllmConfig, device: object) -> None:
        weights.forget_files()
        room.make_room(vllm_config)

    @classmethod
    def on_weight_files(cls, vllm_config: VllmConfig, folder: str, files: list[str]) -> None:
        weights.note_files(folder, files)

    # In the scheduler.

    def bind_engine_core(self, core: Any) -> None:
        from .lifecycle import watch_model

        self.tenant.core = weakref.ref(core)
        with self.tenant.manager.contained:
            self.tenant.weights.start(self.tenant.core, holds_model=watch_model(core))

    def filter_kv_events(self, events: list[KVCacheEvent]) -> list[KVCacheEvent]:
        """What may leave is published with our own events, so that all keep their order."""
        if self.tenant.events is None:
            return events
        self.tenant.events.from_pool(events)
        return []

    def on_memory_release(self, sleep_level: int | None) -> bool:
        """Returns that the copies stay."""
        if sleep_level == 1:  # The weights move into RAM.
            self.tenant.make_room(self.tenant.footprint.weight_bytes)
        elif sleep_level:
            self.tenant.weights.before_discard()
        return True

    def on_model_load_weights(self) -> None:
        self.tenant.weights.assume_changed()

    def on_lora_load(self, lora_request: LoRARequest) -> None:
        self.tenant.requests.adapters.loading(lora_request)

    def on_lora_load_failed(self, lora_request: LoRARequest) -> None:
        self.tenant.requests.adapters.refused(lora_request)

    def on_lora_remove(self, lora_id: int) -> None:
        self.tenant.requests.adapters.removed(lora_id)
