"""Publishes the tiers' blocks as KV events, from the scheduler's thread and the session's."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace
from vllm import envs
from vllm.distributed import kv_events as kv
from vllm.v1.core.kv_cache_utils import ExternalBlockHash

from ...ipc import protocol as p
from ...ipc.connection import Connection, KeeperError
from .pool_events import ID_BYTES, Filtered, PrivacyFilter, id_of

PLACES: dict[int, dict[str, Any]] = {
    p.Tier.RAM: {"medium": kv.MEDIUM_CPU},
    p.Tier.DISK: {"medium": kv.MEDIUM_STORAGE},
    p.Tier.SHARED: {"medium": kv.MEDIUM_STORAGE, "locality": "REMOTE"},
}
MAX_DESCRIBED_TOKENS = 2**19
BLOCKS_AT_ONCE = 256
GROUP_BYTES = 4


class _Held(NamedTuple):
    tiers: int  # A bit for each.
    block_hash: ExternalBlockHash | None  # Once it has been announced.
    described: bool  # With its tokens, which the tiers don't keep.


_ABSENT = _Held(0, None, False)


def _one_block(event: kv.BlockStored, at: int) -> kv.BlockStored:
    return replace(
        event,
        block_hashes=[event.block_hashes[at]],
        parent_block_hash=event.block_hashes[at - 1] if at else event.parent_block_hash,
        token_ids=event.token_ids[at * event.block_size : (at + 1) * event.block_size],
        extra_keys=event.extra_keys and [event.extra_keys[at]],
        lookahead_token_ids=event.lookahead_token_ids and [event.lookahead_token_ids[at]],
        session_id=None,
    )


class Events:
    def __init__(self, publish: Callable[[kv.KVEventBatch], object]) -> None:
        self._filter = PrivacyFilter()
        self._publish = publish
        self._lock = threading.Lock()  # The scheduler's events and ours leave in one order.
        self._held: dict[bytes, _Held] = {}  # By id and group.
        self._descriptions: OrderedDict[bytes, tuple[kv.BlockStored, int]] = OrderedDict()
        self._afresh = True
        self._repeats = False  # Whether copies that haven't moved are announced again too.
        self._has_served = self._has_new_weights = False

    def _send(self, events: Iterable[kv.KVCacheEvent]) -> None:
        if batch := list(events):
            self._publish(kv.KVEventBatch(time.time(), batch))  # type: ignore[arg-type]

    def admit(self, state: Filtered) -> None:
        if not self._has_served:  # A router that subscribed once we were up has heard nothing yet.
            self._has_served = self._repeats = self._afresh = True
        self._filter.admit(state)

    def forget_weights(self) -> None:
        """From now on, only copies that are made or used anew can hit."""
        with self._lock:
            self._descriptions.clear()
            self._has_new_weights = self._repeats = self._afresh = True

    def from_pool(self, events: list[kv.KVCacheEvent]) -> None:
        """Call after each step, with events or not."""
        if passing := list(self._filter.apply(events)):
            with self._lock:
                self._send(found for event in passing for found in (event, *self._learn(event)))

    def _learn(self, event: kv.KVCacheEvent) -> Iterator[kv.KVCacheEvent]:
        if isinstance(event, kv.AllBlocksCleared):  # It names no tier, so subscribers drop ours.
            self._held, self._afresh = {}, True
        if not isinstance(event, kv.BlockStored):
            return
        if len(event.token_ids) != len(event.block_hashes) * event.block_size:
            return  # A window's blocks, with gaps between them.
        for at, block_hash in enumerate(event.block_hashes):
            name = id_of(block_hash) + (event.group_idx or 0).to_bytes(GROUP_BYTES)
            self._descriptions[name] = event, at
            self._descriptions.move_to_end(name)
            if (held := self._held.get(name)) and not held.described:
                yield from self._change(name, 0)
                yield from self._change(name, held.tiers)
        while len(self._descriptions) * event.block_size > MAX_DESCRIBED_TOKENS:
            self._descriptions.popitem(last=False)

    def follow(self, connection: Connection | None) -> None:
        """Call often, from a thread of our own."""
        more, repeats = True, False
        unconfirmed: set[bytes] = set()  # Announced before the keeper began afresh.
        while more:
            with self._lock:
                afresh, repeats = self._afresh, repeats or self._repeats
                self._afresh = self._repeats = False
            try:
                if connection is None:
                    raise KeeperError
                changes = connection.call(p.GetChanges(afresh), p.Changes)
            except KeeperError:  # With no keeper, neither tier can be used.
                changes, self._afresh = p.Changes(True, [], b"", False), True
            more = changes.more
            if changes.afresh:
                with self._lock:
                    unconfirmed = set(self._held)
            names = [key[-ID_BYTES - GROUP_BYTES :] for key in changes.keys]
            self._announce(zip(names, changes.tiers, strict=True), repeats)
            unconfirmed.difference_update(names)
        self._announce(((name, 0) for name in unconfirmed), repeats=False)

    def _announce(self, places: Iterator[tuple[bytes, int]], repeats: bool) -> None:
        """A few at a time, since the scheduler waits for the lock."""
        while some := list(itertools.islice(places, BLOCKS_AT_ONCE)):
            steps = ((name, to) for name, tiers in some for to in (0, tiers)[not repeats :])
            with self._lock:
                self._send(event for step in steps for event in self._change(*step))
            time.sleep(0.001)

    def _change(self, name: bytes, tiers: int) -> Iterator[kv.KVCacheEvent]:
        before, group = self._held.pop(name, _ABSENT), int.from_bytes(name[ID_BYTES:])
        block_hash, stored = before.block_hash, None
        if description := self._descriptions.get(name):
            stored = _one_block(*description)
            block_hash = stored.block_hashes[0]
        elif self._has_new_weights and not before.tiers:
            return
        elif envs.VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES:  # Our keys don't hold a whole hash.
            block_hash = int.from_bytes(name[:ID_BYTES])
        if tiers:
            described = before.described if tiers & before.tiers else stored is not None
            self._held[name] = _Held(tiers, block_hash, described)
        for tier, place in PLACES.items():
            if before.tiers & ~tiers & tier and before.block_hash is not None:
                yield kv.BlockRemoved([before.block_hash], group_idx=group, **place)
            elif tiers & ~before.tiers & tier and block_hash is not None:
                bare = kv.BlockStored([block_hash], None, [], 0, None, None, None, group_idx=group)
                yield replace(stored or bare, **place)
