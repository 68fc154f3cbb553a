"""How copies are named. Saved copies are found by these digests, so tests pin them."""

import hashlib
import json
from collections.abc import Iterable, Mapping

import msgspec

from .units import PAGE, round_up

KEY_BYTES = 24  # At most: a shorter block hash gives a shorter key.


class SlotLayout(msgspec.Struct, frozen=True, array_like=True):
    """One namespace's copies on one host."""

    namespace: str
    weights: str  # The digest that all namespaces of one model share.
    model: str  # Its names, one a line. They are for people, and in no key.
    slot_bytes: tuple[int, ...]  # One block's size in each shard.

    @property
    def block_bytes(self) -> int:
        return sum(self.slot_bytes)

    @property
    def name(self) -> str:
        return self.model.partition("\n")[0]

    def is_same_model(self, other: "SlotLayout") -> bool:
        names = set(self.model.split("\n"))
        return self.weights == other.weights or not names.isdisjoint(other.model.split("\n"))


def slot_size(block_bytes: int) -> int:
    return max(round_up(block_bytes), PAGE)


def digest_of(inputs: Mapping[str, object]) -> str:
    """Of JSON-like values, whatever their order."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def salt_digest(salt: str | None) -> bytes:
    return hashlib.sha256(salt.encode(errors="surrogatepass")).digest()[:16] if salt else b""


def block_keys_of(offload_keys: Iterable[bytes]) -> list[bytes]:
    """From vLLM's own keys, which are a block hash and then its KV group."""
    return [key[-KEY_BYTES:] for key in offload_keys]
