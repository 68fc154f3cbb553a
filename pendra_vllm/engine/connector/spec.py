"""The spec that hands vLLM our manager and our metrics' definitions, at the start."""

from typing import Any, cast

from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.config import OffloadingConfig

from ..telemetry.metrics import DEFINITIONS


class PendraSpec(base.OffloadingSpec):
    """vLLM gives a spec only the narrow config, so the connector builds the parts."""

    def __init__(self, config: OffloadingConfig, manager: Any = None) -> None:
        super().__init__(config)
        self._manager = manager

    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        return DEFINITIONS

    def get_manager(self) -> base.OffloadingManager:
        return cast(base.OffloadingManager, self._manager)

    def get_worker(self, kv_caches: base.CanonicalKVCaches) -> base.OffloadingWorker:
        raise NotImplementedError("The connector drives our worker itself.")
