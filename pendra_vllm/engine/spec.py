"""Hands vLLM's offloading scheduler our manager, and its metrics our definitions."""

from typing import Any

from vllm.v1.kv_offload.base import (
    CanonicalKVCaches,
    OffloadingManager,
    OffloadingMetricMetadata,
    OffloadingSpec,
    OffloadingWorker,
)
from vllm.v1.kv_offload.config import OffloadingConfig

from .metrics import DEFINITIONS


class PendraSpec(OffloadingSpec):
    """vLLM gives a spec only the narrow config, so the connector builds the parts."""

    def __init__(self, config: OffloadingConfig, manager: OffloadingManager | None = None) -> None:
        super().__init__(config)
        self._manager = manager

    @classmethod
    def build_metric_definitions(
        cls, extra_config: dict[str, Any]
    ) -> dict[str, OffloadingMetricMetadata]:
        return DEFINITIONS

    def get_manager(self) -> OffloadingManager:
        assert self._manager is not None
        return self._manager

    def get_worker(self, kv_caches: CanonicalKVCaches) -> OffloadingWorker:
        raise NotImplementedError("The connector drives our worker itself.")
