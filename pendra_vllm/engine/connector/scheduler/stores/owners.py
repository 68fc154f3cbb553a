"""Records who vouches for each block of the pool, and which have yet to be spilt.

The scheduler's thread owns it. A block without a record is never stored from here.
"""

import bisect
import secrets
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from .....rules.privacy import Reach


def new_tag() -> int:
    return secrets.randbits(62)


@dataclass(eq=False, slots=True)
class Owner:
    """What outlives a request. Its keys name its weights and its adapter."""

    _reach: Reach
    salt: bytes
    may_spill: bool = True  # Not if it limits its own stores.
    tag: int = field(default_factory=new_tag)  # Names it to the keeper.
    awaits_spill: bool = False  # RAM was full, so some of its blocks are only in the pool.
    has_ended: bool = False  # And the keeper has been told.

    @property
    def reach(self) -> Reach:
        return self._reach

    def restrict(self, reach: Reach) -> None:
        self._reach = min(self._reach, reach)


class PoolBlock(NamedTuple):
    end: int  # In tokens.
    key: bytes
    id: int
    owner: Owner


class Owners:
    def __init__(self) -> None:
        self.group_tokens: Mapping[int, int] = {}  # The block size of each group that spills.
        self.taken = 0  # Blocks that the pool has handed out.
        self._pool: BlockPool | None = None
        self._owners: list[Owner | None] = []
        self._is_due = bytearray()  # By block: it hasn't been spilt since its last use.
        self._evicted: list[PoolBlock] = []
        self._cached: list[tuple[Owner, Sequence[KVCacheBlock]]] = []  # Since the last step.
        self._hash_tokens = 1

    def bind(self, pool: BlockPool, group_tokens: Mapping[int, int]) -> None:
        if pool.enable_caching and group_tokens:
            self._pool, self.group_tokens = pool, group_tokens
            self._hash_tokens = pool.hash_block_size
            self.forget()

    def forget(self, salt: bytes | None = None) -> None:
        """Call as the pool loses one tenant's blocks. With no salt, it forgets every block."""
        self._evicted = [x for x in self._evicted if salt not in (None, x.owner.salt)]
        if salt is None and self._pool:
            self._owners = [None] * len(self._pool.blocks)
            self.skip_all()

    def skip_all(self) -> None:
        """Until they are used again."""
        self._is_due, self._evicted = bytearray(len(self._owners)), []

    def cached(self, owner: Owner | None, group: int, blocks: Sequence[KVCacheBlock]) -> None:
        if blocks and owner and owner.reach and owner.may_spill and group in self.group_tokens:
            self._cached.append((owner, blocks))
            for block in blocks:
                self._owners[block.block_id], self._is_due[block.block_id] = owner, True

    def step_scheduled(self, preempted: Container[Owner]) -> None:
        """vLLM leaves a request's blocks cached, though not computed, if it takes it off a step."""
        for owner, blocks in self._cached:
            for block in blocks if owner in preempted else ():
                if self._owners[block.block_id] is owner:
                    self._owners[block.block_id] = None
        self._cached.clear()

    def finished(self, owner: Owner, block_ids: Sequence[Iterable[int]]) -> None:
        """It has the same tokens as whoever computed them, so it may stand in for that one."""
        owners, is_due = self._owners, self._is_due
        if block_ids and owner.reach and owner.may_spill:
            for id in (id for group in self.group_tokens for id in block_ids[group]):
                if (earlier := owners[id]) and earlier.reach:
                    owners[id], is_due[id] = owner, True

    def reused(self, blocks: Sequence[KVCacheBlock]) -> None:
        """Call as they leave the free queue, while they still have their hashes."""
        if owners := self._owners:
            self.taken += len(blocks)
            self._evicted += self.take(blocks)
            for block in blocks:
                owners[block.block_id] = None

    def take_evicted(self) -> list[PoolBlock]:
        evicted, self._evicted = self._evicted, []
        return evicted

    def take(self, blocks: Iterable[KVCacheBlock], in_step: bool = True) -> list[PoolBlock]:
        """Those of them that are yet to be spilt. Each comes once, until it is used again."""
        is_due = self._is_due
        taken = list(self._vouched((x for x in blocks if is_due[x.block_id]), in_step))
        for block in taken:
            is_due[block.id] = False
        return taken

    def find(self, keys: Iterable[bytes]) -> list[PoolBlock]:
        return list(self._vouched(filter(None, self._blocks_of(keys)), in_step=True))

    def _vouched(self, blocks: Iterable[KVCacheBlock], in_step: bool) -> Iterator[PoolBlock]:
        """`in_step`: a step is being scheduled, and has yet to compute some that are cached."""
        for block in blocks if (pool := self._pool) else ():
            owner, key = self._owners[block.block_id], block.block_hash
            is_whole = pool and not (in_step and pool.is_block_unmaterialized(block))
            if owner and owner.reach and key and is_whole:
                yield PoolBlock(block.block_hash_num_tokens or 0, key, block.block_id, owner)

    def _blocks_of(self, keys: Iterable[Any]) -> Iterator[KVCacheBlock | None]:
        """The pool's keys are the same as the connector's: a block hash, and then its group.

        A hybrid also files a block under the key of its first part, which doesn't name the rest.
        """
        for key in keys:
            block = self._pool and self._pool.cached_block_hash_to_block.get_one_block(key)
            yield block if block and block.block_hash == key else None

    def will_spill(self, keys: Iterable[bytes]) -> bytes:
        """A flag for each."""
        owners, is_due = self._owners, self._is_due
        ids = (block.block_id if block else 0 for block in self._blocks_of(keys))
        return bytes(bool(id and is_due[id] and owners[id]) for id in ids)

    def held_tokens(self, request: Request) -> int:
        """How much of its opening the pool has in one group, whatever the others lack."""
        for group, size in self.group_tokens.items():
            step, suffix = size // self._hash_tokens, group.to_bytes(4)

            def is_absent(at: int, suffix: bytes = suffix) -> bool:
                return not any(self._blocks_of([request.block_hashes[at] + suffix]))

            places = range(step - 1, len(request.block_hashes), step)
            return size * bisect.bisect_left(places, True, key=is_absent)
        return 0
