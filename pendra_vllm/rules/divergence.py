"""Finds prompts that part from an earlier one for a short section, and then match it again.

It sees no tokens, only a 32-bit keyed fingerprint for each, of the window that ends there. So text
that has shifted has the same fingerprints. The scheduler's thread owns it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

WINDOW = 8  # Tokens under each fingerprint.
PRINT_BYTES = 4
MAX_SECTION = 256  # Tokens. What differs for longer is another prompt, not a stamp.
MIN_LOST = 256
MAX_TOKENS = 2**21  # In each of two generations.
ANCHOR_STEP = 64
MIN_MATCH = 32  # Less is a turn of phrase, or the chat template's own words.
_SKIPS = (24, 48, 96, 176, MAX_SECTION + WINDOW)  # Where the earlier prompt is searched from.
_NEEDLE_BYTES = 2 * PRINT_BYTES
_MAX_CANDIDATES = 8
_MAX_STRETCHES = 24


class Divergence(NamedTuple):
    position: int  # Tokens before the section.
    section: int
    lost: int  # Tokens after it that match again, and are computed all the same.
    earlier: str = ""  # The other prompt's name.


class _Prompt(NamedTuple):
    prints: bytes
    name: str


def common_length(a: bytes, b: bytes, item_bytes: int) -> int:
    """How many items both begin with. By halves, since only equality of bytes is quick."""
    low, high = 0, min(len(a), len(b)) // item_bytes
    while low < high:
        middle = (low + high + 1) // 2
        span = slice(low * item_bytes, middle * item_bytes)
        low, high = (middle, high) if a[span] == b[span] else (low, middle - 1)
    return low


def _resumption(
    prints: bytes, at: int, earlier: bytes, earlier_at: int
) -> tuple[int, int, int] | None:
    """Past a short section in each: where they match again in each, and for how long."""
    for skip in _SKIPS:
        theirs, first = (earlier_at + skip) * PRINT_BYTES, at * PRINT_BYTES
        needle = earlier[theirs : theirs + _NEEDLE_BYTES]
        ours = prints.find(needle, first, first + (skip + MAX_SECTION + MIN_MATCH) * PRINT_BYTES)
        if ours < 0 or ours % PRINT_BYTES or len(needle) < _NEEDLE_BYTES:
            continue
        before = prints[first:ours][::-1], earlier[earlier_at * PRINT_BYTES : theirs][::-1]
        # A fingerprint matches only once its whole window does.
        back = common_length(*before, PRINT_BYTES) + WINDOW - 1
        back = min(back, skip, ours // PRINT_BYTES - at)
        start = ours // PRINT_BYTES - back
        length = back + common_length(prints[ours:], earlier[theirs:], PRINT_BYTES)
        if length >= MIN_MATCH and max(start - at, skip - back) <= MAX_SECTION:
            return start, earlier_at + skip - back, length
    return None


def _stretches(prints: bytes, earlier: bytes, parted: int) -> Iterator[range]:
    """Of `prints`, that match again, each one short section after the last."""
    at = earlier_at = parted
    while found := _resumption(prints, at, earlier, earlier_at):
        start, earlier_start, length = found
        at, earlier_at = start + length, earlier_start + length
        yield range(start, at)


class Finder:
    """Earlier prompts are indexed by one fingerprint in 64, and looked up by all of a stretch."""

    def __init__(self) -> None:
        self._newer: dict[int, _Prompt] = {}
        self._older: dict[int, _Prompt] = {}
        self._tokens = 0

    def observe(
        self, prints: bytes, reused: int, block_tokens: int, name: str = ""
    ) -> Divergence | None:
        """`reused` tokens hit, which is up to a block short of where the prompt parted."""
        prints = prints[: MAX_TOKENS * PRINT_BYTES]
        if len(prints) < MIN_LOST * PRINT_BYTES:
            return None
        best, budget = Divergence(0, 0, MIN_LOST - 1), _MAX_STRETCHES
        tried: set[int] = set()
        # Past a shared system prompt, another prompt may match on, so each match adds a place.
        places = [max(reused - ANCHOR_STEP, 0)]
        for earlier, other in self._candidates(prints, places, block_tokens):
            if id(earlier) in tried:
                continue
            if len(tried) == _MAX_CANDIDATES or not budget:
                break
            tried.add(id(earlier))
            parted = common_length(prints, earlier, PRINT_BYTES)
            if found := list(itertools.islice(_stretches(prints, earlier, parted), budget)):
                budget -= len(found)
                lost = sum(max(stretch.stop - max(stretch.start, reused), 0) for stretch in found)
                if lost > best.lost:
                    best = Divergence(parted, found[0].start - parted, lost, other)
                    places.append(found[-1].stop)
        self._remember(_Prompt(prints, name))
        return best if best.lost >= MIN_LOST else None

    def _candidates(self, prints: bytes, places: list[int], block_tokens: int) -> Iterator[_Prompt]:
        reach = block_tokens + MAX_SECTION + 3 * ANCHOR_STEP
        for first in places:
            near = memoryview(prints).cast("I")[first : first + reach]
            for index in (self._newer, self._older):
                yield from filter(None, map(index.get, near))

    def _remember(self, prompt: _Prompt) -> None:
        values = memoryview(prompt.prints).cast("I")
        if self._tokens + len(values) > MAX_TOKENS:
            self._older, self._newer, self._tokens = self._newer, {}, 0
        self._tokens += len(values)
        self._newer.update(dict.fromkeys(values[ANCHOR_STEP // 2 :: ANCHOR_STEP], prompt))
