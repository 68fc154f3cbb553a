"""Adds up what the tiers hold, by namespace, tenant and age. The keeper's loop owns it."""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from operator import add, attrgetter

from ...ipc import protocol as p
from ...tiers.base import Holding
from ...tiers.context import SLICE, Slices
from ...tiers.disk.folders import Folders
from ..cache.cache import Cache

MAX_ROWS = 200
REUSE_SECONDS_A_SLICE = 0.1  # So that those who ask often take a fiftieth of the loop.
Reply = Callable[[p.Inventory], None]


class Rows:
    def __init__(self, which: p.Clear, now: float) -> None:
        self._which, self._now = which, now
        self._rows: dict[tuple[str, bytes | None, str], p.Held] = {}

    def add(self, tier: str, holdings: Iterable[Holding]) -> int:
        """Returns how many there were."""
        count = 0
        for layout, salt, size, used_at, is_kept in holdings:
            count += 1
            if (row := self._rows.get(name := (layout.namespace, salt, tier))) is None:
                if not self._which.matches(layout, salt):
                    continue
                row = self._rows[name] = p.Held(layout, salt, tier, [0] * (len(p.AGES) + 1))
            row.by_age[bisect.bisect(p.AGES, self._now - used_at)] += size
            row.size += size
            row.kept += size * is_kept
        return count

    def finish(self) -> list[p.Held]:
        """The largest first. Past a bound, a namespace's other tenants share a row."""
        rows = heapq.nlargest(MAX_ROWS, self._rows.values(), attrgetter("size"))
        for row in rows:
            del self._rows[row.layout.namespace, row.salt, row.tier]
        rest: dict[tuple[str, str], p.Held] = {}
        for row in self._rows.values():
            if (shared := rest.setdefault((row.layout.namespace, row.tier), row)) is not row:
                shared.salt, shared.by_age = None, list(map(add, shared.by_age, row.by_age))
                shared.size, shared.kept = shared.size + row.size, shared.kept + row.kept
        return rows + list(rest.values())


class Inventories:
    def __init__(self, cache: Cache, folders: Folders) -> None:
        self.chores = Slices()
        self._cache, self._folders = cache, folders
        self._latest: list[p.Held] = []  # Of everything.
        self._fresh_until = -math.inf

    def take(self, request: p.GetInventory, reply: Reply) -> None:
        self.chores.add(self._walk(request, reply))

    def _walk(self, request: p.GetInventory, reply: Reply) -> Iterator[None]:
        cache, is_indexed = self._cache, self._folders.is_indexed
        found, slices = self._latest, 0
        if not (
            request.may_be_old and request.which.takes_all and cache.clock() < self._fresh_until
        ):
            rows = Rows(request.which, cache.clock())
            saved = ((store.name, store.holdings()) for store in (cache.store, cache.shared))
            for tier, holdings in (("ram", cache.ram.holdings()), *saved):
                while rows.add(tier, itertools.islice(holdings, SLICE)) == SLICE:
                    slices += 1
                    yield
            found = rows.finish()
            if request.which.takes_all and is_indexed:
                self._latest = found
                self._fresh_until = cache.clock() + slices * REUSE_SECONDS_A_SLICE
        attached = {peer.engine_id: peer.pool.layout for peer in cache.engines if peer.pool}
        in_use = list({layout.namespace: layout for layout in attached.values()}.values())
        starting = {x.engine_id: x.hello.pid for x in cache.engines if x.hello and not x.pool}
        pids = [pid for id, pid in starting.items() if id not in attached]
        folders = list(map(str, self._folders.places))
        reply(p.Inventory(found, in_use, list(attached), pids, folders, is_indexed))
