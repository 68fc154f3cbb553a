"""Finds prompts that part from an earlier one for a short section, and then match it again.

It sees no tokens. A prompt's *marks* are a 32-bit keyed fingerprint for each token, of the window
that ends there, so text that has shifted still has the same marks.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

WINDOW = 8  # Tokens under each mark.
MARK_BYTES = 4
MAX_SECTION = 256  # Tokens. What differs for longer is another prompt, not a stamp.
MIN_LOST = 256
MAX_TOKENS = 2**21  # In each of two generations.
ANCHOR_STEP = 64
MIN_MATCH = 32  # Less is a turn of phrase, or the chat template's own words.
_SKIPS = (24, 48, 96, 176, MAX_SECTION + WINDOW)  # Where the earlier prompt is searched from.
_NEEDLE_BYTES = 2 * MARK_BYTES
_MAX_CANDIDATES = 8
_MAX_STRETCHES = 24


class Divergence(NamedTuple):
    position: int  # Tokens before the section.
    section: int
    lost: int  # Tokens after it that match again, and are computed all the same.


def common_length(a: bytes, b: bytes, item_bytes: int) -> int:
    """How many items both begin with. By halves, since only equality of bytes is quick."""
    low, high = 0, min(len(a), len(b)) // item_bytes
    while low < high:
        middle = (low + high + 1) // 2
        span = slice(low * item_bytes, middle * item_bytes)
        low, high = (middle, high) if a[span] == b[span] else (low, middle - 1)
    return low


def _resumption(
    marks: bytes, at: int, earlier: bytes, earlier_at: int
) -> tuple[int, int, int] | None:
    """Past a short section in each: where they match again in each, and for how long."""
    for skip in _SKIPS:
        theirs, first = (earlier_at + skip) * MARK_BYTES, at * MARK_BYTES
        needle = earlier[theirs : theirs + _NEEDLE_BYTES]
        ours = marks.find(needle, first, first + (skip + MAX_SECTION + MIN_MATCH) * MARK_BYTES)
        if ours < 0 or ours % MARK_BYTES or len(needle) < _NEEDLE_BYTES:
            continue
        before = marks[first:ours][::-1], earlier[earlier_at * MARK_BYTES : theirs][::-1]
        # A mark matches only once its whole window does.
        back = common_length(*before, MARK_BYTES) + WINDOW - 1
        back = min(back, skip, ours // MARK_BYTES - at)
        start = ours // MARK_BYTES - back
        length = back + common_length(marks[ours:], earlier[theirs:], MARK_BYTES)
        if length >= MIN_MATCH and max(start - at, skip - back) <= MAX_SECTION:
            return start, earlier_at + skip - back, length
    return None


def _stretches(marks: bytes, earlier: bytes, parted: int) -> Iterator[range]:
    """Of `marks`, that match again, each one short section after the last."""
    at = earlier_at = parted
    while found := _resumption(marks, at, earlier, earlier_at):
        start, earlier_start, length = found
        at, earlier_at = start + length, earlier_start + length
        yield range(start, at)


class Finder:
    """Earlier prompts are indexed by one mark in every 64, and asked about by all in a stretch."""

    def __init__(self) -> None:
        self._newer: dict[int, bytes] = {}
        self._older: dict[int, bytes] = {}
        self._tokens = 0

    def observe(self, marks: bytes, reused: int, block_tokens: int) -> Divergence | None:
        """`reused` tokens hit, which is up to a block short of where the prompt parted."""
        marks = marks[: MAX_TOKENS * MARK_BYTES]
        if len(marks) < MIN_LOST * MARK_BYTES:
            return None
        best, budget = Divergence(0, 0, MIN_LOST - 1), _MAX_STRETCHES
        tried: set[int] = set()
        # Past a shared system prompt, another prompt may match on, so each match adds a place.
        places = [max(reused - ANCHOR_STEP, 0)]
        for earlier in self._candidates(marks, places, block_tokens):
            if id(earlier) in tried:
                continue
            if len(tried) == _MAX_CANDIDATES or not budget:
                break
            tried.add(id(earlier))
            parted = common_length(marks, earlier, MARK_BYTES)
            if found := list(itertools.islice(_stretches(marks, earlier, parted), budget)):
                budget -= len(found)
                lost = sum(max(stretch.stop - max(stretch.start, reused), 0) for stretch in found)
                if lost > best.lost:
                    best = Divergence(parted, found[0].start - parted, lost)
                    places.append(found[-1].stop)
        self._remember(marks)
        return best if best.lost >= MIN_LOST else None

    def _candidates(self, marks: bytes, places: list[int], block_tokens: int) -> Iterator[bytes]:
        reach = block_tokens + MAX_SECTION + 3 * ANCHOR_STEP
        for first in places:
            near = memoryview(marks).cast("I")[first : first + reach]
            for index in (self._newer, self._older):
                yield from filter(None, map(index.get, near))

    def _remember(self, marks: bytes) -> None:
        values = memoryview(marks).cast("I")
        if self._tokens + len(values) > MAX_TOKENS:
            self._older, self._newer, self._tokens = self._newer, {}, 0
        self._tokens += len(values)
        self._newer.update(dict.fromkeys(values[ANCHOR_STEP // 2 :: ANCHOR_STEP], marks))
