"""Tells an engine which tiers hold each public block, as that changes. It feeds KV events."""

import itertools
from dataclasses import dataclass

from ..tiers.shelf import Shelf
from .cache import Cache
from .peer import Peer
from .protocol import Changes, Tier

KEYS_AT_ONCE = 20_000


@dataclass
class _Follower:
    view: tuple[object, ...]  # What decides which tiers it can use.
    changed: dict[bytes, None]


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
        runs = disk.runs_of(namespace) if disk else {}
        copies = shelf.copies if (uses_ram := cache.uses_ram(peer)) else {}
        follower, view = self._followers.get(peer), (uses_ram, disk and disk.id)
        journal = cache.tally.journal
        if afresh or follower is None or follower.view != view or not journal.follows(peer):
            afresh = True
            follower = self._followers[peer] = _Follower(view, dict.fromkeys([*runs, *copies]))
            journal.follow(peer, namespace, follower.changed)
        keys, tiers = list(itertools.islice(follower.changed, KEYS_AT_ONCE)), bytearray()
        for key in keys:
            del follower.changed[key]
            in_ram = (
                (copy := copies.get(key)) and not copy.missing and (copy.public or copy.savable)
            )
            tiers.append(Tier.RAM * bool(in_ram) | Tier.DISK * (key in runs))
        return Changes(afresh, keys, bytes(tiers), bool(follower.changed), peer.policy.all_private)
