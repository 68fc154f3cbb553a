"""The worker side: moves blocks between this rank's pool and the keeper's segments.

vLLM calls it on the model's thread, so it only hands work to our own threads, and never raises.
"""

import contextlib
import math
from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import GPULoadStoreSpec, TransferResult

from .... import host
from ....faults import Contained
from ....ipc import protocol as p
from ....ipc.client import START_TIMEOUT_SECONDS, KeeperClient
from ....ipc.connection import Connection
from ....ipc.home import Home, own_variables
from ....rules.keys import slot_size
from ....rules.units import GB
from ....transfer.copier import Copier
from ....transfer.kernels.cpu import leave_model_core
from ....transfer.mappings import Mappings
from ....transfer.plan import PoolPages
from ....transfer.ring import Ring
from ....transfer.selfcheck import Speeds, self_check
from ...frontend.arguments import SPLITS
from ...identity.namespace import RankAssignment, WorkerReport, describe_worker
from ...identity.traits import Traits
from ...identity.weights import LoadedWeights
from ..jobs import LoadOrder, Step, StoreBatch
from . import devices
from .loads import Loads
from .relay import Relay
from .stores import Stores

logger = init_logger("vllm.pendra")

# On a CPU, an engine with only a load to wait for would spin, and take a core from that load.
IDLE_TIMEOUT_SECONDS = 0.005


class Transfers:
    """All that a rank has once its self-check has passed."""

    def __init__(
        self, pool: PoolPages, config: VllmConfig, engine_id: str, find_runtime: devices.FindRuntime
    ) -> None:
        self.model_is_idle = False
        self._relay: Relay | None = None
        page = next(page for pages in pool.groups for page in pages)
        device = devices.open_device(page.device, config, find_runtime, lambda: self.model_is_idle)
        with contextlib.ExitStack() as stack:
            free = host.read_memory(host.memory_cgroups()).free // device.neighbours
            ring = Ring(device, slot_size(int(pool.block_bytes.max())), free)
            stack.callback(ring.close)
            self.copier = Copier(device, pool, ring)
            self.mappings = Mappings(device, ring.is_pinned)
            stack.callback(self.mappings.close)
            self._log_speeds(*self_check(self.copier, self.mappings))
            if config.parallel_config.data_parallel_size > 1:
                self.mappings.busy_until = math.inf  # Its dummy batches never reach us.
            callbacks = self._on_push, self.mappings.remove_all, leave_model_core, self._on_erase
            home = Home.from_environ()
            self.client = KeeperClient(home, own_variables(), "worker", engine_id, *callbacks)
            stack.callback(self.client.close)
            self.stores = Stores(self.copier, self.mappings)
            stack.callback(self.stores.close)
            self.loads = Loads(self.copier, self.mappings)
            stack.callback(self.loads.close)
            stack.callback(lambda: self._relay.close() if self._relay else None)
            self.close = stack.pop_all().close

    def _log_speeds(self, direct: Speeds | None, ring: Speeds) -> None:
        def shown(speeds: Speeds) -> str:
            return f"{speeds.store / GB:.1f} GB/s to RAM and {speeds.load / GB:.1f} GB/s back"

        if direct and self.copier.ring.is_pinned:
            logger.info(
                "Pendra's self-check passed. Pinned: %s. Through the ring: %s.",
                *map(shown, (direct, ring)),
            )
        elif self.copier.device.is_gpu:
            logger.warning("Pendra's self-check passed, but RAM isn't pinned: %s.", shown(ring))
        else:
            logger.info("Pendra's self-check passed: %s.", shown(direct or ring))

    def assign(self, assignment: RankAssignment) -> None:
        assert assignment.layout.slot_bytes[assignment.shard] == self.copier.slot_bytes
        with Contained("reach its other hosts"):
            self._relay = Relay(assignment, self.client.home) if assignment.relays else None
        device = self.copier.device
        attach = p.Attach(assignment.layout, assignment.shard, device.numa_node)
        attach.cores, attach.pins = list(device.cores), self.copier.ring.is_pinned
        attach.spans_hosts = self._relay is not None
        self.client.attach(attach)

    def _on_erase(self, connection: Connection, order: p.Erase) -> None:
        if self._relay is not None:
            self._relay.receive(connection, order)

    def _on_push(self, connection: Connection, push: p.Map | p.Unmap, fd: int) -> None:
        if isinstance(push, p.Map):
            self.mappings.add(push.segment, fd, push.slots, push.slot_bytes)
        else:
            self.mappings.remove(push.segment, lambda: connection.notify(p.Unmapped(push.segment)))


class WorkerSide:
    pool: PoolPages  # Once it is registered.

    def __init__(
        self, config: VllmConfig, caches: KVCacheConfig, weights: LoadedWeights, traits: Traits
    ) -> None:
        assert config.kv_transfer_config is not None
        self.transfers: Transfers | None = None
        self._problem: str | None = None
        self._config, self._caches, self._weights, self._traits = config, caches, weights, traits
        self._engine_id, self._step = str(config.kv_transfer_config.engine_id), Step()
        # Its loads reach the pool by RDMA, which waits for no stream.
        self._has_sibling = bool(config.kv_transfer_config.get_from_extra_config(SPLITS, False))
        self._timeout = 0.0
        self._request_ids: dict[int, str] = {}  # Of each load in flight.
        self._results = KVConnectorTransferResults()
        self._report = OffloadingWorkerMetadata()
        self._contained = Contained("take a step")

    def register(
        self, pool: PoolPages, only_own_bytes: bool, layers: Mapping[str, torch.Tensor]
    ) -> None:
        self.pool, self._only_own_bytes = pool, only_own_bytes
        # The shapes show the kernels' own block size.
        self._shapes = {name: list(view.shape[1:]) for name, view in layers.items()}

    def start(self, find_runtime: devices.FindRuntime) -> WorkerReport:
        """Call once graphs are captured, since pinning would break a capture on some platforms."""
        if self.transfers is None and self._problem is None:
            with Contained("pass its self-check", self._check_failed):
                self.transfers = Transfers(self.pool, self._config, self._engine_id, find_runtime)
                self.transfers.client.wait_until_connected(START_TIMEOUT_SECONDS)
        configs, pages = (self._config, self._caches), self.pool.page_sizes
        shard = describe_worker(*configs, pages, self._only_own_bytes, self._weights, self._traits)
        shard.inputs["shapes"], shard.problem = self._shapes, self._problem
        return shard

    def _check_failed(self, error: Exception) -> None:
        self._problem = (str(error) or type(error).__name__).partition("\n")[0][:200]

    def begin_step(self, step: Step) -> None:
        """Before the step may write to any block. On a CPU it may be called twice."""
        if step is self._step:
            return
        self._step = step
        transfers, batch = self.transfers, step.stores
        connection = transfers and self._connection_for(transfers, step)
        if batch and not (transfers and connection and transfers.stores.submit(batch, connection)):
            self._report.mark_completed(batch.id)
        if transfers is None:
            return
        if step.overwritten or step.overwritten is None:
            transfers.stores.fence(step.overwritten, on_host=self._has_sibling)
        if step.called_off:
            transfers.loads.call_off(step.called_off)

    def _connection_for(self, transfers: Transfers, step: Step) -> Connection | None:
        with self._contained:
            device, parallel = transfers.copier.device, self._config.parallel_config
            transfers.model_is_idle = step.idle
            if not step.idle or step.loads:
                transfers.mappings.engine_stepped()
            # Data-parallel ranks wait for each other's steps, the empty ones too.
            may_wait = step.idle and not device.is_gpu and parallel.data_parallel_size == 1
            self._timeout = IDLE_TIMEOUT_SECONDS * may_wait
            if step.assignments:
                transfers.assign(step.assignments[parallel.rank])
            return transfers.client.connection
        return None

    def save_now(self, batch: StoreBatch, seconds: float) -> None:
        """Between steps. Once it returns, nothing reads the pool for any store."""
        with self._contained:
            if (transfers := self.transfers) and (connection := transfers.client.connection):
                transfers.model_is_idle = True
                transfers.stores.save_now(batch, connection, seconds)

    def start_loads(self) -> None:
        for job_id, job in self._step.loads.items():
            self._request_ids[job_id] = job.req_id
            transfers, order, targets = self.transfers, job.src_spec, job.dst_spec
            if not (
                transfers
                and (connection := transfers.client.connection)
                and isinstance(order, LoadOrder)
                and isinstance(targets, GPULoadStoreSpec)
                and transfers.loads.start(job_id, connection, order, targets)
            ):
                self._load_ended(TransferResult(job_id, False))

    def _load_ended(self, load: TransferResult) -> None:
        request_id = self._request_ids.pop(load.job_id)
        self._results.finished_recving.add(request_id)
        self._report.mark_completed(load.job_id, load.success)
        if not load.success:
            self._results.failed_recving.add(request_id)
        elif load.transfer_size and load.transfer_time:
            self._report.transfer_stats.load.record(load.transfer_size, load.transfer_time)

    def take_results(self) -> KVConnectorTransferResults:
        timeout, self._timeout = self._timeout, 0.0  # vLLM's polls between steps mustn't wait.
        if transfers := self.transfers:
            with self._contained:
                for load in transfers.loads.finished(timeout):
                    self._load_ended(load)
            with self._contained:
                for store in transfers.stores.finished():
                    self._report.mark_completed(store.job_id)
                    if size := store.transfer_size:
                        self._report.transfer_stats.store.record(size, store.transfer_time or 0)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_report(self) -> OffloadingWorkerMetadata | None:
        if not (report := self._report).completed_jobs:
            return None
        self._report = OffloadingWorkerMetadata()
        return report

    def pool_is_released(self, released: bool) -> None:
        """A sleep frees GPU memory that waking will need again, so nothing is pinned meanwhile."""
        if self.transfers:
            self.transfers.mappings.suspend_pinning(released)

    def shutdown(self) -> None:
        transfers, self.transfers = self.transfers, None
        with Contained("stop in good order"):
            if transfers:
                transfers.close()
