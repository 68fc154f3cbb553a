"""Finds the copies of this model that the engine can't use.

The session's thread surveys them. The scheduler's makes the keys that a prompt has among them.
"""

import copy
import math
import time
from collections import Counter, defaultdict

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.request import Request

from ...ipc import descriptions
from ...ipc import protocol as p
from ...ipc.connection import Answer, Connection
from ...ipc.descriptions import Blocks
from ...ipc.home import Home
from ...rules.keys import SlotLayout, block_keys_of
from ...rules.units import printable, show_in_tiers

logger = init_logger("vllm.pendra")

SURVEY_SECONDS, UNINDEXED_SECONDS = 60.0, 2.0
MAX_NAMESPACES = 3
# Hashing a token again costs a hundredth of computing it on a GPU, but takes the whole prompt.
LEAST_MISSED_SHARE = 0.25


def keys_at(hashes: list[bytes], blocks: Blocks, ends: list[int]) -> list[bytes]:
    """Of the blocks that hold the last of so many tokens. One that isn't whole has none."""
    step, suffix = blocks.tokens // blocks.hash_tokens, blocks.group.to_bytes(4)
    places = (-(-end // blocks.tokens) * step - 1 for end in ends)
    return block_keys_of(hashes[at] + suffix for at in places if at < len(hashes))


class Incompatible:
    def __init__(self, config: VllmConfig, home: Home, own: Blocks) -> None:
        self._config, self._home, self._own = config, home, own
        self._others: dict[str, Blocks] = {}  # By namespace, the largest first.
        self._answer: Answer | None = None
        self._due_at, self._has_told = -math.inf, False

    def survey(self, connection: Connection, layout: SlotLayout) -> None:
        """Call often."""
        if self._answer and self._answer.done():
            inventory, self._answer = self._answer.result(), None
            is_whole = isinstance(inventory, p.Inventory) and inventory.is_indexed
            self._due_at = time.monotonic() + (SURVEY_SECONDS if is_whole else UNINDEXED_SECONDS)
            if isinstance(inventory, p.Inventory) and is_whole:
                self._read(inventory, layout)
        elif self._answer is None and time.monotonic() >= self._due_at:
            self._answer = connection.request(p.GetInventory(may_be_old=self._has_told))[1]

    def _read(self, inventory: p.Inventory, own: SlotLayout) -> None:
        sizes: dict[str, Counter[str]] = defaultdict(Counter)
        layouts = {}
        for row in inventory.rows:
            is_other = row.layout.namespace != own.namespace and row.tier != "shared"
            if is_other and row.layout.is_same_model(own):
                sizes[row.layout.namespace][row.tier] += row.size
                layouts[row.layout.namespace] = row.layout
        largest = sorted(sizes, key=lambda name: -sizes[name].total())[:MAX_NAMESPACES]
        described = {name: descriptions.read(self._home, name) for name in largest}
        self._others = {name: x.blocks if x else self._own for name, x in described.items()}
        for name in () if self._has_told else largest:
            advice = f"`pendra-vllm clear --stale --model {layouts[name].name}` erases them"
            if any(layout.namespace == name for layout in inventory.in_use):
                advice = "Another engine uses them"
            logger.info(
                "Pendra holds copies of this model that this engine can't use, %s: %s. %s.",
                show_in_tiers(sizes[name]["ram"], sizes[name]["disk"]),
                printable(descriptions.what_differs(self._home, layouts[name], own)),
                printable(advice),
            )
        self._has_told = True

    def keys(self, request: Request, ends: list[int], reused: int) -> dict[str, list[bytes]]:
        """By namespace. The prompt is hashed again for one other block size at most."""
        hashes = {self._own.hash_tokens: request.block_hashes}
        is_worth_it = reused <= request.num_prompt_tokens * (1 - LEAST_MISSED_SHARE)
        found = {}
        for namespace, blocks in self._others.items():
            if blocks.hash_tokens not in hashes and len(hashes) == 1 and is_worth_it:
                function = get_hash_fn_by_name(self._config.cache_config.prefix_caching_hash_algo)
                lookahead, unhashed = self._config.num_hash_lookahead_tokens, copy.copy(request)
                unhashed.block_hashes = []
                hasher = get_request_block_hasher(blocks.hash_tokens, function, lookahead)
                hashes[blocks.hash_tokens] = hasher(unhashed)
            found[namespace] = keys_at(list(hashes.get(blocks.hash_tokens, ())), blocks, ends)
        return found
