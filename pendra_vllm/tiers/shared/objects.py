"""How a block is named and laid out in the store. It blocks, so it is for threads.

name     pendra, then keyed hashes of: nothing, the weights, the namespace, the salt, and the block
object   a random seed, the size of each shard's piece in 4 bytes, and the pieces
"""

import os
from collections.abc import Mapping, Sequence

from ...rules.keys import SlotLayout
from ..codec import SEED_BYTES, TAG_BYTES, Codec, Damaged, Key
from .backend import PREFIX

FORMAT = b"1"  # In every name, so that another format's objects are simply never found.
_NO_KEY = Key(b"")


class Objects:
    def __init__(self, key: Key | None) -> None:
        self.key, self._namer = key, key or _NO_KEY
        self.fleet = str(self._part(b"fleet", b""))

    def _part(self, purpose: bytes, value: bytes | None, size: int = 6) -> str | None:
        return None if value is None else self._namer.digest(purpose, FORMAT + value, size).hex()

    def parts(
        self, weights: str | None, namespace: str | None, salt: bytes | None
    ) -> tuple[str | None, ...]:
        """The start of a name. It lets an erasure find one model's objects, or one tenant's."""
        model = (None if text is None else text.encode() for text in (weights, namespace))
        purposes = b"weights", b"namespace", b"salt"
        return PREFIX, self.fleet, *map(self._part, purposes, (*model, salt))

    def names(self, layout: SlotLayout, salt: bytes, keys: Sequence[bytes]) -> list[str]:
        start = ":".join(filter(None, self.parts(layout.weights, layout.namespace, salt)))
        namespace = layout.namespace.encode()
        return [f"{start}:{self._part(b'block', namespace + key, 20)}" for key in keys]

    @staticmethod
    def most_bytes(layout: SlotLayout) -> int:
        return SEED_BYTES + layout.block_bytes + (4 + TAG_BYTES) * len(layout.slot_bytes)

    def _codec(self, seed: bytes, layout: SlotLayout, key: bytes) -> Codec:
        return Codec(self.key, seed + layout.namespace.encode() + key)

    def encode(
        self,
        layout: SlotLayout,
        key: bytes,
        slots: Sequence[memoryview],
        out: memoryview,
        packs: bool,
    ) -> int:
        out[:SEED_BYTES] = seed = os.urandom(SEED_BYTES)
        codec, end = self._codec(seed, layout, key), SEED_BYTES + 4 * len(slots)
        for shard, slot in enumerate(slots):
            size = codec.encode(shard, slot, out[end:], packs)
            out[SEED_BYTES + 4 * shard :][:4], end = size.to_bytes(4), end + size
        return end

    def decode(
        self, layout: SlotLayout, key: bytes, value: memoryview, slots: Mapping[int, memoryview]
    ) -> None:
        """`slots` are by shard."""
        start = SEED_BYTES + 4 * len(layout.slot_bytes)
        sizes = [int.from_bytes(value[at : at + 4]) for at in range(SEED_BYTES, start, 4)]
        if start + sum(sizes) != len(value):
            raise Damaged("an object has the wrong size")
        codec = self._codec(bytes(value[:SEED_BYTES]), layout, key)
        for shard, slot in slots.items():
            codec.decode(shard, value[start + sum(sizes[:shard]) :][: sizes[shard]], slot)
