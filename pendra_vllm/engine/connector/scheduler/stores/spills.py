"""Stores blocks that no request offers: before the pool reuses them, or as it ends.

The scheduler's thread owns it. It only reads the pool, so it never changes what that keeps.
"""

import functools
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from vllm.v1.core.block_pool import BlockPool

from .....ipc import protocol as p
from .....ipc.connection import Answer, Connection, KeeperError
from .....ipc.protocol import Cause
from .....rules.keys import block_keys_of
from .....rules.privacy import Reach
from ..block_keys import BlockKeys
from .batches import Batches, Offer
from .owners import Owner, Owners, PoolBlock
from .storing import Storing

# So much of the free queue's head is spilt ahead. It is then in both places, which wastes room.
WINDOW_SHARE, WINDOW_BLOCKS = 1 / 32, 2048
FLUSH_BLOCKS = 2048  # Between two looks at the clock.
ORDER_SECONDS = 1.0
K = TypeVar("K", bound=bytes)


class Spills:
    def __init__(self, batches: Batches, block_keys: BlockKeys) -> None:
        self.owners, self.storing = Owners(), Storing()
        self.ram_blocks, self.room = 0, p.MAX_KEYS  # By the keeper's latest answer.
        self._batches, self._block_keys = batches, block_keys
        self._pool: BlockPool | None = None
        self._window = self._clear_until = 0
        self._overwritten: set[int] = set()
        self._connection: Connection | None = None
        self._wanted: deque[tuple[Answer, Owner, Sequence[bytes]]] = deque()  # For the disk.

    def bind(self, pool: BlockPool, groups: Iterable[int]) -> None:
        self.owners.bind(pool, {group: self._block_keys.block_tokens[group] for group in groups})
        if self.owners.group_tokens:
            self._pool, self._window = (
                pool,
                min(int(WINDOW_SHARE * len(pool.blocks)) + 1, WINDOW_BLOCKS),
            )

    @property
    def has_work(self) -> bool:
        return bool(self._wanted and self._connection and not self._connection.stalled)

    def to_store_now(self, owner: Owner, keys: Iterable[K]) -> Iterable[K]:
        """Once RAM is full, only those that no spill will bring."""
        if self.room > 0 or not owner.may_spill:
            return keys
        owner.awaits_spill = True
        return (key for key in keys if int.from_bytes(key[-4:]) not in self.owners.group_tokens)

    def note_answer(self, owner: Owner, found: p.Found) -> None:
        self.ram_blocks, self.room = found.ram_blocks, found.room
        owner.awaits_spill |= found.room <= 0

    def took_room(self, blocks: int) -> None:
        self.room -= blocks

    def request_ended(
        self, connection: Connection, owner: Owner, keys: Sequence[bytes], message: p.RequestEnded
    ) -> None:
        owner.has_ended, message.pooled = True, self.owners.will_spill(keys)
        if owner.awaits_spill and message.reach is Reach.ANY and not connection.stalled:
            self._wanted.append((connection.request(message)[1], owner, keys))
        else:
            connection.notify(message)

    def store_for(self, owner: Owner, keys: Iterable[bytes]) -> bytes | None:
        """Those that the pool has but can't serve by itself. Returns the last."""
        blocks = self.owners.find(key for key in keys if key not in self.storing)
        self._offer(owner, blocks, Cause.IN_USE)
        return blocks[-1].key if blocks else None

    def offer_evicted(self, connection: Connection | None) -> None:
        """Those that a step reuses before their turn came. They are fenced, and copied first."""
        is_usable, blocks = self._follow(connection), self.owners.take_evicted()
        if blocks and is_usable and self.ram_blocks:
            self._overwritten.update(block.id for block in blocks)
            self._spill(blocks)

    def gather(self, connection: Connection | None, written: set[int]) -> None:
        """Call once a step is scheduled. It adds what that step overwrites to `written`."""
        self.offer_evicted(connection)
        written |= self._overwritten
        self._overwritten.clear()
        if connection and self.ram_blocks:
            self._spill(self._ahead())
        while self._wanted and self._wanted[0][0].done():
            answer, owner, keys = self._wanted.popleft()
            if connection and isinstance(wanted := answer.result(), p.Wanted):
                absent = (keys[at] for at in wanted.places if keys[at] not in self.storing)
                self._offer(owner, self.owners.find(absent), Cause.WRITE)

    def _spill(self, blocks: list[PoolBlock]) -> None:
        for owner, own in _by_owner(blocks).items():
            self._offer(owner, own, Cause.SPILL if owner.has_ended else Cause.IN_USE)

    def _follow(self, connection: Connection | None) -> bool:
        """What an earlier keeper knew of may have been erased with it."""
        if connection is not self._connection:
            self._connection = connection
            self.owners.skip_all()
        return connection is not None

    def _ahead(self) -> list[PoolBlock]:
        if self._pool is None:
            return []
        free, clear = self._pool.get_num_free_blocks(), self._clear_until - self.owners.taken
        if clear >= min(free, self._window * 3 / 4):
            return []
        self._clear_until = self.owners.taken + min(free, self._window)
        head = self._pool.free_block_queue.iter_blocks_after(None)
        return self.owners.take(itertools.islice(head, self._window))

    def flush(
        self, connection: Connection | None, seconds: float, send: Callable[[float], None]
    ) -> None:
        """Saves what only the pool holds. `send` stores the open batch within so many seconds."""
        deadline = time.monotonic() + seconds
        if not self._follow(connection) or connection is None or connection.stalled:
            return
        blocks = self.owners.take(self._pool.blocks if self._pool else (), in_step=False)
        owned = list(_by_owner(blocks).items())
        try:
            ending = p.PoolEnding([owner.tag for owner, _ in owned])
            order = connection.call(ending, p.Order, ORDER_SECONDS).places
        except KeeperError:
            return
        count = 0
        for owner, own in map(owned.__getitem__, order):
            self._offer(owner, own, Cause.FLUSH if owner.has_ended else Cause.IN_USE)
            if (count := count + len(own)) >= FLUSH_BLOCKS:
                count = 0
                send(deadline - time.monotonic())
                if time.monotonic() >= deadline or connection.stalled:
                    return
        send(deadline - time.monotonic())

    def _offer(self, owner: Owner, blocks: list[PoolBlock], cause: Cause) -> None:
        if not (blocks and owner.reach):
            return
        blocks.sort(key=lambda block: block.end)
        keys, numbers = [block.key for block in blocks], self._block_keys.group_numbers
        position = self._block_keys.keys_before(blocks[0].end - 1)
        span = p.Span(block_keys_of(keys), owner.reach, owner.tag, position, owner.salt, cause)
        self.storing.began(keys, owner.reach)
        offer = Offer(span, functools.partial(self.storing.ended, keys))
        groups = [numbers[int.from_bytes(key[-4:])] for key in keys]
        self._batches.add(offer, groups, [block.id for block in blocks], is_urgent=True)


def _by_owner(blocks: Iterable[PoolBlock]) -> dict[Owner, list[PoolBlock]]:
    owned = defaultdict(list)
    for block in blocks:
        owned[block.owner].append(block)
    return owned
