"""The connector as vLLM builds it, in the scheduler's thread or in a worker's model thread."""

import contextlib
import dis
from typing import Any, ClassVar

import torch
from prometheus_client import REGISTRY
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import (
    build_offloading_config,
    get_offloading_group_ids,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadPromMetrics
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import CanonicalKVCaches

from ..connector.connector import Connector
from ..connector.scheduler.session import EngineSession
from ..connector.spec import PendraSpec
from ..connector.worker.pages import find_pages
from ..connector.worker.side import WorkerSide
from ..frontend.arguments import complete_transfer_config
from ..identity.namespace import WorkerReport
from ..telemetry.metrics import DEFINITIONS, KeeperMetrics
from . import core, worker
from .identity import traits
from .older.handshake import ask_every_child_034, is_twin
from .older.scheduler import Scheduler034, Scheduler035
from .older.worker import check_pool_034
from .release import since
from .scheduler import Scheduler
from .wraps import Mismatch, require, require_overridden

_PARENTS_FIELDS = {"_canonical_layout", "connector_scheduler", "connector_worker"}


class _PoolDescriber(OffloadingConnectorWorker):
    """vLLM's own worker, only as far as it describes the pool."""

    def _init_worker(self, kv_caches: CanonicalKVCaches) -> None:
        self.caches = kv_caches


class _Metrics(OffloadPromMetrics):
    latest: ClassVar["_Metrics | None"] = None  # Prometheus has one registry for the process.

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        if earlier := _Metrics.latest:  # vLLM clears only its own names for a new engine.
            earlier.keeper.close()
            for name in DEFINITIONS:
                with contextlib.suppress(KeyError):
                    REGISTRY.unregister(earlier._offloading_metric_defs[name])
        super().__init__(vllm_config, *args, **kwargs)
        require(self, "_offloading_metric_defs")
        require(parallel := vllm_config.parallel_config, "_api_process_rank")
        # Of several API servers only one polls, or each would add its own copy of the counts.
        polls = parallel._api_process_rank <= 0
        self.keeper: KeeperMetrics = KeeperMetrics(self, vllm_config, polls)
        _Metrics.latest = self


class PendraConnector(Connector):
    side: Scheduler

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        # The parent's constructor builds a spec that sees neither config, so we do its work.
        code = dis.get_instructions(OffloadingConnector.__init__)
        if (fields := {x.argval for x in code if x.opname == "STORE_ATTR"}) != _PARENTS_FIELDS:
            raise Mismatch(OffloadingConnector, "__init__", f"sets {', '.join(sorted(fields))}")
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        self._canonical_layout, self.connector_scheduler, self.connector_worker = False, None, None
        complete_transfer_config(vars(vllm_config.kv_transfer_config))
        self._configs = vllm_config, kv_cache_config
        self._offloading = build_offloading_config(*self._configs)
        if not since("0.35"):
            ask_every_child_034()
        if role == KVConnectorRole.SCHEDULER:
            core.watch_core()
            kind = Scheduler if since("0.36") else Scheduler035 if since("0.35") else Scheduler034
            session = EngineSession(*self._configs, self._offloading, traits(), kind.manager_class)
            with session.starting():
                self.connector_scheduler = self.side = kind(session, *self._configs)
        else:
            self.worker = WorkerSide(*self._configs, worker.loading, traits())

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> OffloadPromMetrics:
        return _Metrics(*args, **kwargs)

    def get_handshake_metadata(self) -> WorkerReport | None:
        report = self.worker.start(worker.find_runtime)  # By now, its keeper knows of it.
        with contextlib.suppress(OSError):
            worker.starting.close()
        return report if since("0.36") or not is_twin(self._configs[0].parallel_config) else None

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        with self.side.session.starting():
            super().bind_kv_cache_manager(kv_cache_manager)
            self.side.bind_pool(kv_cache_manager)
            core.watch_pool(kv_cache_manager.block_pool, self.side.session)
            if events := self.side.session.events:
                core.filter_pool_events(kv_cache_manager, events)

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        require_overridden(_PoolDescriber, "_init_worker")
        config, layer_specs = self._configs[1], traits().layer_specs
        groups = [layer_specs(config.kv_cache_groups[x]) for x in get_offloading_group_ids(config)]
        if not since("0.35"):
            check_pool_034(groups, kv_caches, config.num_blocks)
        describer = _PoolDescriber(PendraSpec(self._offloading), *self._configs)
        describer.register_kv_caches(kv_caches)
        pages = find_pages(describer.caches, kv_caches, groups, config.num_blocks)
        self.worker.register(*pages, kv_caches)
        worker.fence_before_zeroing()
