"""Answers the operator's questions, and an engine's about its misses. The keeper's loop owns it."""

import itertools
from collections import deque
from functools import partial

from ...ipc import protocol as p
from ..cache.cache import Cache
from ..cache.peer import Peer
from ..governor import Governor
from .inventory import Inventories


class Inquiries:
    def __init__(self, cache: Cache, governor: Governor) -> None:
        self.inventories = Inventories(cache, governor.folders)
        self._cache, self._governor = cache, governor
        self._served: deque[p.Served] = deque(maxlen=p.REMEMBERED_REQUESTS)

    def handle(self, peer: Peer, id: int, message: p.Inquiry) -> None:
        cache = self._cache
        match message:
            case p.WhyMissed():
                peer.reply(id, cache.misses.why(peer, message, cache.admission.ttl))
            case p.NoteServed():
                for request in message.requests:
                    request.model = peer.model
                self._served += message.requests
            case p.GetServed():
                found = (x for x in reversed(self._served) if message.part_of_id in x.id)
                most = min(message.most, p.REMEMBERED_REQUESTS)
                peer.reply(id, p.NoteServed(list(itertools.islice(found, most))))
            case p.GetInventory():
                self.inventories.take(message, partial(peer.reply, id))
            case p.GetAdvice():
                peer.reply(id, cache.shadows.advice(self._governor.spare))
