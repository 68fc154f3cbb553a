"""Picks the keys that a shadow follows. Keys are hashes, so the same ones are picked each time."""

import bisect
import math
import zlib
from collections.abc import Sequence

from ...rules.keys import KEY_BYTES, SlotLayout
from ...tiers.history import Use

_STEPS = 2**24  # Of the rate, which a key's first three bytes decide.


class Sample:
    """Of one request. A key stands for `unit` bytes, or for its own block if that is larger.

    So a model with small blocks is sampled more thinly, and no mix of models passes the bound.
    """

    def __init__(self, keys: Sequence[bytes], layout: SlotLayout, unit: float) -> None:
        block, mix = layout.block_bytes, zlib.crc32(layout.namespace.encode())
        steps = math.ceil(_STEPS * block / max(unit, block))
        below = steps.to_bytes(3) if steps < _STEPS else b"\xff" * (KEY_BYTES + 1)
        self.rate, self.size = steps / _STEPS, block * _STEPS // steps
        self.places = [at for at, key in enumerate(keys) if key < below]
        self.ids = [zlib.crc32(keys[at], mix) for at in self.places]

    def before(self, place: float) -> int:
        return bisect.bisect_left(self.places, place)

    def place_of(self, index: int) -> float:
        return self.places[index] if index < len(self.places) else math.inf

    def parts(self, uses: Sequence[Use], room: float) -> list[tuple[Use, list[int]]]:
        """Last to first. A tail that can't fit in so many bytes is left out."""
        fits = self.ids[: int(room // self.size)]
        parts = ((use, fits[self.before(use.start) : self.before(use.end)]) for use in uses[::-1])
        return [(use, ids) for use, ids in parts if ids]
