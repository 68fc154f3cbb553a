"""The worker side: moves blocks between this rank's pool and the keeper's segments.

vLLM calls it on the model's thread, so it only hands work to our own threads, and never raises.
"""

import contextlib
import math

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.logger import init_logger
from vllm.v1.kv_offload.base import GPULoadStoreSpec, TransferResult

from ..keeper import host
from ..keeper import protocol as p
from ..keeper.client import KeeperClient
from ..keeper.home import Home, own_variables
from ..keeper.link import Link
from ..rules.keys import slot_size
from ..rules.units import GB
from ..transfer.copier import Copier
from ..transfer.cpu import leave_model_core
from ..transfer.faults import Contained
from ..transfer.mappings import Mappings
from ..transfer.plan import Pool
from ..transfer.ring import Ring
from ..transfer.selfcheck import Speeds, self_check
from . import devices
from .jobs import LoadOrder, Seat, Step
from .loads import Loads
from .relay import Relay
from .setup import SPLITS
from .stores import Stores

logger = init_logger("vllm.pendra")

# On a CPU, an engine with only a load to wait for would spin, and take a core from that load.
IDLE_PATIENCE_SECONDS = 0.005


class Transfers:
    """All that a rank has once its self-check has passed."""

    def __init__(self, pool: Pool, config: VllmConfig, engine_id: str) -> None:
        self.model_is_idle = False
        self._relay: Relay | None = None
        page = next(page for pages in pool.groups for page in pages)
        device = devices.open_device(page.device, config, lambda: self.model_is_idle)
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

    def take_seat(self, seat: Seat) -> None:
        assert seat.layout.slot_bytes[seat.shard] == self.copier.slot_bytes
        with Contained("reach its other hosts"):
            self._relay = Relay(seat, self.client.home) if seat.relays else None
        device = self.copier.device
        attach = p.Attach(seat.layout, seat.shard, device.numa_node, cores=list(device.cores))
        attach.pins, attach.spans_hosts = self.copier.ring.is_pinned, self._relay is not None
        self.client.attach(attach)

    def _on_erase(self, link: Link, order: p.Erase) -> None:
        if self._relay is not None:
            self._relay.receive(link, order)

    def _on_push(self, link: Link, push: p.Map | p.Unmap, fd: int) -> None:
        if isinstance(push, p.Map):
            self.mappings.add(push.segment, fd, push.slots, push.slot_bytes)
        else:
            self.mappings.remove(push.segment, lambda: link.tell(p.Unmapped(push.segment)))


class PendraWorker:
    def __init__(self, pool: Pool, config: VllmConfig, engine_id: str) -> None:
        self.pool = pool
        self.transfers: Transfers | None = None
        self.problem: str | None = None
        self._config, self._engine_id = config, engine_id
        # Its loads reach the pool by RDMA, which waits for no stream.
        self._has_sibling = bool(config.kv_transfer_config.get_from_extra_config(SPLITS, False))  # type: ignore[union-attr]
        self._patience = 0.0
        self._request_ids: dict[int, str] = {}  # Of each load in flight.
        self._results = KVConnectorTransferResults()
        self._report = OffloadingWorkerMetadata()
        self._contained = Contained("take a step")

    def start(self) -> None:
        """Call once graphs are captured, since pinning would break a capture on some platforms."""
        if self.transfers is None and self.problem is None:
            with Contained("pass its self-check", self._check_failed):
                self.transfers = Transfers(self.pool, self._config, self._engine_id)

    def _check_failed(self, error: Exception) -> None:
        self.problem = (str(error) or type(error).__name__).partition("\n")[0][:200]

    def begin_step(self, step: Step) -> None:
        """Before the step may write to any block."""
        transfers, batch = self.transfers, step.stores
        link = transfers and self._link_for(transfers, step)
        if batch and not (transfers and link and transfers.stores.submit(batch, link)):
            self._report.mark_completed(batch.id)
        if transfers is None:
            return
        if step.overwritten or step.overwritten is None:
            transfers.stores.fence(step.overwritten, on_host=self._has_sibling)
        if step.called_off:
            transfers.loads.call_off(step.called_off)

    def _link_for(self, transfers: Transfers, step: Step) -> Link | None:
        with self._contained:
            device, parallel = transfers.copier.device, self._config.parallel_config
            transfers.model_is_idle = step.idle
            if not step.idle or step.loads:
                transfers.mappings.engine_stepped()
            # Data-parallel ranks wait for each other's steps, the empty ones too.
            may_wait = step.idle and not device.is_gpu and parallel.data_parallel_size == 1
            self._patience = IDLE_PATIENCE_SECONDS * may_wait
            if step.seats:
                transfers.take_seat(step.seats[parallel.rank])
            return transfers.client.link
        return None

    def start_loads(self, step: Step) -> None:
        for job_id, job in step.loads.items():
            self._request_ids[job_id] = job.req_id
            transfers, order, targets = self.transfers, job.src_spec, job.dst_spec
            if not (
                transfers
                and (link := transfers.client.link)
                and isinstance(order, LoadOrder)
                and isinstance(targets, GPULoadStoreSpec)
                and transfers.loads.start(job_id, link, order, targets)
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
        patience, self._patience = self._patience, 0.0  # vLLM's polls between steps mustn't wait.
        if transfers := self.transfers:
            with self._contained:
                for load in transfers.loads.finished(patience):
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
        if self.transfers:
            self.transfers.mappings.suspend_pinning(released)

    def close(self) -> None:
        transfers, self.transfers = self.transfers, None
        with Contained("stop in good order"):
            if transfers:
                transfers.close()
