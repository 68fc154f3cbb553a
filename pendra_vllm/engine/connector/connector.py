"""Dispatches vLLM's calls to the scheduler's side or the worker's, each on its own thread.

vLLM's `OffloadingConnector` already passes most of the scheduler's calls on, and it builds the
subclass in `compat/`. At the start, the workers' reports go to `identify`, and the scheduler
attaches to the keeper. The workers then learn their namespace from `Step.assignments`.
"""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.request import Request

from ..identity.namespace import WorkerReport
from ..telemetry.stats import LoggedStats
from .scheduler.side import SchedulerSide
from .worker.side import WorkerSide


class Connector(OffloadingConnector):
    side: SchedulerSide  # Only in the scheduler.
    worker: WorkerSide  # Only in a worker.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> LoggedStats:
        return LoggedStats(data or {})

    def shutdown(self) -> None:
        (self.connector_scheduler or self.worker).shutdown()

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, Any]:
        reply = self.side.note_finished(request, block_ids)
        return super().request_finished_all_groups(request, block_ids)[0], reply

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        self.side.session.start(
            [shard for shard in metadata.values() if isinstance(shard, WorkerReport)]
        )

    def reset_cache(self) -> bool:
        return self.side.reset_and_erase()

    def unregister_kv_caches(self) -> None:
        self.worker.pool_is_released(True)

    def restore_kv_caches(self) -> None:
        self.worker.pool_is_released(False)

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        self.worker.begin_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self.worker.start_loads()

    def wait_for_save(self) -> None:
        """A step's blocks come with a later one."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self.worker.take_results()

    def build_connector_worker_meta(self) -> OffloadingWorkerMetadata | None:
        return self.worker.take_report()
