"""An engine in this process: vLLM's scheduler, planning and allocation, under a real connector.

It has no model. A subclass gives each rank its pool, and stands in for the forward pass.
"""

import contextlib
import copy
import itertools
import pickle
from collections import deque

from vllm import SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from pendra_vllm.engine.compat import worker as start
from pendra_vllm.engine.compat.connector import PendraConnector
from pendra_vllm.engine.frontend import guard
from pendra_vllm.engine.identity.weights import LoadedWeights

from .host import eventually
from .releases import since

BLOCK = 16
_ids = itertools.count()


def make_config(
    model,
    ranks,
    blocks,
    connector=PendraConnector,
    extra=None,
    unit=None,
    retention=0,
    **scheduling,
):
    """The weight file gives the namespace its identity. It is hashed, and never loaded."""
    asynchronous = scheduling.setdefault("async_scheduling", False)
    config = configs.VllmConfig(
        model_config=copy.deepcopy(model),
        device_config=configs.DeviceConfig("cpu"),
        cache_config=configs.CacheConfig(
            block_size=BLOCK, num_gpu_blocks_override=blocks, enable_extensible_kv_cache=False
        ),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=model.max_model_len, is_encoder_decoder=False, **scheduling
        ),
        parallel_config=configs.ParallelConfig(
            tensor_parallel_size=ranks, distributed_executor_backend="mp"
        ),
        kv_transfer_config=configs.KVTransferConfig(
            kv_connector=connector.__name__,
            kv_connector_module_path=connector.__module__,
            kv_role="kv_both",
            kv_connector_extra_config=extra or {},
        ),
    )
    config.scheduler_config.async_scheduling = asynchronous  # The CPU platform turns it off.
    config.cache_config.prefix_match_unit = unit
    config.cache_config.prefix_cache_retention_interval = retention
    start.loading = LoadedWeights()
    start.loading.note_files(model.model, [f"{model.model}/model.safetensors"])
    return config


def _plan(config, layers):
    """The scheduler's `KVCacheConfig`, and each rank's."""
    given = config, layers, [0] * len(layers), planning.get_global_kv_cache_groups(config, layers)
    if since("0.36"):
        return planning.plan_kv_cache(*given)
    shards = planning.get_kv_cache_configs(*given)
    for shard in shards:
        shard.kv_cache_layout = config.cache_config.kv_cache_layout
        if since("0.35"):
            shard.pipeline_stages = planning.get_pipeline_stages(config, shards)
    return utils.generate_scheduler_kv_cache_config(shards), shards


class Engine:
    def __init__(self, stack, config, layout, layers):
        """`stack` gets what must be shut down."""
        layers = {f"model.layers.{i}.attn": layer for i, layer in enumerate(layers)}
        ranks = config.parallel_config.world_size

        # As EngineCore does it, with backends that support this one layout.
        layout = resolve_kv_cache_layout(config, [[layout]] * ranks, layers.values())
        caches, shards = _plan(config, [layers] * ranks)
        config.cache_config.num_gpu_blocks = caches.num_blocks
        sizes = utils.resolve_kv_cache_block_sizes(caches, config)
        alignment = utils.resolve_cache_hit_alignment_tokens(caches, config, *sizes)
        for each in (caches, *shards):
            each.hash_block_size, each.cache_hit_alignment_tokens = sizes[1], alignment

        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=caches,
            structured_output_manager=StructuredOutputManager(config),
            block_size=sizes[0],
            hash_block_size=sizes[1],
            **{"collect_stats" if since("0.35") else "log_stats": True},
        )
        self.groups, self.connector = caches.kv_cache_groups, self.scheduler.connector
        stack.callback(self.scheduler.shutdown)
        self.rank_order, self.workers, self.parallel = list(range(ranks)), [], []
        for rank, shard in enumerate(shards):
            own = copy.deepcopy(config)
            own.parallel_config.rank = rank
            self.parallel.append(own.parallel_config)
            self.workers.append(worker := type(self.connector)(own, KVConnectorRole.WORKER, shard))
            stack.callback(worker.shutdown)
            worker.register_kv_caches(self.make_pool(shard, layout, rank))
        self._aggregator = KVOutputAggregator.from_connector(self.connector, ranks)
        self._in_flight, self._depth = deque(), config.max_concurrent_batches
        utils.init_none_hash(sha256)
        self.hasher = utils.get_request_block_hasher(sizes[1], sha256, 0)
        if isinstance(self.connector, PendraConnector):
            reports = {(0, i): each.get_handshake_metadata() for i, each in enumerate(self.workers)}
            self.connector.set_xfer_handshake_metadata_pp_aware(reports)
            session = self.connector.side.session
            session.save_now = lambda *args: [each.worker.save_now(*args) for each in self.workers]
            eventually(lambda: session.client.connection, what="the scheduler's connection")
        self.step()

    def make_pool(self, caches, layout, rank):
        """Returns each layer's view of it."""
        raise NotImplementedError

    def forward(self, step, rank):
        raise NotImplementedError

    def await_output(self):
        """Of the oldest step in flight."""

    def add(self, tokens, private=False, max_tokens=1, params=None, **fields):
        verdict = {guard.VERDICT: "private" if private else "public"}
        verdict |= {"kv_transfer_params": params} if params else {}
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=verdict)
        request = Request(str(next(_ids)), tokens, params, None, block_hasher=self.hasher, **fields)
        self.scheduler.add_request(request)
        return request

    @property
    def has_work(self):
        return self.scheduler.has_requests()

    @contextlib.contextmanager
    def crowded(self, free_blocks):
        """As if other requests held the rest of the pool, so that a freed block is soon reused."""
        pool = self.scheduler.kv_cache_manager.block_pool
        taken = pool.get_new_blocks(pool.get_num_free_blocks() - free_blocks)
        yield
        pool.free_blocks(taken)

    def step(self, step=None):
        """Returns whether the model ran."""
        step = step or self.scheduler.schedule()
        ids, message = list(step.num_scheduled_tokens), pickle.dumps(step.kv_connector_metadata)
        sampled = [[] if self.scheduler.requests[id].is_prefill_chunk else [1] for id in ids]
        outputs = [
            ModelRunnerOutput(ids, sampled, kv_connector_output=self.execute(step, message, rank))
            for rank in self.rank_order
        ]
        self._in_flight.append((step, outputs))
        while len(self._in_flight) >= (self._depth if ids else 1):
            self.await_output()
            step, outputs = self._in_flight.popleft()
            self.scheduler.update_from_output(step, self._aggregator.aggregate(outputs))
        return bool(ids)

    def execute(self, step, message, rank):
        """The connector gets the GPU model runner's calls, in their order."""
        worker, metadata = self.workers[rank], pickle.loads(message)
        worker.handle_preemptions(metadata)
        worker.bind_connector_metadata(metadata)
        if step.has_sync_kv_loads:
            worker.start_load_kv(None)
        self.forward(step, rank)
        if not step.has_sync_kv_loads:
            worker.start_load_kv(None)
        worker.wait_for_save()
        results = worker.get_transfer_results(step.finished_req_ids)
        transfers = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        worker.clear_connector_metadata()
        return transfers
