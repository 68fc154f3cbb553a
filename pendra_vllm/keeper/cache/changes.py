"""Tells an engine which tiers hold each public block, for KV events. The keeper's loop owns it."""

import itertools
from dataclasses import dataclass, field

from ...ipc.protocol import Changes, Tier
from ...rules.privacy import Reach
from ...tiers.keymap import PARTS
from ...tiers.ram.pool import NamespacePool
from .cache import Cache
from .peer import Peer

KEYS_AT_ONCE = 4096


@dataclass
class _Follower:
    view: tuple[bool, bool]  # Which tiers it can use.
    unlisted: int  # How many parts of the indexes it has yet to be told of.
    changed: dict[bytes, None] = field(default_factory=dict)


class Followers:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._followers: dict[Peer, _Follower] = {}

    def forget(self, peer: Peer) -> None:
        if self._followers.pop(peer, None):
            self._cache.stats.journal.unfollow(peer)

    def changes(self, peer: Peer, pool: NamespacePool, afresh: bool) -> Changes:
        cache, namespace = self._cache, pool.layout.namespace
        store, journal = cache.store, cache.stats.journal
        uses_ram, may_use_store = cache.uses_ram(peer), peer.policy.reach is Reach.ANY
        follower, view = self._followers.get(peer), (uses_ram, may_use_store)
        if afresh or follower is None or follower.view != view or not journal.follows(peer):
            afresh = True
            follower = self._followers[peer] = _Follower(view, PARTS)
            journal.follow(peer, namespace, follower.changed)
        while follower.unlisted and len(follower.changed) < KEYS_AT_ONCE:
            follower.unlisted -= 1
            held = pool.blocks.parts[follower.unlisted] if uses_ram else {}
            stores = (store, cache.shared) if may_use_store else ()
            saved_keys = (key for x in stores for key in x.keys(namespace, follower.unlisted))
            follower.changed |= dict.fromkeys([*saved_keys, *held])
        keys, tiers = list(itertools.islice(follower.changed, KEYS_AT_ONCE)), bytearray()
        found = (each.contains(namespace, keys) for each in (store, cache.shared))
        for key, saved, shared in zip(keys, *found, strict=True):
            del follower.changed[key]
            block = pool.blocks.get(key) if uses_ram else None
            in_ram = block is not None and not block.missing and block.reach > Reach.PRIVATE
            tiers.append(
                Tier.RAM * in_ram
                | (Tier.DISK * bool(saved) | Tier.SHARED * bool(shared)) * may_use_store
            )
        return Changes(afresh, keys, bytes(tiers), bool(follower.changed or follower.unlisted))
