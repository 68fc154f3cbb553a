"""What `pendra-vllm advise` predicts from one replay, beside a replay at each other size."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from pendra_vllm.ipc import protocol as p
from pendra_vllm.keeper.cache.peer import Peer
from pendra_vllm.keeper.insight.shadows import Shadows
from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.tiers.history import Use

from .replay import Replay, Request

HEADING = ["pool", "RAM", "disk", "now", "half", "twice", "four times"]
ENGINE_BLOCK_TOKENS = 16


class Split:
    """Shows the shadows each block as several, so that they sample as they would on a real host."""

    def __init__(self, shadows: Shadows, pieces: int) -> None:
        self.advice, self._shadows, self._pieces = shadows.advice, shadows, pieces
        self._split = functools.lru_cache(2**13)(self._split_anew)

    def _split_anew(self, key: bytes) -> list[bytes]:
        digest = hashlib.shake_128(key).digest(24 * self._pieces)
        return [digest[at : at + 24] for at in range(0, len(digest), 24)]

    def observe(
        self, peer: Peer, layout: SlotLayout, ended: p.RequestEnded, uses: list[Use], *rest: Any
    ) -> None:
        n, keys = self._pieces, list[bytes]()
        for key in ended.keys:
            keys += self._split(key)
        self._shadows.observe(
            peer,
            replace(layout, slot_bytes=(layout.block_bytes // n,)),
            replace(ended, keys=keys, reused=ended.reused * n, prompt_keys=ended.prompt_keys * n),
            [replace(use, start=use.start * n, end=use.end * n) for use in uses],
            *rest,
        )


def run(
    trace: Sequence[Request], pool: int, ram: int, disk: int, block_tokens: int, split: bool = False
) -> tuple[float, list[p.Forecast]]:
    """The share of the prompts' whole blocks that hit, and the forecasts."""
    daily_blocks = float("inf") if disk else 0
    with contextlib.closing(Replay(pool, ram, block_tokens, daily_blocks, cap=disk)) as replay:
        if split:
            pieces = max(block_tokens // ENGINE_BLOCK_TOKENS, 1)
            replay.cache.shadows = Split(replay.cache.shadows, pieces)  # type: ignore[assignment]
        hits = sum(map(replay.serve, trace))
        blocks = sum(request.prompt_tokens // block_tokens for request in trace)
        return hits / max(blocks, 1), replay.cache.shadows.advice(0).forecasts


def compare(
    trace: Sequence[Request], pool: int, ram: int, disk: int, block_tokens: int
) -> list[tuple[float, float]]:
    """Predicted and replayed: now, then with other sizes of the disk if there is one, or of RAM."""
    now, forecasts = run(trace, pool, ram, disk, block_tokens, split=True)
    pairs = [(x.reuse, now) for x in forecasts if x.ram == x.disk == 1]
    for x in forecasts:
        if (x.disk if disk else x.ram) != 1:
            sizes = pool, int(ram * x.ram), int(disk * x.disk)
            pairs.append((x.reuse, run(trace, *sizes, block_tokens)[0]))
    return pairs


def row(trace: Sequence[Request], pool: int, ram: int, disk: int, block_tokens: int) -> list[str]:
    pairs = compare(trace, pool, ram, disk, block_tokens)
    return [f"{size:,}" for size in (pool, ram, disk)] + [f"{a:.1%} / {b:.1%}" for a, b in pairs]
