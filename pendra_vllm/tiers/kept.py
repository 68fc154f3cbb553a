"""The keys that one tier keeps from eviction, held or not. The keeper's loop owns it."""

from collections import Counter
from collections.abc import Iterable

from ..rules.keys import SlotLayout

KEPT_SHARE = 0.25  # Of the tier.
OWN_SHARE = 0.5  # Of a tenant's cap, so that its other copies can still pass through.


class Kept:
    def __init__(self) -> None:
        self.keys: dict[str, Counter[bytes]] = {}  # By namespace: how many keep each.
        self.sizes: Counter[bytes] = Counter()  # By salt.
        self._size = 0

    def room(self, salt: bytes, limit: int, tenant_share: float) -> float:
        """In bytes. It is negative once the tier has shrunk too far."""
        own = limit * tenant_share * OWN_SHARE - self.sizes[salt]
        return min(limit * KEPT_SHARE - self._size, own)

    def add(self, layout: SlotLayout, salt: bytes, keys: Iterable[bytes], room: float) -> int:
        """Returns how many of the first keys it took."""
        counts, taken = self.keys.get(layout.namespace, Counter()), 0
        before, most = len(counts), len(counts) + max(room, 0) // layout.block_bytes
        for key in keys:
            if key not in counts and len(counts) >= most:
                break
            counts[key] += 1
            taken += 1
        self._settle(layout, salt, counts, before)
        return taken

    def remove(self, layout: SlotLayout, salt: bytes, keys: Iterable[bytes]) -> None:
        before = len(counts := self.keys.get(layout.namespace, Counter()))
        for key in keys:
            counts[key] -= 1
            if not counts[key]:
                del counts[key]
        self._settle(layout, salt, counts, before)

    def _settle(self, layout: SlotLayout, salt: bytes, counts: Counter[bytes], before: int) -> None:
        self._size += (change := (len(counts) - before) * layout.block_bytes)
        self.sizes[salt] += change
        self.keys[layout.namespace] = counts
        if not counts:
            del self.keys[layout.namespace]
        if not self.sizes[salt]:
            del self.sizes[salt]
