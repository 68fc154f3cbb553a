"""Maps a request's tokens to offload keys, over all KV groups, on the scheduler's thread."""

import itertools
from typing import cast

from vllm.v1.kv_offload.base import OffloadKey
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.request import Request

from ....ipc.protocol import MAX_KEYS


class BlockKeys:
    def __init__(self, config: OffloadingConfig) -> None:
        self.block_tokens = {group.group_id: group.tokens_per_block for group in config.groups}
        self.group_numbers = {group: number for number, group in enumerate(self.block_tokens)}
        self.has_partial_tails = False
        # With full attention in any layer, there is no hit without the prompt's opening.
        self.needs_opening = any(g.sliding_window_size_in_chunks is None for g in config.groups)
        self._tokens_per_hash = config.cache.tokens_per_hash

    def allow_partial_tails(self, allowed: bool) -> None:
        self.has_partial_tails = allowed

    def keys(self, request: Request, tokens: int, partial_tails: bool = False) -> list[OffloadKey]:
        """Of the first `tokens`, in the order of the prompt."""
        hashes = request.block_hashes[: tokens // self._tokens_per_hash]
        lists, ends = [], []
        for group, size in self.block_tokens.items():
            step, suffix = 1 if partial_tails else size // self._tokens_per_hash, group.to_bytes(4)
            lists.append([block_hash + suffix for block_hash in hashes[step - 1 :: step]])
            ends.append(range(step, len(hashes) + 1, step))
        if len(lists) > 1:
            lists = [[key for _, key in sorted(itertools.chain(*map(zip, ends, lists)))]]
        return cast(list[OffloadKey], lists[0][:MAX_KEYS])

    def keys_before(self, tokens: int) -> int:
        return sum(tokens // size for size in self.block_tokens.values())

    def is_whole_block(self, end_token: int) -> bool:
        return not any(end_token % size for size in self.block_tokens.values())
