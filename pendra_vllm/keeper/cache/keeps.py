"""Keeps prompts from eviction for a while, under a name each. The keeper's loop owns it.

Each tier passes over its kept keys. Memory pressure, the ttl and an erasure don't.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ...ipc import protocol as p
from ...rules.keys import SlotLayout
from ...rules.privacy import Reach
from ...tiers.base import Store
from ...tiers.context import SLICE, Context, Slices
from ...tiers.kept import Kept
from ...tiers.ram.tier import RamTier
from .write_behind import WriteBehind

MAX_KEEPS = 16_384
REVIEW_SECONDS = 0.5  # Between two, at least.


@dataclass(eq=False)
class _Keep:
    layout: SlotLayout
    salt: bytes
    until: float = -math.inf
    keys: dict[Kept, dict[bytes, None]] = field(default_factory=dict)  # By tier.


class Keeps:
    def __init__(
        self, ram: RamTier, store: Store, write_behind: WriteBehind, context: Context
    ) -> None:
        self.chores = Slices()
        self._ram, self._store, self._write_behind = ram, store, write_behind
        self._clock = context.clock
        self._keeps: dict[tuple[str, str], _Keep] = {}  # By namespace and name, oldest first.
        self._unsaving: list[tuple[str, list[bytes]]] = []  # Invalidated, but still being written.
        self._reviewed_at, self._next_end = -math.inf, math.inf
        self._limits: tuple[float, ...] = ()  # At the last review.

    def _room(self, tier: Kept, salt: bytes) -> float:
        limit = self._store.limit if tier is self._store.kept else self._ram.limit
        return tier.room(salt, limit, self._ram.tenant_share)

    def keep(self, layout: SlotLayout, request: p.Keep) -> p.Kept:
        """Under a name that is in use, it adds to that one, and never shortens it."""
        name = layout.namespace, request.name
        if name in self._keeps and self._keeps[name].salt != request.salt:
            self._end(name)
        if name not in self._keeps and len(self._keeps) >= MAX_KEEPS:
            return p.Kept(0, 0, 0)
        keep = self._keeps.setdefault(name, _Keep(layout, request.salt))
        keep.until = max(keep.until, self._clock() + request.seconds)
        self._next_end = min(self._next_end, keep.until)
        in_ram = self._add(keep, self._ram.kept, request.keys)
        self._ram.follow_kept(layout.namespace, request.keys[:in_ram])
        savable = self._savable(layout, request.keys) if request.reach is Reach.ANY else []
        saved = self._add(keep, self._store.kept, savable)
        if not any(keep.keys.values()):
            del self._keeps[name]
        return p.Kept(in_ram, saved, keep.until - self._clock())

    def _savable(self, layout: SlotLayout, keys: list[bytes]) -> list[bytes]:
        """The first of them, as far as the store has them or can write them."""
        found = self._store.contains(layout.namespace, keys)
        absent = [place for place, extent in enumerate(found) if not extent]
        most = int(min(self._store.write_room / layout.block_bytes, len(absent)))
        return keys[: absent[most]] if most < len(absent) else keys

    def _add(self, keep: _Keep, tier: Kept, keys: list[bytes]) -> int:
        """Returns how many of the first keys are kept there now."""
        own = keep.keys.setdefault(tier, {})
        new = list(dict.fromkeys(key for key in keys if key not in own))
        taken = tier.add(keep.layout, keep.salt, new, self._room(tier, keep.salt))
        own |= dict.fromkeys(new[:taken])
        return keys.index(new[taken]) if taken < len(new) else len(keys)

    def _remove(self, keep: _Keep, tier: Kept) -> list[bytes]:
        tier.remove(keep.layout, keep.salt, keys := list(keep.keys.pop(tier, ())))
        if tier is self._ram.kept:
            self._ram.follow_kept(keep.layout.namespace, keys)
        return keys

    def _end(self, name: tuple[str, str]) -> list[bytes]:
        keep = self._keeps.pop(name)
        keys = (key for tier in list(keep.keys) for key in self._remove(keep, tier))
        return list(dict.fromkeys(keys))

    def release(self, namespace: str, request: p.Unkeep) -> None:
        if (name := (namespace, request.name)) not in self._keeps:
            return
        is_live, keys = self._keeps[name].until > self._clock(), self._end(name)
        if not (request.drops and is_live):
            return
        if request.reach is Reach.ANY:
            self._unsaving.append((namespace, keys))
        else:
            self._drop_from_ram(namespace, keys)

    def _drop_from_ram(self, namespace: str, keys: list[bytes]) -> None:
        if pool := self._ram.pools.get(namespace):
            kept = self._ram.kept.keys.get(namespace, ())
            self._ram.evict(pool.held([key for key in keys if key not in kept]), "invalidated")

    def _unsave(self, namespace: str, keys: list[bytes]) -> bool:
        """False while it has to wait for a write."""
        pool = self._ram.pools.get(namespace)
        if pool and any(map(self._write_behind.has, pool.held(keys))):
            return False
        self._drop_from_ram(namespace, keys)
        self._store.discard(namespace, keys, "invalidated")
        return True

    def erase(self, matches: Callable[[SlotLayout, bytes], bool]) -> None:
        for keep in self._keeps.values():
            if matches(keep.layout, keep.salt):
                keep.until = self._reviewed_at = self._next_end = -math.inf
        self.advance()

    def advance(self) -> None:
        """Call after any write."""
        if self._unsaving:
            self._unsaving = [each for each in self._unsaving if not self._unsave(*each)]
        limits, now = (self._ram.limit, self._store.limit, self._ram.tenant_share), self._clock()
        self._limits = limits if limits == self._limits else ()  # Also if one comes back.
        is_due = now >= self._next_end or not self._limits
        if is_due and not self.chores and now - self._reviewed_at >= REVIEW_SECONDS:
            self._reviewed_at, self._next_end, self._limits = now, math.inf, limits
            self.chores.add(self._review())

    def _review(self) -> Iterator[None]:
        """Where a tier has shrunk, the newest lose their place in it."""
        left = SLICE
        for name, keep in reversed(list(self._keeps.items())):
            if self._keeps.get(name) is not keep:
                continue
            for tier in list(keep.keys):
                if keep.until <= self._clock() or self._room(tier, keep.salt) < 0:
                    left -= len(self._remove(keep, tier))
            if any(keep.keys.values()):
                self._next_end = min(self._next_end, keep.until)
            else:
                del self._keeps[name]
            if (left := left - 2) <= 0:
                left = SLICE
                yield
