"""An engine whose forward pass writes bytes that depend on the layer and the token prefix."""

import functools
import itertools
import time
import zlib

import numpy as np
import torch
from vllm.config import ModelConfig
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec
from vllm.v1.worker.utils import allocate_kv_cache

from pendra_vllm.engine.compat.identity import traits

from ..support import engine
from ..support.engine import BLOCK
from ..support.models import model
from ..support.releases import since

POOL_BLOCKS = 72


def _layer_034(kind, **fields):
    """It has only specs, and a class of them for each kind."""
    managers.register_all_kvcache_specs(None)
    if kind == "state":
        return MambaSpec(BLOCK, ((fields["size"],),), (torch.int8,), mamba_cache_mode="align")
    fields = dict(block_size=BLOCK, dtype=torch.float16) | fields
    if kind == "mla":
        return MLAAttentionSpec(**dict(num_kv_heads=1, max_tp_shards=1, head_size=576) | fields)
    fields = dict(num_kv_heads=2, head_size=64) | fields
    if kind == "window":
        return interface.SlidingWindowSpec(**fields, sliding_window=3 * BLOCK)
    return interface.FullAttentionSpec(**fields)


def block_size_of(group):
    return (group if since("0.35") else group.kv_cache_spec).block_size


def _layer(kind, **fields):
    if not since("0.35"):
        return _layer_034(kind, **fields)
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
    return ModelConfig(folder, max_model_len=320, skip_tokenizer_init=True, enforce_eager=True)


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
        sizes = [kernel_block or block_size_of(group) for group in self._groups]
        self.layers = allocate_kv_cache(caches, torch.device("cpu"), layout, sizes)
        storage = next(iter(self.layers.values())).untyped_storage()
        self.raw = torch.empty(0, dtype=torch.int8).set_(storage)

    def fill(self, pattern):
        _fill(self.raw, pattern)

    def write(self, tables, tokens, start, pattern=None):
        for group, table in zip(self._groups, tables, strict=True):
            size = block_size_of(group)
            for name, spec in traits().layer_specs(group).items():
                view, is_state = self.layers[name].view(torch.int8), isinstance(spec, MambaSpec)
                values = _kv(f"{self._shard}/{name}", tokens, view.shape[1::2])
                if pattern:
                    _fill(values, pattern)
                places = torch.arange(len(tokens) - 1 if is_state else start, len(tokens))
                blocks = torch.tensor(table)[places // size]
                places, blocks = places[blocks != 0], blocks[blocks != 0]  # 0 is the null block.
                if is_state:
                    view[blocks, :, 0] = values[places]
                else:
                    slots = blocks * size + places % size
                    view[slots // view.shape[2], :, slots % view.shape[2]] = values[places]


class Engine(engine.Engine):
    def __init__(self, stack, layout, layers, ranks=1, kernel_block=None, **scheduling):
        """`layers` has the arguments of `_layer`."""
        kinds, layers = {layer["kind"] for layer in layers}, [_layer(**layer) for layer in layers]
        self._mla = kinds == {"mla"}
        config = engine.make_config(_model_config(), ranks, POOL_BLOCKS, **scheduling)
        # Afterwards, since the CPU platform would turn prefix caching off for it.
        config.model_config.model_arch_config.is_deepseek_mla = self._mla
        if "state" in kinds:
            if not since("0.35"):
                config.cache_config.mamba_cache_mode = "align"
            config.cache_config.mamba_block_size = BLOCK
        self.pools, self._expected, self._kernel_block = [], [], kernel_block
        self._pattern, self.reused, self.checks_whole_pool = None, 0, True
        self.checks_hits = True
        super().__init__(stack, config, layout, layers)
        specs = traits().layer_specs(self.groups[0]).values()
        self.block_bytes = sum(spec.page_size_bytes for spec in specs)  # Of the first group.

    def make_pool(self, caches, layout, rank):
        for pools in (self.pools, self._expected):
            pools.append(Pool(caches, layout, self._kernel_block, 0 if self._mla else rank))
        return self.pools[-1].layers

    def wipe(self, pattern):
        assert self.scheduler.reset_prefix_cache()
        for pool in (*self.pools, *self._expected):
            pool.fill(pattern)

    def track(self, tokens, private_pattern=None):
        self._pattern, self.reused = private_pattern, 0
        request = self.add(tokens, private=bool(private_pattern))
        return self.connector.side.session.requests.by_id.get(request.request_id)

    def come_to_rest(self):
        deadline = time.monotonic() + 60
        while self.has_work:
            assert time.monotonic() < deadline, "the engine never came to rest"
            self.step()
            time.sleep(0.001)

    def run(self, tokens, private_pattern=None):
        """The tokens that each tier gave. After a `wipe`, a hit is checked to the byte."""
        state = self.track(tokens, private_pattern)
        self.come_to_rest()
        loaded = {tier: n for tier, n in state.loaded.items() if n}
        assert sum(loaded.values()) == self.reused, "a load failed"
        return loaded

    def execute(self, step, message, rank):
        output = super().execute(step, message, rank)
        if step.kv_connector_metadata.stores and len(self.workers) > 1:
            time.sleep(0.01)  # So that the keeper hears the ranks in this order too.
        return output

    def forward(self, step, rank):
        pool, expected = self.pools[rank], self._expected[rank]
        for id, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[id]
            tables = self.scheduler.kv_cache_manager.get_block_ids(id)
            # Every token sampled is 1, also one that the scheduler has yet to hear of.
            tokens = [*request.all_token_ids, 1][: request.num_computed_tokens]
            start = len(tokens) - count
            if start and any(new.req_id == id for new in step.scheduled_new_reqs):
                self.reused = start
                found = pool.raw.clone()  # Other requests' loads may be landing.
                if not self.checks_whole_pool:
                    expected.raw.copy_(found)
                expected.write(tables, tokens[:start], 0)
                wrong = int((found != expected.raw).sum())
                assert not (wrong and self.checks_hits), (
                    f"{wrong} bytes of rank {rank}'s pool are wrong after the load"
                )
            pool.write(tables, tokens, start, self._pattern)
