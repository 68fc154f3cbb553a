"""An engine's part in erasure. The scheduler's thread owns it, but for the calls that say so."""

import contextlib
import os
import secrets
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from ....host import steady_time
from ....ipc import protocol as p
from ....ipc.client import KeeperClient
from ....ipc.connection import Answer
from ....rules.keys import salt_digest
from ....rules.privacy import Reach
from .requests import Requests, RequestState
from .stores.batches import Batches
from .stores.owners import Owners

RESET_SECONDS = 2.0  # All that the engine core waits for the keeper.
REMEMBERED_ERASURES = 4096


class PoolEraser:
    """Obeys `pendra-vllm clear`: in vLLM's pool, and in the requests in flight."""

    def __init__(
        self, requests: Requests, batches: Batches, owners: Owners, engine_id: str, names: str
    ) -> None:
        self.pool: BlockPool | None = None
        self._requests, self._batches, self._owners = requests, batches, owners
        self._engine_id, self._model_names = engine_id, names
        self._due: deque[tuple[float, bytes | None]] = deque()  # When, and whose. None is all.
        self._past: deque[tuple[float, bytes | None]] = deque(maxlen=REMEMBERED_ERASURES)
        self._salts: dict[int, bytes] = {}  # Of the pool's blocks that have one.

    def answer(self, request: p.Clear) -> p.Cleared:
        """In the connection's thread, since the scheduler's may be in a long step, or idle."""
        result = p.Cleared(0, 0, engines=[self._engine_id])
        if request.matches_names(self._model_names):
            result.tags = self.erase(request.salt)
            result.pools = [f"{self._model_names.splitlines()[0]} (pid {os.getpid()})"]
        return result

    def erase(self, salt: bytes | None) -> list[int]:
        """From any thread. Returns the tags of the requests that must store no more."""
        self._due.append((steady_time(), salt))  # First: a request then meets one or the other.
        owners = [state.owner for state in list(self._requests.by_id.values())]
        return list({x.tag for x in owners if salt in (None, x.salt)} | self._batches.tags(salt))

    def admit(self, state: RequestState) -> None:
        """Call before a request can look in the pool. A beam search makes one for each step."""
        self.apply()
        for erased_at, salt in reversed(self._past):
            if erased_at < state.began_at:
                return
            if salt in (None, state.owner.salt):
                state.restrict(Reach.NOWHERE)

    def apply(self) -> None:
        while self._due and self.pool is not None:
            erased_at, salt = erasure = self._due.popleft()
            self._past.append(erasure)
            for state in self._requests.by_id.values():
                if salt in (None, state.owner.salt) and state.began_at <= erased_at:
                    state.restrict(Reach.NOWHERE)
            self._batches.drop_unsent(salt)
            self._owners.forget(salt)
            owned = (id for id, owner in self._salts.items() if owner == salt)
            self.pool.evict_blocks(set(range(len(self.pool.blocks)) if salt is None else owned))

    @contextlib.contextmanager
    def caching(self, request: Request, blocks: list[Any], group: int = -1) -> Iterator[None]:
        """Around the pool's caching of these blocks. Whole ones come with their group."""
        state, hashes = self._requests.by_id.get(request.request_id), request.block_hashes
        self._owners.cached(state.owner if state else None, group, blocks)
        salt = state.owner.salt if state else salt_digest(request.cache_salt)
        if salt or self._salts:
            self._salts.update((block.block_id, salt) for block in blocks)
        if state and state.reach is Reach.NOWHERE:  # Under hashes that no request will have.
            shuffled = bytes(secrets.SystemRandom().sample(range(256), 256))
            request.block_hashes = [type(x)(x.translate(shuffled)) for x in hashes]
        try:
            yield
        finally:
            request.block_hashes = hashes

    def moved(self, source: int, target: int) -> None:
        if self._salts:
            self._salts[target] = self._salts.get(source, b"")


class NamespaceReset:
    """Has the keeper erase this engine's copies. Until it has, the engine must not use them."""

    def __init__(self, client: KeeperClient) -> None:
        self.namespace: str | None = None
        self._client = client
        self._asked = self._done = 0
        self._unless_shared = True
        self._tags: list[int] = []
        self._answer: Answer | None = None
        self._lock = threading.Lock()

    @property
    def is_due(self) -> bool:
        return self._done < self._asked

    def request(self, unless_shared: bool, tags: Iterable[int]) -> bool:
        """False if the keeper is out of reach. It is then asked as soon as it is back."""
        with self._lock:
            self._unless_shared = unless_shared and (self._unless_shared or not self.is_due)
            self._tags = [*tags, *(self._tags if self.is_due else ())]
            self._asked, self._answer = self._asked + 1, None
        if answer := self.retry():
            wait([answer], RESET_SECONDS)
            self.retry()
        return not self.is_due or self.namespace is None or self._client.connection is not None

    def retry(self) -> Answer | None:
        """From any thread."""
        with self._lock:
            if self._answer and self._answer.done():
                if isinstance(self._answer.result(), p.Cleared):
                    self._done = self._asked
                self._answer = None
            connection = self._client.connection
            if self.is_due and not self._answer and self.namespace and connection:
                clear = p.Clear(self.namespace, unless_shared=self._unless_shared, tags=self._tags)
                clear.shared = not self._unless_shared  # Or its copies would come back from there.
                self._answer = connection.request(clear)[1]
            return self._answer
