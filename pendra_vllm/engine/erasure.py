"""An engine's part in erasure: its requests in flight, its pool, and its namespace's copies."""

import os
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from functools import partial
from typing import Any

from vllm.v1.core.block_pool import BlockPool

from ..keeper import protocol as p
from ..keeper.client import KeeperClient
from ..keeper.link import Answer, Link
from ..rules.keys import salt_digest
from .batches import Batches
from .requests import Requests
from .wraps import wrap

RESET_SECONDS = 2.0  # All that the engine core waits for the keeper.
_erasers: "weakref.WeakKeyDictionary[BlockPool, PoolEraser]" = weakref.WeakKeyDictionary()


class PoolEraser:
    """Obeys `pendra-vllm clear`.

    The link's thread answers at once, since the scheduler's may be in a long step, or idle in a
    caller's process. That one empties the pool before any request can look there again.
    """

    def __init__(self, requests: Requests, engine_id: str, model_names: str) -> None:
        self._requests, self._engine_id, self._model_names = requests, engine_id, model_names
        self.due: deque[bytes | None] = deque()  # Salts, or None for all.
        self._salts: dict[int, bytes] = {}  # Of the pool's blocks that have one.
        self._lock = threading.Lock()

    def receive(self, link: Link, order: p.Erase) -> None:
        request, result = order.request, p.Cleared(0, 0, engines=[self._engine_id])
        if request.matches_names(self._model_names):
            result.chains = self.erase(request.salt)
            name = self._model_names.partition("\n")[0]
            result.pools = [f"{name} (pid {os.getpid()})"]
        link.tell(p.Erased(order.order, result))

    def erase(self, salt: bytes | None) -> list[int]:
        """From any thread. Returns the chains of the requests that must store no more."""
        with self._lock:
            doomed = [t for t in list(self._requests.by_id.values()) if salt in (None, t.salt)]
            for tracked in doomed:
                tracked.spoiled = True
            self.due.append(salt)
        return [tracked.chain for tracked in doomed]

    def apply(self, pool: BlockPool, batches: Batches) -> None:
        """On the scheduler's thread."""
        with self._lock:
            salts, self.due = set(self.due), deque()
        if salts:
            batches.drop_unsent({t.chain for t in self._requests.by_id.values() if t.spoiled})
            owned = (id for id, salt in self._salts.items() if salt in salts)
            pool.evict_blocks(set(range(len(pool.blocks)) if None in salts else owned))

    def _cache(self, request: Any, blocks: list[Any], cache: Callable[[], Any]) -> Any:
        tracked, hashes = self._requests.by_id.get(request.request_id), request.block_hashes
        salt = tracked.salt if tracked else salt_digest(request.cache_salt)
        if salt or self._salts:
            self._salts.update((block.block_id, salt) for block in blocks)
        if tracked and tracked.spoiled:  # Under hashes that no request will have.
            shuffled = bytes(secrets.SystemRandom().sample(range(256), 256))
            request.block_hashes = [block_hash.translate(shuffled) for block_hash in hashes]
        try:
            return cache()
        finally:
            request.block_hashes = hashes

    def watch(self, pool: BlockPool) -> None:
        """The pool keeps only hashes, so note whose each block is as it is cached."""
        _erasers[pool] = self

        @wrap(BlockPool, "cache_full_blocks")
        def cache_full(
            original: Any,
            pool: BlockPool,
            request: Any,
            blocks: list[Any],
            num_cached_blocks: int,
            num_full_blocks: int,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            span = num_cached_blocks, num_full_blocks
            cache = partial(original, pool, request, blocks, *span, *args, **kwargs)
            eraser = _erasers.get(pool)
            return eraser._cache(request, blocks[slice(*span)], cache) if eraser else cache()

        @wrap(BlockPool, "cache_partial_block")
        def cache_partial(
            original: Any, pool: BlockPool, request: Any, block: Any, *args: Any, **kwargs: Any
        ) -> Any:
            cache = partial(original, pool, request, block, *args, **kwargs)
            eraser = _erasers.get(pool)
            return eraser._cache(request, [block], cache) if eraser else cache()

        @wrap(BlockPool, "move_block_hashes")
        def move(original: Any, pool: BlockPool, source: Any, target: Any) -> Any:
            if (eraser := _erasers.get(pool)) and eraser._salts:
                eraser._salts[target.block_id] = eraser._salts.get(source.block_id, b"")
            return original(pool, source, target)


class NamespaceReset:
    """Has the keeper erase this engine's copies. Until it has, the engine must not use them."""

    def __init__(self, client: KeeperClient) -> None:
        self.namespace: str | None = None
        self._client = client
        self._asked = self._done = 0
        self._unless_shared = True
        self._chains: list[int] = []
        self._answer: Answer | None = None
        self._lock = threading.Lock()

    @property
    def is_due(self) -> bool:
        return self._done < self._asked

    def request(self, unless_shared: bool, chains: Iterable[int]) -> bool:
        """False if the keeper is out of reach. It is then asked as soon as it is back."""
        with self._lock:
            self._unless_shared = unless_shared and (self._unless_shared or not self.is_due)
            self._chains = [*chains, *(self._chains if self.is_due else ())]
            self._asked, self._answer = self._asked + 1, None
        if answer := self.retry():
            wait([answer], RESET_SECONDS)
            self.retry()
        return not self.is_due or self.namespace is None or self._client.link is not None

    def retry(self) -> Answer | None:
        """From any thread."""
        with self._lock:
            if self._answer and self._answer.done():
                if isinstance(self._answer.result(), p.Cleared):
                    self._done = self._asked
                self._answer = None
            if self.is_due and not self._answer and self.namespace and (link := self._client.link):
                clear = p.Clear(self.namespace, unless_shared=self._unless_shared)
                clear.chains = self._chains
                self._answer = link.ask(clear)[1]
            return self._answer
