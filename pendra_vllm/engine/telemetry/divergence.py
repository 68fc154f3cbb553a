"""Gives the divergence finder keyed fingerprints of prompts. The scheduler's thread owns it."""

import hashlib
import secrets
import time
from collections.abc import Sequence

import numpy as np
from vllm.logger import init_logger
from vllm.v1.request import Request

from ...ipc.protocol import Diverged, short_id
from ...rules.divergence import MAX_TOKENS, MIN_LOST, WINDOW, Finder
from ...rules.units import printable

logger = init_logger("vllm.pendra")

LOG_SECONDS = 60.0
RECENT = 8


def fingerprints_of(
    tokens: Sequence[int], key: bytes, media: Sequence[tuple[int, int, int]] = ()
) -> bytes:
    """`key` has 32 bytes. `media` has spans of placeholders, each with a number for its content."""
    offset, *factors = np.frombuffer(key, np.uint64) | np.uint64(1)
    mixed = np.array(tokens, np.uint64)[:MAX_TOKENS]
    for start, length, content in media:
        mixed[start : start + length] += np.uint64(content)
    mixed += offset
    for factor in factors[:2]:
        mixed *= factor
        mixed ^= mixed >> np.uint64(29)
    width = 1
    while width < WINDOW:  # Each round doubles the window, and keeps its order.
        mixed[width:] += mixed[:-width] * (factors[2] + np.uint64(2 * width))
        width *= 2
    return (mixed >> np.uint64(32)).astype(np.uint32).tobytes()


class Divergences:
    def __init__(self, block_tokens: int) -> None:
        self.recent: list[Diverged] = []
        self.lost_tokens = 0
        self._block_tokens = block_tokens
        self._finder = Finder()
        self._secret = secrets.token_bytes(32)
        self._logged_at = float("-inf")
        self._unlogged = 0

    def _keyed(self, *parts: object) -> bytes:
        return hashlib.blake2s(ascii(parts).encode(), key=self._secret).digest()

    def observe(self, request: Request, reused: int) -> int:
        """Call as a request first runs. Returns the tokens that it lost."""
        tokens = request.prompt_token_ids
        may_reuse = request.prefix_cache_hit_limit is None and request.prompt_embeds is None
        if not may_reuse or tokens is None or len(tokens) < MIN_LOST:
            return 0
        adapter = request.lora_request and request.lora_request.lora_name
        places = [(m.mm_position, self._keyed(m.identifier)[:8]) for m in request.mm_features]
        media = [(place.offset, place.length, int.from_bytes(name)) for place, name in places]
        prints = fingerprints_of(tokens, self._keyed(request.cache_salt, adapter), media)
        id = short_id(request.request_id)
        if (found := self._finder.observe(prints, reused, self._block_tokens, id)) is None:
            return 0
        self.lost_tokens += found.lost
        self.recent = [*self.recent, Diverged(time.time(), *found, id)][-RECENT:]
        if time.monotonic() - self._logged_at < LOG_SECONDS:
            self._unlogged += 1
            return found.lost
        logger.warning(
            "prefix cache: reuse lost to an early divergence at token %d: a section of %d tokens "
            "changed, so %d matching tokens after it were computed again%s. Request %s parted "
            "from %s. Move what changes to the prompt's end; `pendra-vllm explain` shows where.",
            *found[:3],
            f" (and {self._unlogged} more such prompts since the last line)" * bool(self._unlogged),
            printable(id),
            printable(found.earlier),
        )
        self._logged_at, self._unlogged = time.monotonic(), 0
        return found.lost
