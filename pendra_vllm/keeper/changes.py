"""Tells an engine which tiers hold each public block, as that changes. It feeds KV events."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from ..tiers.keymap import PARTS, KeyMap
from ..tiers.shelf import Shelf
from .cache import Cache
from .peer import Peer
from .protocol import Changes, Tier

KEYS_AT_ONCE = 4096
_NOTHING = KeyMap[Any]()


@dataclass
class _Follower:
    view: tuple[object, ...]  # What decides which tiers it can use.
    unlisted: int  # How many parts of the indexes it has yet to be told of.
    changed: dict[bytes, None] = field(default_factory=dict)


class Followers:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._followers: dict[Peer, _Follower] = {}

    def forget(self, peer: Peer) -> None:
        if self._followers.pop(peer, None):
            self._cache.tally.journal.unfollow(peer)

    def changes(self, peer: Peer, shelf: Shelf, afresh: bool) -> Changes:
        cache, namespace = self._cache, shelf.layout.namespace
        disk = cache.disk_for(peer, private=False)
        runs = disk.runs_of(namespace) if disk else _NOTHING
        copies = shelf.copies if (uses_ram := cache.uses_ram(peer)) else _NOTHING
        follower, view = self._followers.get(peer), (uses_ram, disk and disk.id)
        journal = cache.tally.journal
        if afresh or follower is None or follower.view != view or not journal.follows(peer):
            afresh = True
            follower = self._followers[peer] = _Follower(view, PARTS)
            journal.follow(peer, namespace, follower.changed)
        while follower.unlisted and len(follower.changed) < KEYS_AT_ONCE:
            follower.unlisted -= 1
            for index in (runs, copies):
                follower.changed |= dict.fromkeys(index.parts[follower.unlisted])
        keys, tiers = list(itertools.islice(follower.changed, KEYS_AT_ONCE)), bytearray()
        for key in keys:
            del follower.changed[key]
            in_ram = (
                (copy := copies.get(key)) and not copy.missing and (copy.public or copy.savable)
            )
            tiers.append(Tier.RAM * bool(in_ram) | Tier.DISK * (key in runs))
        more = bool(follower.changed or follower.unlisted)
        return Changes(afresh, keys, bytes(tiers), more, peer.policy.all_private)
