"""The model and the load, as large as lets three servers share the card."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from pendra_vllm.rules.units import GIB

from .llama import Llama

OPENING_TOKENS = 16  # Of each decoding stream.
SERVER_OVERHEAD = 3 * GIB  # A CUDA context, activations and graphs.
SAVED_BYTES = 20 * GIB  # The most that both disk tiers hold at once.


@dataclass(frozen=True)
class Size:
    model: Llama
    streams: int = 256
    new_tokens: int = 128
    most_rounds: int = 9  # Of decoding.
    prompt_tokens: int = 4096
    ram_gib: int = 4
    value_bytes: int = 2

    @property
    def token_bytes(self) -> int:
        return self.model.kv_values * self.value_bytes

    @property
    def pool_bytes(self) -> int:
        """With room to spare, so that no stream is preempted."""
        tokens = self.streams * (OPENING_TOKENS + self.new_tokens) + 3 * self.prompt_tokens
        return tokens * self.token_bytes


# All but the last have the KV geometry of Llama 3 8B, and the first has its whole shape.
ON_A_CARD = (
    Size(Llama(4096, 14336, vocabulary=128256)),
    Size(Llama(2048, 8192)),
    Size(Llama(1024, 2048), new_tokens=64, ram_gib=2),
    Size(Llama(1024, 2048, layers=8), new_tokens=64, ram_gib=1),
)
ON_THE_RIG = Size(
    Llama(256, 512, layers=4, heads=4, kv_heads=2),
    streams=16,
    new_tokens=24,
    most_rounds=3,
    prompt_tokens=1024,
    ram_gib=1,
    value_bytes=4,
)


def fitting(servers: int, card_bytes: int, disk_bytes: int) -> Size:
    for size in ON_A_CARD:
        each = size.model.weight_bytes + size.pool_bytes + SERVER_OVERHEAD
        if servers * each <= card_bytes and size.model.weight_bytes + SAVED_BYTES <= disk_bytes:
            return size
    return ON_A_CARD[-1]


def choose(servers: int, folder: Path) -> Size:
    size = ON_THE_RIG
    if torch.cuda.is_available():
        size = fitting(servers, torch.cuda.mem_get_info()[0], shutil.disk_usage(folder).free)
    shared_gib = shutil.disk_usage("/dev/shm").free // GIB  # vLLM's RAM tier must fit there.
    return replace(size, ram_gib=min(size.ram_gib, shared_gib or size.ram_gib))
