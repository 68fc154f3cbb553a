"""An engine in this process: vLLM's scheduler, planning and allocation, under our connector.

Only the forward pass is made up. It writes bytes that depend on the layer and the token prefix.
"""

import copy
import functools
import itertools
import pickle
import time
import zlib

import numpy as np
import torch
from vllm import SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from pendra_vllm.engine import guard, weights
from pendra_vllm.engine.connector import PendraConnector

from ..support.host import eventually
from ..support.models import model

BLOCK = 16
POOL_BLOCKS = 72
_ids = itertools.count()


def _layer(kind, **fields):
    if kind == "state":
        spec = MambaSpec(BLOCK, ((fields["size"],),), (torch.int8,))
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=True)
    fields = dict(block_size=BLOCK, dtype=torch.float16) | fields
    if kind == "mla":
        spec = MLAAttentionSpec(**dict(num_kv_heads=1, max_tp_shards=1, head_size=576) | fields)
    else:
        spec = AttentionSpec(**dict(num_kv_heads=2, head_size=64) | fields)
    if kind == "window":
        return managers.SlidingWindowManager.layer_config(spec, sliding_window=3 * BLOCK)
    return managers.FullAttentionManager.layer_config(spec)


@functools.cache
def _model_config():
    folder = str(model("llama"))
    return configs.ModelConfig(
        folder, max_model_len=320, skip_tokenizer_init=True, enforce_eager=True
    )


def _config(ranks, mla):
    config = configs.VllmConfig(
        model_config=copy.deepcopy(_model_config()),
        device_config=configs.DeviceConfig("cpu"),
        cache_config=configs.CacheConfig(
            block_size=BLOCK, num_gpu_blocks_override=POOL_BLOCKS, enable_extensible_kv_cache=False
        ),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=320, is_encoder_decoder=False, async_scheduling=False
        ),
        parallel_config=configs.ParallelConfig(
            tensor_parallel_size=ranks, distributed_executor_backend="mp"
        ),
        kv_transfer_config=configs.KVTransferConfig(
            kv_connector="PendraConnector",
            kv_connector_module_path=PendraConnector.__module__,
            kv_role="kv_both",
        ),
    )
    # The weights give the namespace its identity. They are hashed, and never loaded.
    weights.note_files(str(model("llama")), [str(model("llama") / "model.safetensors")])
    # Afterwards, since the CPU platform would turn prefix caching off for it.
    config.model_config.model_arch_config.is_deepseek_mla = mla
    return config


def _kv(name, tokens, shape):
    """As (token, head, byte)."""
    prefixes = list(itertools.accumulate(tokens, _extend, initial=zlib.crc32(name.encode())))[1:]
    size = int(np.prod(shape))
    mixed = np.array(prefixes, np.uint64)[:, None] << 20 | np.arange(size // 8 + 1, dtype="u8")
    for _ in range(2):
        mixed = (mixed ^ mixed >> 29) * np.uint64(0x9E3779B97F4A7C15)
    return torch.from_numpy(mixed.view(np.int8)[:, :size].copy().reshape(-1, *shape))


def _extend(digest, token):
    return zlib.crc32(token.to_bytes(4), digest)


def _fill(tensor, pattern):
    repeated = pattern * (tensor.numel() // len(pattern) + 1)
    tensor.view(-1).numpy()[:] = np.frombuffer(repeated, np.int8, tensor.numel())


class Pool:
    """One rank's KV memory, and each layer's logical view of it."""

    def __init__(self, caches, layout, kernel_block, shard):
        self._groups, self._shard = caches.kv_cache_groups, shard
        sizes = [kernel_block or group.block_size for group in self._groups]
        self.layers = allocate_kv_cache(caches, torch.device("cpu"), layout, sizes)
        storage = next(iter(self.layers.values())).untyped_storage()
        self.raw = torch.empty(0, dtype=torch.int8).set_(storage)

    def fill(self, pattern):
        _fill(self.raw, pattern)

    def write(self, tables, tokens, start, pattern=None):
        for group, table in zip(self._groups, tables, strict=True):
            for name, spec in group.kv_cache_specs.items():
                view, is_state = self.layers[name].view(torch.int8), isinstance(spec, MambaSpec)
                values = _kv(f"{self._shard}/{name}", tokens, view.shape[1::2])
                if pattern:
                    _fill(values, pattern)
                places = torch.arange(len(tokens) - 1 if is_state else start, len(tokens))
                blocks = torch.tensor(table)[places // group.block_size]
                places, blocks = places[blocks != 0], blocks[blocks != 0]  # 0 is the null block.
                if is_state:
                    view[blocks, :, 0] = values[places]
                else:
                    slots = blocks * group.block_size + places % group.block_size
                    view[slots // view.shape[2], :, slots % view.shape[2]] = values[places]


class Engine:
    def __init__(self, stack, layout, layers, ranks=1, kernel_block=None):
        """`layers` has the arguments of `_layer`. `stack` gets what must be shut down."""
        layers = {f"model.layers.{i}.attn": _layer(**layer) for i, layer in enumerate(layers)}
        mla = all(isinstance(layer.spec, MLAAttentionSpec) for layer in layers.values())
        config = _config(ranks, mla)
        if any(isinstance(layer.spec, MambaSpec) for layer in layers.values()):
            config.cache_config.mamba_block_size = BLOCK

        # As EngineCore does it, with backends that support this one layout.
        layout = resolve_kv_cache_layout(config, [[layout]] * ranks, layers.values())
        groups = planning.get_global_kv_cache_groups(config, [layers] * ranks)
        caches, shards = planning.plan_kv_cache(config, [layers] * ranks, [0] * ranks, groups)
        config.cache_config.num_gpu_blocks = caches.num_blocks
        sizes = utils.resolve_kv_cache_block_sizes(caches, config)
        alignment = utils.resolve_cache_hit_alignment_tokens(caches, config, *sizes)
        for each in (caches, *shards):
            each.hash_block_size, each.cache_hit_alignment_tokens = sizes[1], alignment

        self.rank_order = list(range(ranks))
        self.pools, self._expected, self._workers = [], [], []
        for rank, shard in enumerate(shards):
            own = copy.deepcopy(config)
            own.parallel_config.rank = rank
            for pools in (self.pools, self._expected):
                pools.append(Pool(shard, layout, kernel_block, 0 if mla else rank))
            self._workers.append(worker := PendraConnector(own, KVConnectorRole.WORKER, shard))
            stack.callback(worker.shutdown)
            worker.register_kv_caches(self.pools[-1].layers)
        self.scheduler = Scheduler(
            vllm_config=config,
            kv_cache_config=caches,
            structured_output_manager=StructuredOutputManager(config),
            block_size=sizes[0],
            hash_block_size=sizes[1],
        )
        self.groups, self._connector = caches.kv_cache_groups, self.scheduler.connector
        stack.callback(self.scheduler.shutdown)
        self._aggregator = KVOutputAggregator.from_connector(self._connector, ranks)
        self._connector.set_xfer_handshake_metadata_pp_aware(
            {(0, rank): each.get_handshake_metadata() for rank, each in enumerate(self._workers)}
        )
        utils.init_none_hash(sha256)
        self._hasher = utils.get_request_block_hasher(sizes[1], sha256, 0)

        # A store is dropped rather than waited for, so let everyone take their seat first.
        tenant = self._connector.tenant
        eventually(lambda: tenant.identity and tenant.client.link, what="the scheduler's link")
        self._step()

    def wipe(self, pattern):
        assert self.scheduler.reset_prefix_cache()
        for pool in (*self.pools, *self._expected):
            pool.fill(pattern)

    def add(self, tokens, private_pattern=None):
        verdict = {guard.VERDICT: "private" if private_pattern else "public"}
        params = SamplingParams(max_tokens=1, ignore_eos=True, extra_args=verdict)
        request = Request(str(next(_ids)), tokens, params, None, block_hasher=self._hasher)
        self._pattern, self._reused = private_pattern, 0
        self.scheduler.add_request(request)
        return self._connector.tenant.requests.by_id[request.request_id]

    def run(self, tokens, private_pattern=None):
        """The tokens that each tier gave. After a `wipe`, a hit is checked to the byte."""
        tracked = self.add(tokens, private_pattern)
        deadline = time.monotonic() + 60
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline, "the engine never came to rest"
            self._step()
            time.sleep(0.001)
        loaded = {tier: n for tier, n in tracked.loaded.items() if n}
        assert sum(loaded.values()) == self._reused, "a load failed"
        return loaded

    def _step(self):
        step = self.scheduler.schedule()
        ids, outputs = list(step.num_scheduled_tokens), []
        sampled = [[] if self.scheduler.requests[id].is_prefill_chunk else [1] for id in ids]
        for rank in self.rank_order:
            worker = self._workers[rank]  # It gets the GPU model runner's calls, in their order.
            metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))
            worker.handle_preemptions(metadata)
            worker.bind_connector_metadata(metadata)
            if step.has_sync_kv_loads:
                worker.start_load_kv(None)
            self._forward(step, rank)
            if not step.has_sync_kv_loads:
                worker.start_load_kv(None)
            worker.wait_for_save()
            if metadata.stores:  # So that the keeper hears the ranks in this order too.
                time.sleep(0.01)
            results = worker.get_transfer_results(step.finished_req_ids)
            transfers = KVConnectorOutput(
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                kv_connector_worker_meta=worker.build_connector_worker_meta(),
            )
            worker.clear_connector_metadata()
            outputs.append(ModelRunnerOutput(ids, sampled, kv_connector_output=transfers))
        self.scheduler.update_from_output(step, self._aggregator.aggregate(outputs))

    def _forward(self, step, rank):
        pool, expected = self.pools[rank], self._expected[rank]
        for id, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[id]
            tables = self.scheduler.kv_cache_manager.get_block_ids(id)
            tokens = list(request.all_token_ids)[: request.num_computed_tokens]
            start = len(tokens) - count
            if start and any(new.req_id == id for new in step.scheduled_new_reqs):
                self._reused = start
                expected.write(tables, tokens[:start], 0)
                wrong = int((pool.raw != expected.raw).sum())
                assert not wrong, f"{wrong} bytes of rank {rank}'s pool are wrong after the load"
            pool.write(tables, tokens, start, self._pattern)
