"""Who used each key last, held or not, and why it left a tier since. The keeper's loop owns it.

It has a fixed size, and keeps 53 bits of a key. A newer key takes an older one's place.
"""

import mmap
import zlib
from collections.abc import Iterable

from ..rules.reasons import Reason

KEYS = 2**21
SERIALS = 2**32 - 1  # A mask. As a serial, it is that of no use.


def ids_of(namespace: str, keys: Iterable[bytes]) -> list[int]:
    mix = zlib.crc32(namespace.encode()) * (2**32 + 1)
    return [int.from_bytes(key[:8]) ^ mix for key in keys]


class Seen:
    def __init__(self) -> None:
        self._entries = memoryview(mmap.mmap(-1, 8 * KEYS, mmap.MAP_PRIVATE)).cast("Q")
        self._reasons = mmap.mmap(-1, KEYS, mmap.MAP_PRIVATE)

    def used(self, ids: Iterable[int], serial: int) -> None:
        entries, reasons = self._entries, self._reasons
        for id in ids:
            entries[id % KEYS], reasons[id % KEYS] = id & ~SERIALS | serial & SERIALS, 0

    def serials(self, ids: Iterable[int]) -> list[int]:
        """Of the last use of each, or -1 for one that it doesn't know."""
        entries = self._entries
        return [x if (x := entries[id % KEYS] ^ id & ~SERIALS) <= SERIALS else -1 for id in ids]

    def left(self, namespace: str, keys: Iterable[bytes], reason: Reason, spared: int = -1) -> None:
        """A key that has the reason `spared` keeps it."""
        entries, reasons, number = self._entries, self._reasons, int(reason)
        for id in ids_of(namespace, keys):
            if entries[place := id % KEYS] ^ id > SERIALS:
                entries[place], reasons[place] = id | SERIALS, number
            elif reasons[place] != spared:
                reasons[place] = number

    def reason(self, id: int) -> int:
        """For one that it knows. 0 if it hasn't left since its last use."""
        return self._reasons[id % KEYS]
