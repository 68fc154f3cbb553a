"""Replays a trace through the real index and policy, beside LRU and the optimum.

A trace has a JSON object on each line, in Mooncake's format: `hash_ids` name a prompt's blocks in
order. `timestamp` (ms), `input_length` and `output_length` (tokens) are used if they are there.
"""

import argparse
import contextlib
import heapq
import json
import lzma
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pendra_vllm.rules.units import DAY

from . import advice, measure
from .replay import Replay, Request, leading

Trace = Sequence[Request]


class Policy(Protocol):
    def serve(self, request: Request) -> int:
        """Returns how many of its first blocks were held, then takes all of them in."""


class Lru:
    """Last to first, so that tails go before heads."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._held = capacity, OrderedDict[int, None]()

    def serve(self, request: Request) -> int:
        hits = leading(block in self._held for block in request.blocks)
        for block in reversed(request.blocks):
            self._held[block] = None
            self._held.move_to_end(block)
        while len(self._held) > self._capacity:
            self._held.popitem(last=False)
        return hits


class Optimum:
    """Behind the same pool, RAM evicts what is needed last. It needs the future, so is a bound."""

    def __init__(self, pool: int, ram: int, trace: Trace) -> None:
        self._pool_blocks, self._ram_blocks, self._pool = pool, ram, OrderedDict[int, int]()
        self._uses: dict[int, deque[int]] = defaultdict(deque)
        self._held: dict[int, float] = {}
        self._furthest: list[tuple[float, int, int]] = []
        for turn, request in enumerate(trace):
            for block in request.blocks:
                self._uses[block].append(turn)

    def serve(self, request: Request) -> int:
        hits = leading(block in self._held or block in self._pool for block in request.blocks)
        for depth, block in reversed(list(enumerate(request.blocks))):
            self._uses[block].popleft()
            self._held.pop(block, None)
            self._pool[block] = depth
            self._pool.move_to_end(block)
        while len(self._pool) > self._pool_blocks:
            block, depth = self._pool.popitem(last=False)
            self._held[block] = uses[0] if (uses := self._uses[block]) else math.inf
            heapq.heappush(self._furthest, (-self._held[block], -depth, block))
        while len(self._held) > self._ram_blocks:
            turn, _, block = heapq.heappop(self._furthest)
            if self._held.get(block) == -turn:
                del self._held[block]
        return hits


def hit_rate(policy: Policy, trace: Trace) -> float:
    return sum(map(policy.serve, trace)) / sum(len(request.blocks) for request in trace)


def replay(trace: Trace, pool: int, ram: int, block_tokens: int) -> Counter[str]:
    """The blocks that each tier served."""
    with contextlib.closing(Replay(pool, ram, block_tokens)) as pendra:
        hit_rate(pendra, trace)
        return pendra.hits


def read_trace(path: Path, block_tokens: int) -> list[Request]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8-sig") as file:
        rows = [json.loads(line) for line in file if line.strip()]
    return [
        Request(
            row.get("timestamp", 1000 * number) / 1000,
            row["hash_ids"],
            row.get("input_length", len(row["hash_ids"]) * block_tokens),
            row.get("output_length", 0),
        )
        for number, row in enumerate(rows)
    ]


def _ram_row(trace: Trace, pool: int, ram: int, block_tokens: int) -> list[str]:
    """Behind an LRU pool, a mirror is one LRU of the larger size, and spilling one of their sum."""
    rates = [hit_rate(Lru(size), trace) for size in (pool, max(pool, ram), pool + ram)]
    blocks = sum(len(request.blocks) for request in trace)
    rates.append(replay(trace, pool, ram, block_tokens).total() / blocks)
    rates.append(hit_rate(Optimum(pool, ram, trace), trace))
    return [f"{pool:,}", f"{ram:,}", *(f"{rate:.1%}" for rate in rates)]


def _disk_rows(trace: Trace, pool: int, ram: int, block_tokens: int) -> list[list[str]]:
    """All that may be written is a fifth of what is computed with no disk."""
    blocks, rows = sum(len(request.blocks) for request in trace), []
    budget = (blocks - replay(trace, pool, ram, block_tokens).total()) / 5
    for days in (1 / 24, 9):
        stretch = days * DAY / max(trace[-1].seconds - trace[0].seconds, 1)
        slowed = [request._replace(seconds=request.seconds * stretch) for request in trace]
        sizes = pool, ram, block_tokens, budget / (1 + days)
        row = [f"{pool:,}", f"{ram:,}", f"{days:.2g}"]
        arrival, ours = (Replay(*sizes, paced=paced) for paced in (False, True))
        for each in (arrival, ours):
            with contextlib.closing(each):
                hit_rate(each, slowed)
        for theirs, own in (
            (arrival.saved_hits, ours.saved_hits),
            (arrival.hits["DISK"], ours.hits["DISK"]),
        ):
            row.append(f"{own:,} / {theirs:,} = {own / max(theirs, 1):.2f}")
        rows.append(row)
    return rows


def _sizes(text: str) -> tuple[int, int]:
    pool, ram = map(int, text.split(":"))
    return pool, ram


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    sizes = [(2700, 2700), (2700, 6100)]
    parser.add_argument("--sizes", type=_sizes, nargs="+", default=sizes, metavar="POOL:RAM")
    parser.add_argument("--block-tokens", type=measure.positive, default=512)
    parser.add_argument("--disk", action="store_true", help="disk hits, on a small write budget")
    parser.add_argument(
        "--advise",
        type=int,
        nargs="?",
        const=0,
        metavar="DISK",
        help="what `advise` predicts / a replay, at other sizes of RAM, or of DISK blocks of disk",
    )
    options = parser.parse_args()
    trace, tokens = read_trace(options.trace, options.block_tokens), options.block_tokens
    if options.advise is not None:
        rows = [advice.row(trace, *sizes, options.advise, tokens) for sizes in options.sizes]
        measure.print_table(advice.HEADING, *rows)
    elif options.disk:
        rows = [row for sizes in options.sizes for row in _disk_rows(trace, *sizes, tokens)]
        measure.print_table(
            ["pool", "RAM", "days", "on the disk: ours / by arrival", "only there"], *rows
        )
    else:
        heading = ["pool", "RAM", "pool alone", "mirror, LRU", "spill, LRU", "Pendra", "optimum"]
        measure.print_table(heading, *(_ram_row(trace, *sizes, tokens) for sizes in options.sizes))


if __name__ == "__main__":
    main()
