"""The real keeper's cache behind a modelled pool and a modelled disk.

Requests come one at a time, copies are instant, and the pool is LRU, tails first.
"""

import hashlib
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from pendra_vllm.ipc import protocol as p
from pendra_vllm.keeper.cache.cache import Cache
from pendra_vllm.keeper.cache.peer import Peer
from pendra_vllm.rules.budgets import WriteBudget
from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.rules.privacy import Policy, Reach
from pendra_vllm.rules.units import GIB, PAGE
from pendra_vllm.tiers.base import Extent, Outcome, Write
from pendra_vllm.tiers.context import Context, TierStats
from pendra_vllm.tiers.kept import Kept

LAYOUT = SlotLayout("trace", "trace", "trace", (PAGE,))


class Request(NamedTuple):
    seconds: float
    blocks: Sequence[int]
    prompt_tokens: int
    reply_tokens: int


def key_of(block: object) -> bytes:
    return hashlib.sha256(str(block).encode()).digest()[:24]


def leading(held: Iterable[object]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, held))


class Disk:
    """As much of a `Store` as a replay calls. It has a write budget, and may have a cap."""

    name, backlog_share, read_rate = "disk", 1.0, None

    def __init__(self, clock: Callable[[], float], daily_blocks: float, cap: int = 0) -> None:
        self.limit = (cap * PAGE or 2**60) if daily_blocks else 0
        self.kept = Kept()
        self.budget = WriteBudget(daily_blocks)
        self.saved: OrderedDict[bytes, Extent] = OrderedDict()
        self.ending: list[Write] = []
        self._clock = clock

    @property
    def write_share(self) -> float:
        return self.budget.share(self._clock()) if self.limit else 1

    def contains(self, _: str, keys: Sequence[bytes], readable: bool = False) -> list[Any]:
        return list(map(self.saved.get, keys))

    def touch(self, _: str, keys: Sequence[bytes]) -> None:
        for key in filter(self.saved.__contains__, reversed(keys)):
            self.saved.move_to_end(key)

    def write(self, write: Write, urgent: bool) -> tuple[int, str]:
        extent = write.extent()
        keys = extent.keys[: int(min(self.budget.allowance(self._clock()), len(extent.keys)))]
        self.budget.spend(len(keys))
        self.saved |= dict.fromkeys(keys, extent)
        while len(self.saved) * PAGE > self.limit:
            self.saved.popitem(last=False)
        self.ending += [write] * bool(keys)
        return len(keys), "write_budget"


class Replay:
    """It sends the keeper what an engine would. No page of a segment is ever touched."""

    def __init__(
        self,
        pool: int,
        ram: int,
        block_tokens: int,
        daily_blocks: float = 0,
        paced: bool = True,
        cap: int = 0,
    ) -> None:
        self.hits: Counter[str] = Counter()
        self.saved_hits = 0  # What the disk would have served by itself.
        self.now, self._block_tokens, self._pool_blocks = 0.0, block_tokens, pool
        self._pool: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # A tag, and a position.
        self._jobs: list[Callable[[None], object]] = []
        self._reply: Any = None
        self._ids = itertools.count(1)
        self.disk = (Disk if paced else UnpacedDisk)(lambda: self.now, daily_blocks, cap)
        self.cache = Cache(Context(lambda: self.now, lambda: 0, self, TierStats()), self.disk)
        self.cache.ram.limit, self.cache.ram.buffer = ram * PAGE, 0 if ram else GIB
        self.pool = self.cache.ram.pool_for(LAYOUT)
        self._peer = Peer(self._receive, None, Policy("memory+nvme", Reach.ANY), self.pool, 0)
        tiers = {"gpu": p.TierStatus(limit_bytes=pool * PAGE)}
        self._peer.report = p.Report(0, tiers, "standard", None, None, p.Footprint())

    def run(self, lane: str, work: object, then: Callable[[None], object]) -> None:
        self._jobs.append(then)

    def _receive(self, id: int, message: p.Message, fd: int | None) -> None:
        self._reply = message

    def _settle(self) -> None:
        self.cache.advance(is_stopping=True)  # Which hurries the writes.
        while self._jobs or self.disk.ending:
            while self._jobs:
                self._jobs.pop()(None)
            while self.disk.ending:
                (write := self.disk.ending.pop()).end(Outcome.DONE)
                write.release()
            self.cache.advance(is_stopping=True)

    def _store(self, keys: list[bytes], tag: int, position: int, cause: p.Cause) -> None:
        step = max(self.cache.ram.capacity // PAGE // 16, 1)
        for start in range(0, len(keys), step):
            span = p.Span(keys[start : start + step], Reach.ANY, tag, position + start, b"", cause)
            self.cache.leases.request(self._peer, id := next(self._ids), p.Reserve([span]))
            self._settle()
            self.cache.leases.release(self._peer, id, filled=True)
            self._settle()

    def serve(self, request: Request) -> int:
        """Returns how many of its first blocks hit."""
        cache, pool, tag = self.cache, self._pool, next(self._ids)
        keys, self.now = list(map(key_of, request.blocks)), max(request.seconds, self.now + 1e-6)
        cache.lookup(self._peer, tag, self.pool, p.Lookup(keys, Reach.ANY, tag))
        found = self._reply
        places = [
            "pool" if key in pool else tier for key, tier in zip(keys, found.tiers, strict=True)
        ]
        hits = leading(places)
        self.saved_hits += leading(map(self.disk.saved.get, keys))
        self.hits.update(x if x == "pool" else p.Tier(x).name for x in places[:hits])
        self._store(keys[hits:][: max(found.room, 0)], tag, hits, p.Cause.IN_USE)
        for position in reversed(range(len(keys))):
            pool[keys[position]] = tag, position
            pool.move_to_end(keys[position])
        ended = p.RequestEnded(keys, Reach.ANY, tag, hits, True, b"\1" * len(keys))
        # A last block that the prompt doesn't fill is the one that the reply goes on in.
        ended.prompt_keys = request.prompt_tokens // self._block_tokens
        ended.tokens, ended.reply_tokens = len(keys) * self._block_tokens, request.reply_tokens
        if places := cache.request_ended(self._peer, self.pool, ended):
            self._store([keys[place] for place in places], tag, places[0], p.Cause.WRITE)
        self._settle()
        evicted = [pool.popitem(last=False) for _ in range(len(pool) - self._pool_blocks)]
        for owner, group in itertools.groupby(evicted, lambda each: each[1][0]):
            own = list(group)[::-1]
            self._store([key for key, _ in own], owner, own[0][1][1], p.Cause.SPILL)
        return hits

    def close(self) -> None:
        for segment in self.pool.owners:
            segment.close()


class UnpacedDisk(Disk):
    """It takes writes in order of arrival, for as long as the budget lasts."""

    write_share = 1
