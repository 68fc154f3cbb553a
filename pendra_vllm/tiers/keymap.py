"""A map from block keys that never resizes all at once. The keeper's loop owns each."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

PARTS = 256  # By a key's first byte.
V = TypeVar("V")


class KeyMap(Generic[V]):
    """In parts: one dict of ten million keys would stop every lookup each time that it resized."""

    def __init__(self) -> None:
        self.parts: list[dict[bytes, V]] = [{} for _ in range(PARTS)]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __contains__(self, key: bytes) -> bool:
        return key in self.parts[key[0]]

    def __setitem__(self, key: bytes, value: V) -> None:
        self.parts[key[0]][key] = value

    def __delitem__(self, key: bytes) -> None:
        del self.parts[key[0]][key]

    def get(self, key: bytes) -> V | None:
        return self.parts[key[0]].get(key)

    def get_all(self, keys: Sequence[bytes]) -> list[V | None]:
        parts = self.parts
        return [parts[key[0]].get(key) for key in keys]

    def held(self, keys: Sequence[bytes]) -> list[V]:
        return list(filter(None, self.get_all(keys)))

    def put_all(self, keys: Iterable[bytes], value: V) -> None:
        parts = self.parts
        for key in keys:
            parts[key[0]][key] = value

    def discard_all(self, keys: Iterable[bytes], value: V) -> None:
        """Those that still lead to this value."""
        parts = self.parts
        for key in keys:
            if parts[key[0]].get(key) is value:
                del parts[key[0]][key]

    def free(self) -> None:
        """For a thread, once it is out of use. Emptied dicts keep their tables, slow to free."""
        for part in self.parts:
            part.clear()
