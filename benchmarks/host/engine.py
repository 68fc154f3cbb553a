"""vLLM's real scheduler and a real connector on modelled cards, with a clock on each thread."""

import contextlib
import functools
import json
import math
import mmap
import random
import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import ModelConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.utils import allocate_kv_cache

from pendra_vllm.engine.compat.connector import PendraConnector
from tests.support import engine
from tests.support.engine import BLOCK

from ..measure import require
from .card import Card, Driver, sleep_until
from .hosts import GpuHost

LONGEST = 128 * 1024 + BLOCK
HEAD_SIZE = 128
_MAP_NORESERVE = 0x4000
SCHEDULER_CALLS = (
    "on_new_request get_num_new_matched_tokens update_state_after_alloc build_connector_meta "
    "get_external_cache_hit_sources update_connector_output request_finished_all_groups "
    "get_kv_connector_stats has_pending_push_work"
).split()


def prompt(seed: object, length: int) -> list[int]:
    return random.Random(str(seed)).choices(range(1000), k=length)


@functools.cache
def _model(folder: Path) -> ModelConfig:
    """vLLM needs one to make a config. The pool's shape comes from the host instead."""
    shape = dict(num_attention_heads=8, hidden_size=1024, max_position_embeddings=LONGEST)
    folder.mkdir()
    config = dict(architectures=["LlamaForCausalLM"], model_type="llama", dtype="bfloat16", **shape)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_text("never loaded")
    return ModelConfig(str(folder), dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True)


def _sparse_zeros(*shape: Any, dtype: torch.dtype, **_: Any) -> torch.Tensor:
    """In place of `torch.zeros`, for pools of hundreds of gigabytes that nothing touches."""
    shape = shape[0] if isinstance(shape[0], tuple) else shape
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class ModelledEngine(engine.Engine):
    def __init__(
        self, stack: contextlib.ExitStack, host: GpuHost, folder: Path, peer: bool, step_tokens: int
    ) -> None:
        self.host, self.driver = host, Driver()
        self.cards = [Card(self.driver, host.ranks) for _ in range(host.ranks)]
        self.is_paced = True
        self.modelled_seconds = 0.0
        self.seconds: Counter[str] = Counter()
        self.load_starts: list[float] = []
        self._step_ends: deque[float] = deque()
        extra = {"cpu_bytes_to_use": host.ram_bytes, "offload_prompt_only": False}
        config = engine.make_config(
            _model(folder / "model"),
            host.ranks,
            host.pool_bytes // host.block_bytes,
            *((OffloadingConnector, extra) if peer else (PendraConnector,)),
            async_scheduling=True,
            max_num_seqs=272,
            max_num_batched_tokens=step_tokens,
        )
        heads = host.page_bytes // (BLOCK * 2 * HEAD_SIZE * 2)
        spec = AttentionSpec(
            block_size=BLOCK, num_kv_heads=heads, head_size=HEAD_SIZE, dtype=torch.bfloat16
        )
        cards, layers = iter(self.cards), [FullAttentionManager.layer_config(spec)] * host.layers
        runtimes = iter([self.cards[0], *self.cards])  # The peer's scheduler asks first.
        stack.enter_context(patch("pendra_vllm.transfer.mappings._MADV_POPULATE_READ", 0))
        with (
            patch("torch.zeros", _sparse_zeros),
            patch(
                "pendra_vllm.engine.connector.worker.devices.open_device", lambda *_: next(cards)
            ),
            patch("vllm.v1.kv_offload.cpu.spec.get_device_runtime", lambda: next(runtimes)),
        ):
            super().__init__(stack, config, "LBHNC", layers)
        require(peer or not self.connector.side.session.manager.problem, "the self-check failed")
        stack.callback(self.driver.may_pin.set)
        for card in self.cards:
            card.moves_bytes = False
        for name in SCHEDULER_CALLS:
            setattr(self.connector, name, self._clocked(getattr(self.connector, name)))

    def _clocked(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def clocked(*args: Any, **kwargs: Any) -> Any:
            began = time.thread_time()
            result = call(*args, **kwargs)
            self.seconds["scheduler"] += time.thread_time() - began
            return result

        return clocked

    def make_pool(self, caches: Any, layout: Any, rank: int) -> dict[str, torch.Tensor]:
        return allocate_kv_cache(caches, torch.device("cpu"), layout, [BLOCK])

    def execute(self, step: Any, message: bytes, rank: int) -> Any:
        """With the unpickling of the connector's part of the step."""
        began = time.thread_time()
        output = super().execute(step, message, rank)
        self.seconds["model"] += (seconds := time.thread_time() - began) / self.host.ranks
        if getattr(step.kv_connector_metadata, "loads", None):
            self.load_starts.append(seconds)
        if rank == self.host.ranks - 1:
            self._step_ends.append(max(card.computes_until for card in self.cards))
        return output

    def forward(self, step: Any, rank: int) -> None:
        if step.total_num_scheduled_tokens:
            host, card = self.host, self.cards[rank]
            prefilled = step.total_num_scheduled_tokens - len(step.num_scheduled_tokens)
            seconds = prefilled / BLOCK * host.block_bytes / host.prefill_rate
            seconds = max(seconds, host.step_seconds)
            self.modelled_seconds += seconds / host.ranks
            card.computes_until = (
                max(card.computes_until, time.monotonic()) + seconds * self.is_paced
            )

    def await_output(self) -> None:
        sleep_until(self._step_ends.popleft())

    def run_until(self, check: Callable[[], object]) -> None:
        deadline = time.monotonic() + 60
        while not check():
            require(time.monotonic() < deadline, "the engine never came to rest")
            if not self.step():
                time.sleep(0.001)  # As vLLM does.

    def come_to_rest(self) -> None:
        self.run_until(lambda: not self.has_work)

    def count(self, name: str) -> int:
        return sum(card.counts[name] for card in self.cards)
