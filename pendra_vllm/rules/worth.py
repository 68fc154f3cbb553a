"""What a prefix is worth: the hits to expect of it, for the time that it takes up room.

A life table, learnt from the traffic: for each kind of prefix and each age, how many were still
waiting, and how many of them returned. Each feature of a kind scales the rate of all kinds.
"""

import bisect
import itertools
import math
from collections import defaultdict
from enum import IntEnum
from operator import add, mul, truediv
from typing import NamedTuple

AGES = 40  # Two to each doubling, from a second on: 12 days in all.
EDGES = [2 ** (age / 2) - 1 for age in range(AGES + 1)]
TURNS, NEW_TOKENS, REPLY_TOKENS = (1, 2, 4), (256, 1536, 3072, 12288), (64, 256, 768)
LEAST_RETURNS = 256  # With fewer, the least recently used is worth least.
HALF_LIFE_REQUESTS = 8192
# In requests: how much evidence it takes to move a rate from zero, and a feature's factor from one.
RATE_DOUBT, FACTOR_DOUBT = 10, 15
DAMPING = 0.8  # The features overlap, so their factors would count some evidence twice.
_NEIGHBOURS = [math.exp(-0.5 * (distance / 1.2) ** 2) for distance in range(-3, 4)]
_WIDTHS = [b - a for a, b in itertools.pairwise(EDGES)]
Row = list[float]  # By age.


class Part(IntEnum):
    SHARED = 0  # What the conversation began with, of another's.
    PROMPT = 1
    REPLY = 2


class Kind(NamedTuple):
    """A feature of -1 isn't known, or doesn't matter."""

    part: Part
    turn: int = -1
    new_tokens: int = -1
    reply_tokens: int = -1


UNKNOWN = Kind(Part.PROMPT)


def prompt_kind(turn: int, new_tokens: int, reply_tokens: int) -> Kind:
    features = (TURNS, turn), (NEW_TOKENS, new_tokens), (REPLY_TOKENS, reply_tokens)
    return Kind(Part.PROMPT, *(bisect.bisect(edges, value) for edges, value in features))


def age_of(seconds: float) -> float:
    return min(2 * math.log2(1 + max(seconds, 0)), AGES - 1.001)


def _smooth(row: Row) -> Row:
    padded = [0.0] * 3 + row + [0.0] * 3
    return [sum(map(mul, _NEIGHBOURS, padded[age : age + 7])) for age in range(AGES)]


def _zeros() -> Row:
    return [0.0] * AGES


class LifeTable:
    def __init__(self) -> None:
        self.waited: dict[Kind, Row] = defaultdict(_zeros)
        self.returned: dict[Kind, Row] = defaultdict(_zeros)
        self._returns = 0
        self._rates: dict[Kind, Row] = {}  # Of a whole part, or the factor of one feature.
        self._densities: dict[Kind, Row] = {}
        self._chances: dict[Kind, float] = {}

    def refresh(self, requests: int, returns: int) -> None:
        """Call after some requests, of which so many went on from an earlier one."""
        self._returns += returns
        fade = 0.5 ** (requests / HALF_LIFE_REQUESTS)
        for row in (*self.waited.values(), *self.returned.values()):
            row[:] = [count * fade for count in row]
        self._rates, self._densities, self._chances = {}, {}, {}

    def density(self, kind: Kind, seconds: float) -> float:
        """Hits a second, if it is kept for as long as pays best: its Gittins index."""
        if self._returns < LEAST_RETURNS:
            return 0
        if (row := self._densities.get(kind)) is None:
            row = self._densities[kind] = self._best_densities(kind)
        between, age = math.modf(age_of(seconds))
        return row[int(age)] * (1 - between) + row[int(age) + 1] * between

    def chance(self, kind: Kind) -> float:
        """That a new one is ever used again. At first, what has come back before ranks higher."""
        if self._returns < LEAST_RETURNS:
            return (0.9, 0.6 if kind.turn > 0 else 0.4, 0.3)[kind.part]
        if kind not in self._chances:
            self._chances[kind] = 1 - math.prod(1 - rate for rate in self._rates_of(kind))
        return self._chances[kind]

    def _best_densities(self, kind: Kind) -> Row:
        rates = self._rates_of(kind)
        left = list(itertools.accumulate((1 - rate for rate in rates), mul, initial=1.0))
        hits = list(map(mul, left, rates))
        seconds = [
            (a + b) / 2 * width for a, b, width in zip(left, left[1:], _WIDTHS, strict=False)
        ]
        sums = itertools.accumulate
        return [max(map(truediv, sums(hits[age:]), sums(seconds[age:]))) for age in range(AGES)]

    def _rates_of(self, kind: Kind) -> Row:
        """The share of those waiting that return at each age."""
        rates = self._marginal(part := Kind(kind.part))
        turn, new = Kind(kind.part, turn=kind.turn), Kind(kind.part, new_tokens=kind.new_tokens)
        for feature in {turn, new, Kind(kind.part, reply_tokens=kind.reply_tokens)} - {part}:
            rates = list(map(mul, rates, self._marginal(feature)))
        return [min(rate, 0.95) for rate in rates]

    def _marginal(self, wanted: Kind) -> Row:
        if wanted not in self._rates:
            returned, waited = (self._total(x, wanted) for x in (self.returned, self.waited))
            if wanted == (part := Kind(wanted.part)):
                row = [r / (w + RATE_DOUBT) for r, w in zip(returned, waited, strict=True)]
            else:
                usual = list(map(mul, waited, self._marginal(part)))
                prior = FACTOR_DOUBT * (sum(returned) + FACTOR_DOUBT) / (sum(usual) + FACTOR_DOUBT)
                pairs = zip(returned, usual, strict=True)
                row = [((r + prior) / (u + FACTOR_DOUBT)) ** DAMPING for r, u in pairs]
            self._rates[wanted] = row
        return self._rates[wanted]

    def _total(self, counts: dict[Kind, Row], wanted: Kind) -> Row:
        total = _zeros()
        for kind, row in counts.items():
            if all(want in (-1, value) for want, value in zip(wanted, kind, strict=True)):
                total = list(map(add, total, row))
        return _smooth(total)
