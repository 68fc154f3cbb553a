"""Says why blocks aren't where a request could use them. The keeper's loop owns it."""

import math
from collections import deque
from collections.abc import Callable, Sequence

from ...ipc.protocol import Why, WhyMissed
from ...rules.keys import SlotLayout
from ...rules.privacy import Reach
from ...rules.reasons import Reason
from ...tiers.context import Context
from ...tiers.ram.tier import RamTier
from ...tiers.seen import ids_of
from ...tiers.stores import Stores
from ..cache.peer import Peer

REMEMBERED_ERASURES = 16
Matches = Callable[[SlotLayout, bytes], bool]


class Misses:
    def __init__(self, ram: RamTier, store: Stores, context: Context) -> None:
        self._ram, self._store = ram, store
        self._clock, self._seen = context.clock, context.stats.seen
        self._erasures: deque[tuple[float, Matches]] = deque(maxlen=REMEMBERED_ERASURES)

    def erased(self, matches: Matches) -> None:
        """It takes what only a pool had, too, which leaves no other trace here."""
        self._erasures.appendleft((self._clock(), matches))

    def why(self, peer: Peer, request: WhyMissed, ttl: float) -> Why:
        layout, count = peer.attached_pool.layout, len(request.groups[0])
        if peer.policy.mode == "off":
            return Why(bytes([Reason.UNAVAILABLE]) * count)
        reasons = [Reason.HELD] * count
        may_read, now = peer.reach(request.reach) is Reach.ANY, self._clock()
        erasures = (at for at, matches in self._erasures if matches(layout, request.salt))
        times = next(erasures, -math.inf), now - ttl
        for keys in request.groups:
            own = self._reasons(layout.namespace, keys[:count], may_read, *times)
            reasons[: len(own)] = (a or b for a, b in zip(reasons, own, strict=False))
        for namespace, keys in request.others.items():
            for place, is_held in enumerate(self._held(namespace, keys[:count])):
                if is_held and reasons[place] is Reason.NEW:
                    reasons[place] = Reason.INCOMPATIBLE
        return Why(bytes(reasons))

    def _in_ram(self, namespace: str, keys: Sequence[bytes]) -> list[bool]:
        pool = self._ram.pools.get(namespace)
        blocks = pool.blocks.get_all(keys) if pool else [None] * len(keys)
        return [bool(block and not (block.missing or block.is_ahead)) for block in blocks]

    def _held(self, namespace: str, keys: Sequence[bytes]) -> list[bool]:
        pairs = zip(
            self._in_ram(namespace, keys), self._store.contains(namespace, keys), strict=True
        )
        return [in_ram or bool(saved) for in_ram, saved in pairs]

    def _reasons(
        self, namespace: str, keys: list[bytes], may_read: bool, erased_at: float, expired_at: float
    ) -> list[Reason]:
        """From the last to the first: a key that has been forgotten goes with those after it."""
        ids, reasons, later = ids_of(namespace, keys), list[Reason](), Reason.NEW
        saved = self._store.contains(namespace, keys)
        held, serials = self._in_ram(namespace, keys), self._seen.serials(ids)
        if not (any(held) or any(saved) or max(serials, default=-1) >= 0):
            return [later] * len(keys)
        readable = self._store.contains(namespace, keys, readable=True) if any(saved) else saved
        places = held, saved, readable, ids, serials
        for in_ram, is_saved, is_readable, id, serial in reversed(list(zip(*places, strict=True))):
            if in_ram or is_saved:
                barred = Reason.PRIVATE if not may_read else Reason.LOAD_FAILED
                reasons.append(Reason.HELD if in_ram or (may_read and is_readable) else barred)
                later = Reason.EVICTED if later is Reason.NEW else later
                continue
            if serial >= 0:
                later = self._departure(id, serial, erased_at, expired_at)
            reasons.append(later)
        return reasons[::-1]

    def _departure(self, id: int, serial: int, erased_at: float, expired_at: float) -> Reason:
        """A cause that more room wouldn't have helped comes first."""
        if (use := self._ram.history.use_of(serial)) and use.used_at <= max(erased_at, expired_at):
            return Reason.CLEARED if use.used_at <= erased_at else Reason.EXPIRED
        return Reason(self._seen.reason(id)) or (Reason.NOT_SAVED if use else Reason.EVICTED)
