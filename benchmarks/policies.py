"""Replays a trace through the real index and eviction code, beside LRU, vLLM's ARC and the optimum.

A trace has a JSON object on each line, whose `hash_ids` name a prompt's blocks in order.
"""

import argparse
import hashlib
import heapq
import json
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.rules.units import PAGE
from pendra_vllm.tiers.context import TierStats
from pendra_vllm.tiers.ram.pool import NamespacePool
from pendra_vllm.tiers.ram.segment import Segment
from pendra_vllm.tiers.ram.tier import RamTier

from . import measure

Trace = Sequence[Sequence[int]]


class Policy(Protocol):
    def serve(self, blocks: Sequence[int]) -> int:
        """Returns how many at the start were held, then takes all of them in."""


def key_of(block: object) -> bytes:
    return hashlib.sha256(str(block).encode()).digest()[:24]


def _leading(held: Sequence[bool]) -> int:
    return [*held, False].index(False)


class NobodyMaps:
    """No page of a segment is ever touched, so it takes no memory."""

    def segment_added(self, pool: NamespacePool, segment: Segment) -> None:
        pass

    def segment_removed(self, pool: NamespacePool, segment: Segment) -> None:
        segment.close()


class Pendra:
    def __init__(self, capacity: int) -> None:
        self.ram = RamTier(lambda: 0.0, TierStats(), NobodyMaps())
        self.ram.limit = capacity * PAGE
        self.pool = self.ram.pool_for(SlotLayout("trace", "trace", "trace", (PAGE,)))

    def serve(self, blocks: Sequence[int]) -> int:
        return self.serve_keys(list(map(key_of, blocks)))

    def serve_keys(self, keys: list[bytes]) -> int:
        """The calls that the keeper makes for a lookup, a store and a request's end."""
        ram, pool = self.ram, self.pool
        hits = _leading([key in pool.blocks for key in keys])
        ram.touch(pool.held(keys))
        absent = [key for key in keys[: ram.limit // PAGE] if key not in pool.blocks]
        measure.require(ram.make_room(pool, len(absent)), "no room could be made")
        ram.add(pool, [dict.fromkeys(absent, b"")])
        for block in pool.held(absent):
            block.landed(pool.all_shards)
        ram.request_ended(pool, keys, hits)
        return hits


class Lru:
    """Last to first, so that tails go before heads."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._held = capacity, OrderedDict[int, None]()

    def serve(self, blocks: Sequence[int]) -> int:
        hits = _leading([block in self._held for block in blocks])
        for block in reversed(blocks):
            self._held[block] = None
            self._held.move_to_end(block)
        while len(self._held) > self._capacity:
            self._held.popitem(last=False)
        return hits


class Optimum:
    """Evicts the block whose next use is furthest off. It needs the future, so it is a bound."""

    def __init__(self, capacity: int, trace: Trace) -> None:
        self._capacity = capacity
        self._uses: dict[int, deque[int]] = defaultdict(deque)
        self._held: dict[int, float] = {}
        self._furthest: list[tuple[float, int, int]] = []
        for turn, blocks in enumerate(trace):
            for block in blocks:
                self._uses[block].append(turn)

    def serve(self, blocks: Sequence[int]) -> int:
        hits = _leading([block in self._held for block in blocks])
        for depth, block in enumerate(blocks):
            (uses := self._uses[block]).popleft()
            self._held[block] = uses[0] if uses else math.inf
            heapq.heappush(self._furthest, (-self._held[block], -depth, block))
        while len(self._held) > self._capacity:
            turn, _, block = heapq.heappop(self._furthest)
            if self._held.get(block) == -turn:
                del self._held[block]
        return hits


def hit_rate(policy: Policy, trace: Trace) -> float:
    return sum(map(policy.serve, trace)) / sum(map(len, trace))


def main() -> None:
    from .vllm_manager import Arc

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--blocks", type=measure.positive, nargs="+", default=[2000, 6000, 20000])
    options = parser.parse_args()
    lines = options.trace.read_text(encoding="utf-8-sig").splitlines()
    trace = [json.loads(line)["hash_ids"] for line in lines if line.strip()]
    rows = [["blocks", "Pendra", "LRU", "vLLM's ARC", "optimum", "Pendra / LRU"]]
    for size in options.blocks:
        policies = Pendra(size), Lru(size), Arc(size), Optimum(size, trace)
        rates = [hit_rate(policy, trace) for policy in policies]
        ratio = f"{rates[0] / rates[1]:.2f}" if rates[1] else "-"
        rows.append([f"{size:,}", *(f"{rate:.2%}" for rate in rates), ratio])
    measure.print_table(*rows)


if __name__ == "__main__":
    main()
