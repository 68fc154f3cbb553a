"""Remembers the latest requests, and learns which of them return. The keeper's loop owns it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from ..rules.worth import AGES, EDGES, Kind, LifeTable, Part, age_of, prompt_kind
from .seen import SERIALS, Seen, ids_of

USES = 2**16
REFRESH_REQUESTS = 64, 512  # At first, and at most.
AGEINGS_AT_ONCE = 2048


class Shape(NamedTuple):
    """Of a request that has ended."""

    prompt_keys: int
    tokens_per_key: float
    reply_tokens: int


class Use(msgspec.Struct, eq=False, gc=False):
    """One part of one request. With no kind, that request has yet to end."""

    kind: Kind | None
    used_at: float
    serial: int
    start: int = 0  # Among the request's keys.
    end: int = 0
    tag: int = 0
    engine: int = 0
    turn: int = 0
    shared: int = 0  # How many of the conversation's keys it took over from another.
    prompt_keys: int = 0
    waiting: float = 1.0  # The share of its keys that haven't been used again.
    holder: int = 0  # The pool that has its blocks, until that spills them.
    bound_for: tuple[str, ...] = ()  # The stores that are to get its blocks.
    is_fetched: bool = False  # From the pool, for them.


class History:
    def __init__(self, clock: Callable[[], float], seen: Seen) -> None:
        self.table = LifeTable()
        self.by_tag: dict[int, list[Use]] = {}
        self._clock, self._seen = clock, seen
        self._uses: list[Use] = []  # A ring, by serial.
        self._serial = self._requests = self._refreshed = self._returns = 0
        self._aged = [0] * AGES  # The serial of the next use to reach each age.

    def observe(
        self, namespace: str, keys: Sequence[bytes], tag: int, engine: int, shape: Shape
    ) -> tuple[list[Use], Use | None]:
        """A request's parts, and the earlier request that it goes on from."""
        ids, now = ids_of(namespace, keys), self._clock()
        self._age(now)
        seen, last = self._count_returns(ids, now)
        if last and not (seen > last.shared and 2 * seen >= last.prompt_keys + last.shared):
            last = None
        turn, shared = (last.turn + 1, last.shared) if last else (0, seen)
        prompt_keys = min(shape.prompt_keys, len(ids))
        new_tokens = int((len(ids) - seen) * shape.tokens_per_key)
        own = prompt_kind(turn, new_tokens, shape.reply_tokens)
        bounds = itertools.pairwise([0, min(shared, prompt_keys), prompt_keys, len(ids)])
        parts = list(zip((Kind(Part.SHARED), own, Kind(Part.REPLY)), bounds, strict=True))
        uses = list[Use]()
        for kind, (start, end) in reversed(parts):  # Of equal worth, the earlier serial goes first.
            if start < end:
                use = Use(
                    kind, now, self._serial, start, end, tag, engine, turn, shared, prompt_keys
                )
                uses.insert(0, self._add(use))
                self._seen.used(ids[start:end], use.serial)
        if uses:
            self.by_tag[tag] = uses
        self._count_request(returns=last is not None)
        return uses, last

    def parts(self, tag: int, position: int, count: int) -> Iterator[tuple[Use, slice]]:
        """Of so many keys of a request that has ended, from this position on."""
        uses = self.by_tag.get(tag, [])
        for use in uses:
            end = count if use is uses[-1] else min(use.end - position, count)
            if (start := max(use.start - position, 0)) < end:
                yield use, slice(start, end)

    def use_of(self, serial: int) -> Use | None:
        """If it is still remembered."""
        is_known = serial >= 0 and (self._serial - 1 - serial) & SERIALS < len(self._uses)
        return self._uses[serial % USES] if is_known else None

    def _add(self, use: Use) -> Use:
        if len(self._uses) < USES:
            self._uses.append(use)
        else:
            oldest, self._uses[use.serial % USES] = self._uses[use.serial % USES], use
            if oldest in self.by_tag.get(oldest.tag, ()):
                del self.by_tag[oldest.tag]
        self._serial += 1
        return use

    def _count_returns(self, ids: list[int], now: float) -> tuple[int, Use | None]:
        """How many at the start were seen before, and the last use of the deepest."""
        seen, deepest, use = 0, None, None
        for serial, run in itertools.groupby(self._seen.serials(reversed(ids))):
            use = self.use_of(serial) or use
            if use and use.kind:  # A key that has been overwritten goes with those after it.
                count, deepest = sum(1 for _ in run), deepest or use
                share = min(count / (use.end - use.start), use.waiting)
                self.table.returned[use.kind][int(age_of(now - use.used_at))] += share
                use.waiting -= share
                seen += count
        return seen, deepest

    def _age(self, now: float) -> None:
        """Counts each use as waiting at each age that it reaches."""
        uses, waited, left = self._uses, self.table.waited, AGEINGS_AT_ONCE
        reached = self._serial
        for age, serial in enumerate(self._aged):
            serial, before = max(serial, self._serial - len(uses)), now - EDGES[age]
            while left and serial < reached and (use := uses[serial % USES]).used_at <= before:
                if use.waiting and use.kind:
                    waited[use.kind][age] += use.waiting
                serial, left = serial + 1, left - 1
            self._aged[age] = reached = serial

    def _count_request(self, returns: bool) -> None:
        self._requests, self._returns = self._requests + 1, self._returns + returns
        least, most = REFRESH_REQUESTS
        if (new := self._requests - self._refreshed) >= min(max(self._requests // 16, least), most):
            self.table.refresh(new, self._returns)
            self._refreshed, self._returns = self._requests, 0
