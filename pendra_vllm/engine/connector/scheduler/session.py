"""One engine's session with its keeper: its identity, its reports, and erasing its copies.

The scheduler's thread owns it. A thread of its own hashes the weights, and then reports.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.logger import init_logger
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.config import OffloadingConfig

from ....faults import Contained
from ....ipc import descriptions
from ....ipc import protocol as p
from ....ipc.client import START_TIMEOUT_SECONDS, KeeperClient
from ....ipc.connection import Connection, KeeperError, call_keeper
from ....ipc.home import Home, own_variables
from ....rules.units import show_size
from ...frontend.arguments import DENSITY, PORT
from ...identity.namespace import Identity, WorkerReport, footprint_of, identify, model_names
from ...identity.namespace_inputs import engine_inputs
from ...identity.traits import Traits
from ...telemetry.divergence import Divergences
from ...telemetry.events import Events
from ...telemetry.incompatible import Incompatible
from ...telemetry.misses import Asker, Misses, groups_to_ask
from ...telemetry.stats import EngineStats
from ..jobs import StoreBatch
from .block_keys import BlockKeys
from .engine_core import Core
from .erasure import RESET_SECONDS, PoolEraser
from .live_weights import LiveWeights
from .manager import PendraManager
from .requests import Requests, RequestState
from .stores.batches import Batches
from .stores.spills import Spills

logger = init_logger("vllm.pendra")

REPORT_SECONDS = 0.25


def _erase_here(worker: Any, requests: dict[int, p.Clear]) -> bool:
    """Runs in each worker, for those on hosts with another keeper."""
    try:
        if request := requests.get(worker.vllm_config.parallel_config.rank):
            call_keeper(Home.from_environ(), request, p.Cleared, RESET_SECONDS)
    except OSError as error:
        logger.warning("Pendra can't erase this host's copies: %s.", error)
        return False
    return True


class EngineSession:
    def __init__(
        self,
        config: VllmConfig,
        caches: KVCacheConfig,
        offloading: OffloadingConfig,
        traits: Traits,
        manager_class: type[PendraManager],
    ) -> None:
        self.home = Home.from_environ()
        self.identity: Identity | None = None
        self.footprint = p.Footprint()
        self.offloading = offloading
        self.core: Core | None = None
        self.pool: BlockPool | None = None
        self.is_pausing = False
        id, variables = offloading.engine_id, own_variables()
        self.requests = Requests(config, traits, lambda: self.client.reach)
        self.batches = Batches(offloading.parallel.world_size)
        self.spills = spills = Spills(self.batches, block_keys := BlockKeys(offloading))
        self.eraser = PoolEraser(
            self.requests, self.batches, spills.owners, id, model_names(config)
        )
        self.save_now: Callable[[StoreBatch, float], object] | None = None  # On all ranks.
        self.weights = LiveWeights(self.requests, self._weights_changed, self._doubt_copies)
        self.client: KeeperClient = KeeperClient(
            self.home, variables, "scheduler", id, on_erase=self._on_erase
        )
        sizes, self._groups = block_keys.block_tokens.values(), groups_to_ask(offloading)
        self.stats = EngineStats(min(sizes), bool(config.cache_config.enable_prefix_caching))
        self.divergences = Divergences(max(sizes))
        self.incompatible = Incompatible(config, self.home, self._groups[0])
        self.misses = Misses(self.stats, self._groups, self.incompatible)
        self.manager = manager_class(block_keys, self.client, self.requests, spills, self.stats)
        self.events: Events | None = None
        if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
            self.events = Events(lambda batch: self.core.publish(batch) if self.core else None)
        self.reporting, self._saving = Contained("report"), Contained("save the pool")
        self._config, self._caches, self._traits = config, caches, traits
        self._identified = threading.Event()
        self._closing = threading.Event()
        self._reported: tuple[Connection, bytes] | None = None
        self._thread: threading.Thread | None = None

    def bind(self, core: Core, save_now: Callable[[StoreBatch, float], object]) -> None:
        self.core, self.save_now = core, save_now
        self.weights.start(core)

    def bind_pool(self, pool: BlockPool, block_bytes: int, spilling_groups: Iterable[int]) -> None:
        """`block_bytes` is over all ranks."""
        self._block_bytes = block_bytes
        self.pool = self.eraser.pool = pool
        self.spills.bind(pool, spilling_groups)

    def start(self, shards: Sequence[WorkerReport]) -> None:
        if self._thread is None:  # vLLM gathers the reports again after each wake-up.
            with self.manager.contained:
                self._start(shards)

    def _start(self, shards: Sequence[WorkerReport]) -> None:
        self.batches.slot_bytes = max(shard.slot_bytes for shard in shards)
        self.footprint = footprint_of(shards)
        if failed := next((shard for shard in shards if shard.problem), None):
            self.manager.problem = f"the self-check failed on rank {failed.rank}: {failed.problem}"
            logger.warning("Pendra serves uncached: %s.", self.manager.problem)
        self._thread = threading.Thread(None, self._run, "pendra-session", (shards,), daemon=True)
        self._thread.start()
        if not self._identified.wait(START_TIMEOUT_SECONDS):
            logger.info("Pendra is hashing the weights, and serves uncached until that ends.")
        self.client.wait_until_connected(START_TIMEOUT_SECONDS)

    def _run(self, shards: Sequence[WorkerReport]) -> None:
        with self.manager.contained:
            self._identify(shards)
        self._identified.set()
        with contextlib.suppress(OSError):  # It only serves to explain misses.
            if identity := self.identity:
                description = descriptions.Description(identity.inputs, self._groups[0])
                descriptions.record(self.home, identity.layout.namespace, description)
        announced = False
        while True:
            with self.reporting:
                self.manager.reset.retry()
                self.report()
                self._send_served()
                if identity and (connection := self.client.connection):
                    self.incompatible.survey(connection, identity.layout)
                if self.events:
                    self.events.follow(self.client.connection)
                announced = announced or bool(self.manager.problem) or self._announce()
            if self._closing.wait(REPORT_SECONDS):
                return

    def _identify(self, shards: Sequence[WorkerReport]) -> None:
        inputs = engine_inputs(self._config, self._caches, self._traits)
        replicated = self.offloading.replicated_layout
        identity = identify(self._config, inputs, shards, replicated, self.home)
        unsavable = identity.unsavable
        algorithm = self._config.cache_config.prefix_caching_hash_algo
        if algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
            unsavable = (
                f"{algorithm} block hashes differ at each start unless PYTHONHASHSEED is set"
            )
        if unsavable:
            logger.warning("Pendra keeps this engine's copies off the disk: %s.", unsavable)
        self.requests.unsavable = unsavable is not None
        self.manager.start(identity.layout)
        self.identity = identity  # Before any job, which needs each rank assigned.
        self.client.attach(p.Attach(identity.layout, spans_hosts=identity.spans_hosts))
        if self.core:
            self.core.wake()  # The workers hear of it in a step, and then pin.

    def _on_erase(self, connection: Connection, order: p.Erase) -> None:
        connection.notify(p.Erased(order.order, self.eraser.answer(order.request)))
        if self.core:
            self.core.wake()

    def _announce(self) -> bool:
        status = None
        with contextlib.suppress(KeeperError):
            status = (to := self.client.connection) and to.call(p.GetStatus(), p.Status)
        if not status:
            return False
        mode = next((e.mode for e in status.engines if e.id == self.offloading.engine_id), "off")
        ram, disk = status.tiers["ram"], status.tiers["disk"]
        on_disk = f"up to {show_size(disk.limit_bytes)} in {status.cache_dir}"
        if (shared := status.tiers.get("shared")) and mode == "memory+nvme":
            logger.info("Pendra's shared tier: %s.", shared.problem or shared.limit_source)
        logger.info(
            "Pendra KV cache, mode %s. RAM tier: %s. Disk tier: %s. The keeper (pid %d) stays "
            "after this engine, so that copies outlive it; `pendra-vllm stop` ends it.",
            mode,
            "off" if mode == "off" else ram.problem or f"up to {show_size(ram.limit_bytes)}",
            "off" if mode != "memory+nvme" else disk.problem or on_disk,
            status.keeper_pid,
        )
        return True

    def report(self) -> None:
        """Also from our own thread, since an idle engine never steps."""
        if (connection := self.client.connection) is None or (pool := self.pool) is None:
            return
        block, blocks = self._block_bytes, pool.num_gpu_blocks - 1  # One is vLLM's null block.
        in_use = max(len(pool.cached_block_hash_to_block), blocks - pool.get_num_free_blocks())
        gpu = self.stats.tiers["gpu"]
        gpu.held_bytes, gpu.limit_bytes = min(in_use, blocks) * block, blocks * block
        is_compact = self.offloading.model.dtype.startswith(("fp8", "nvfp4"))
        density = "compact" if is_compact else "standard"
        asked, _, note = self.offloading.extra_config.get(DENSITY, ("standard", False, None))
        index = self.offloading.parallel.data_parallel_index
        rest = self.divergences.lost_tokens, self.divergences.recent, self.manager.problem
        report = p.Report(index, self.stats.tiers, density, asked, note, self.footprint, *rest)
        report.missed_tokens = self.stats.missed_tokens
        report.port = self.offloading.extra_config.get(PORT)
        if (sending := (connection, msgspec.msgpack.encode(report))) != self._reported:
            self._reported = sending
            connection.notify(report)

    def _send_served(self) -> None:
        if (unsent := self.misses.unsent) and (connection := self.client.connection):
            connection.notify(p.NoteServed([unsent.popleft() for _ in range(len(unsent))]))

    def count_start(self, state: RequestState, reused: int) -> None:
        """Call as a request runs, also after a preemption."""
        if state.reused_tokens is None:
            self.manager.lookups.started(state)
            state.reused_tokens, lost = reused, 0
            self.manager.load_cost.prefill_began(state, reused)
            with self.reporting:
                self.stats.lost(lost := self.divergences.observe(state.request, reused))
            connection = self.manager.connection_for(state)
            asker = Asker(connection, state.reach, state.owner.salt) if connection else None
            self.misses.started(state, lost, asker)

    def count_step(self) -> OffloadingConnectorStats | None:
        """Returns what has been counted since the last."""
        if self.core:
            self.stats.correct(self.core.hit_counts())
        has_changed = self.misses.count()
        self.stats.price(self.manager.load_cost.prefill.recent())
        if has_changed:
            self.report()
        return self.stats.take_stats()

    def step_failed(self) -> None:
        """vLLM caches blocks as it schedules them, so some in the pool now aren't computed."""
        self.manager.problem = self.manager.problem or "a step of the engine was interrupted"
        self.spills.owners.forget()
        self.batches.drop_unsent()

    def save_pool(self, seconds: float) -> None:
        """Call between steps, before the pool loses its blocks."""

        def send(seconds: float) -> None:
            self.eraser.apply()
            if batch := self.batches.take(set(), True, self.spills.ram_blocks)[0]:
                try:
                    self.save_now and self.save_now(batch, seconds)
                finally:
                    self.batches.reported(batch.id)

        with self._saving:
            for state in self.requests.by_id.values():
                self.requests.check_adapter(state)
            self.eraser.apply()
            self.spills.flush(self.manager.connection if self.save_now else None, seconds, send)

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        self.is_pausing = True
        try:
            yield
        finally:
            self.is_pausing = False

    def erase_copies(self, tags: list[int], unless_shared: bool = False) -> bool:
        """This namespace's, from both tiers, with what these requests still have in flight."""
        erased = self.manager.reset.request(unless_shared, tags)
        if (identity := self.identity) and identity.spans_hosts and self.core:
            far = {
                rank: p.Clear(assignment.layout.namespace, tags=tags)
                for rank, assignment in identity.assignments.items()
                if assignment.relays and assignment.layout != identity.layout
            }
            erased &= all(self.core.call_workers(_erase_here, far))
        return erased

    def _weights_changed(self) -> None:
        self.spills.owners.forget()
        if self.events:
            self.events.forget_weights()

    def _doubt_copies(self) -> None:
        logger.warning(
            "Pendra erases this model's copies: its weights were edited unannounced, and requests "
            "may have run on them."
        )
        tags = self.eraser.erase(None)
        if self.requests.epoch is None:
            with self.manager.contained:
                self.erase_copies(tags)

    def before_sleep(self, level: int) -> None:
        if level > 1:
            self.weights.assume_changed_if_unmeasured()
        elif level and (connection := self.client.connection):  # The weights move into RAM.
            try:
                connection.call(p.MakeRoom(self.footprint.weight_bytes), p.Done, timeout=30)
            except KeeperError as error:
                logger.warning("Pendra couldn't give RAM back first: %s.", error)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """vLLM never shuts down a connector that refused to start, and its process may live on."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            yield
            stack.pop_all()

    def close(self) -> None:
        self._closing.set()
        with self.reporting:
            self._send_served()
        self.client.close()
