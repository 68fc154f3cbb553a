"""An engine's standing with its keeper: who it is, what it reports, and what voids its copies."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVEventBatch
from vllm.logger import init_logger
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.config import OffloadingConfig

from ..keeper import protocol as p
from ..keeper.client import KeeperClient
from ..keeper.home import Home, own_variables
from ..keeper.link import KeeperError, Link, call_keeper
from ..rules.units import show_size
from ..transfer.faults import Contained
from .counts import Counts
from .erasure import RESET_SECONDS, PoolEraser
from .events import Events
from .facts import engine_facts
from .fingerprints import Divergences
from .identity import Identity, Shard, footprint_of, identify, model_names
from .live_weights import LiveWeights
from .manager import PendraManager
from .requests import Requests
from .setup import DENSITY

logger = init_logger("vllm.pendra")

START_PATIENCE_SECONDS = 3.0  # Remembered digests take milliseconds, and a keeper under a second.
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


class Tenant:
    def __init__(
        self, config: VllmConfig, caches: KVCacheConfig, offloading: OffloadingConfig
    ) -> None:
        self.home = Home.from_environ()
        self.identity: Identity | None = None
        self.footprint = p.Footprint()
        self.core: Callable[[], Any] = lambda: None  # vLLM's EngineCore, weakly.
        self.pausing = False
        self.pool: BlockPool | None = None
        self.requests = Requests(config)
        self.eraser = PoolEraser(self.requests, offloading.engine_id, model_names(config))
        self.weights = LiveWeights(self.requests, self._weights_changed, self._doubt_copies)
        self.client = KeeperClient(
            self.home, own_variables(), "scheduler", offloading.engine_id, on_erase=self._on_erase
        )
        self.counts = Counts(min(group.tokens_per_block for group in offloading.groups))
        self.divergences = Divergences(max(group.tokens_per_block for group in offloading.groups))
        self.manager = PendraManager(offloading, self.client, self.requests, self.counts)
        self.events: Events | None = None
        if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
            self.events = Events(self._publish)
        self.reporting = Contained("report")
        self._config = config
        self._caches = caches
        self._offloading = offloading
        self._identified = threading.Event()
        self._closing = threading.Event()
        self._reported: tuple[Link, bytes] | None = None
        self._thread: threading.Thread | None = None

    def start(self, shards: Sequence[Shard]) -> None:
        if self._thread is not None:  # vLLM gathers the reports again after each wake-up.
            return
        self.footprint = footprint_of(shards)
        if failed := next((shard for shard in shards if shard.problem), None):
            self.manager.problem = f"the self-check failed on rank {failed.rank}: {failed.problem}"
            logger.warning("Pendra serves uncached: %s.", self.manager.problem)
        self._thread = threading.Thread(
            target=self._run, args=(shards,), name="pendra-tenant", daemon=True
        )
        self._thread.start()
        if not self._identified.wait(START_PATIENCE_SECONDS):
            logger.info("Pendra is hashing the weights, and serves uncached until that ends.")
        self.client.wait_until_connected(START_PATIENCE_SECONDS)

    def _run(self, shards: Sequence[Shard]) -> None:
        with self.manager.contained:
            self._identify(shards)
        self._identified.set()
        announced = False
        while True:
            with self.reporting:
                self.manager.reset.retry()
                self.report()
                if self.events:
                    self.events.follow(self.client.link)
                announced = announced or bool(self.manager.problem) or self._announce()
            if self._closing.wait(REPORT_SECONDS):
                return

    def _identify(self, shards: Sequence[Shard]) -> None:
        facts, replicated = (
            engine_facts(self._config, self._caches),
            self._offloading.replicated_layout,
        )
        identity = identify(self._config, facts, shards, replicated, self.home)
        unsavable = identity.unsavable
        algorithm = self._config.cache_config.prefix_caching_hash_algo
        if algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
            unsavable = (
                f"{algorithm} block hashes differ at each start unless PYTHONHASHSEED is set"
            )
        if unsavable:
            logger.warning("Pendra keeps this engine's copies off the disk: %s.", unsavable)
        self.requests.unsavable = unsavable is not None
        self.manager.pace.block_bytes = identity.layout.block_bytes
        self.identity = identity  # Before any job, which needs the workers seated.
        self.manager.reset.namespace = identity.layout.namespace
        self.client.attach(p.Attach(identity.layout, spans_hosts=identity.spans_hosts))
        self._wake()  # The workers hear of it in a step, and then pin.

    def _on_erase(self, link: Link, order: p.Erase) -> None:
        self.eraser.receive(link, order)
        self._wake()

    def _wake(self) -> None:
        if (inputs := getattr(self.core(), "input_queue", None)) is not None:
            inputs.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def _publish(self, batch: KVEventBatch) -> None:
        with contextlib.suppress(RuntimeError):  # It is closed: the engine is stopping.
            self.core().scheduler.kv_event_publisher.publish(batch)

    def _announce(self) -> bool:
        try:
            status = (link := self.client.link) and link.call(p.GetStatus(), p.Status)
        except KeeperError:
            return False
        if not status:
            return False
        mode = next((e.mode for e in status.engines if e.id == self._offloading.engine_id), "off")
        ram, disk = status.tiers["ram"], status.tiers["disk"]
        on_disk = f"up to {show_size(disk.limit_bytes, decimal=True)} in {status.cache_dir}"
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
        if (link := self.client.link) is None or (pool := self.pool) is None:
            return
        block = sum(stage.bytes_per_block for stage in self._caches.pipeline_stages)
        block *= self._config.parallel_config.world_size // len(self._caches.pipeline_stages)
        blocks = pool.num_gpu_blocks - 1  # One is vLLM's null block.
        in_use = max(len(pool.cached_block_hash_to_block), blocks - pool.get_num_free_blocks())
        gpu = self.counts.tiers["gpu"]
        gpu.held_bytes, gpu.limit_bytes = min(in_use, blocks) * block, blocks * block
        density = (
            "compact" if self._offloading.model.dtype.startswith(("fp8", "nvfp4")) else "standard"
        )
        asked, _, note = self._offloading.extra_config.get(DENSITY, ("standard", False, None))
        index = self._offloading.parallel.data_parallel_index
        rest = self.divergences.lost_tokens, self.divergences.recent, self.manager.problem
        report = p.Report(index, self.counts.tiers, density, asked, note, self.footprint, *rest)
        if (sending := (link, msgspec.msgpack.encode(report))) != self._reported:
            self._reported = sending
            link.tell(report)

    def erase_copies(self, unless_shared: bool = False, chains: Sequence[int] = ()) -> bool:
        """This namespace's, from both tiers, with what these requests still have in flight."""
        erased = self.manager.reset.request(unless_shared, chains)
        if (identity := self.identity) and identity.spans_hosts:
            far = {
                rank: p.Clear(seat.layout.namespace, chains=list(chains))
                for rank, seat in identity.seats.items()
                if seat.relays and seat.layout != identity.layout
            }
            erased &= all(self.core().model_executor.collective_rpc(_erase_here, args=(far,)))
        return erased

    def _weights_changed(self) -> None:
        if self.events:
            self.events.forget_weights()

    def _doubt_copies(self) -> None:
        logger.warning(
            "Pendra erases this model's copies: its weights were edited unannounced, and requests "
            "may have run on them."
        )
        chains = self.eraser.erase(None)
        if self.requests.epoch is None:
            self.erase_copies(chains=chains)

    def make_room(self, size: int) -> None:
        if link := self.client.link:
            try:
                link.call(p.MakeRoom(size), p.Done, timeout=30)
            except KeeperError as error:
                logger.warning("Pendra couldn't give RAM back first: %s.", error)

    def close(self) -> None:
        self._closing.set()
        self.client.close()
