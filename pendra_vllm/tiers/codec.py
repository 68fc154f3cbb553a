"""Turns slots into what is stored and back: compress, then encrypt. It blocks: for threads.

A piece is a slot's bytes, packed if that makes them fewer, and then a tag that covers them:
AES-GCM's with a key, and otherwise a checksum. Its libraries are imported only once needed.
"""

import contextlib
import hashlib
import math
import mmap
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128_digest

TAG_BYTES, SEED_BYTES = 16, 16
WORST_RATIO = 0.85  # Only 16-bit KV packs below this.
TRIAL_SECONDS, TRIAL_BYTES = 30.0, 1 << 20
LIBRARIES = "numpy", "zstandard", "cryptography.hazmat.primitives.ciphers.aead"
HUGE_PAGE = 2**21
SPARE_CORES = min(len(os.sched_getaffinity(0)) / 4, 8)


class Damaged(OSError):
    """It doesn't hold what was written."""


class Key:
    def __init__(self, secret: bytes) -> None:
        self._secret = hashlib.blake2b(secret, digest_size=32, person=b"pendra key").digest()
        self.id = self.digest(b"id", b"", 8)  # It tells keys apart, and nothing of them.

    def digest(self, purpose: bytes, data: bytes, size: int) -> bytes:
        return hashlib.blake2b(data, digest_size=size, key=self._secret, person=purpose).digest()


class Scratch(threading.local):
    """A buffer for each thread, aligned for direct I/O. No core dump holds it."""

    _view = memoryview(b"")

    def take(self, size: int) -> memoryview:
        if len(self._view) < size:
            memory = mmap.mmap(-1, -(-size // HUGE_PAGE) * HUGE_PAGE, mmap.MAP_PRIVATE)
            memory.madvise(mmap.MADV_DONTDUMP)
            with contextlib.suppress(OSError):  # Direct I/O is far slower into scattered pages.
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._view = memoryview(memory)
        return self._view[:size]


class _Planes(threading.local):
    """The high byte of a 16-bit value is its sign and exponent, which Huffman coding shortens."""

    def __init__(self) -> None:
        self.plain, self._high = Scratch(), Scratch()
        self._zstd: tuple[Any, Any] | None = None

    def _coders(self) -> tuple[Any, Any]:
        if self._zstd is None:
            import zstandard as z

            # With next to no matching, which finds nothing in KV.
            tuning = z.ZstdCompressionParameters(strategy=z.STRATEGY_FAST, hash_log=6, min_match=7)
            self._zstd = z.ZstdCompressor(compression_params=tuning), z.ZstdDecompressor()
        return self._zstd

    def pack(self, slot: memoryview, out: memoryview) -> int:
        """Returns its size, or 0 if it is no smaller."""
        import numpy as np

        values, half = np.frombuffer(slot, "<u2"), len(slot) // 2
        high = np.frombuffer(self._high.take(half), np.uint8)
        np.copyto(high, np.frombuffer(slot, np.uint8)[1::2])
        if len(coded := self._coders()[0].compress(high)) >= half:
            return 0
        np.copyto(np.frombuffer(out[:half], np.uint8), values, "unsafe")
        out[half : half + len(coded)] = coded
        return half + len(coded)

    def unpack(self, packed: memoryview, slot: memoryview) -> None:
        import numpy as np
        import zstandard

        half, values = len(slot) // 2, np.frombuffer(slot, "<u2")
        try:
            if zstandard.frame_content_size(packed[half:]) != half:
                raise Damaged("a block has the wrong size")
            high = np.frombuffer(self._coders()[1].decompress(packed[half:]), np.uint8)
        except zstandard.ZstdError as error:
            raise Damaged("a block can't be unpacked") from error
        np.multiply(high, np.uint16(256), out=values, dtype=np.uint16)
        np.bitwise_or(values, np.frombuffer(packed[:half], np.uint8), out=values)


_planes = _Planes()


def _copy(target: memoryview, source: memoryview) -> None:
    """Without the GIL, which a slice's assignment keeps."""
    import numpy as np

    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


class Codec:
    """For one file or object, whose pieces are numbered.

    `seed` holds `SEED_BYTES` random bytes, and whatever names the place. Each seed gets its own
    cipher key, so no nonce repeats however much a fleet writes, and no piece passes elsewhere.
    """

    def __init__(self, key: Key | None, seed: bytes) -> None:
        self._seed, self._cipher = xxh3_64_intdigest(seed), None
        if key is not None:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            self._cipher = AESGCM(key.digest(b"cipher", seed, 32))

    def encode(self, number: int, slot: memoryview, out: memoryview, packs: bool = False) -> int:
        """Returns the piece's size. `out` has room for the slot and `TAG_BYTES`."""
        staged = _planes.plain.take(len(slot)) if packs and self._cipher else out
        size = _planes.pack(slot, staged) if packs else 0
        plain = staged[:size] if size else slot
        end = len(plain) + TAG_BYTES
        if self._cipher:
            self._cipher.encrypt_into(number.to_bytes(12), plain, None, out[:end])
            return end
        if not size:
            _copy(out[: len(plain)], plain)
        out[len(plain) : end] = xxh3_128_digest(plain, self._seed ^ number)
        return end

    def decode(self, number: int, piece: memoryview, slot: memoryview) -> None:
        """Raises `Damaged`, and the slot then holds nothing of use."""
        size = len(piece) - TAG_BYTES
        if not len(slot) // 2 < size <= len(slot):
            raise Damaged("a block has the wrong size")
        is_packed, plain = size < len(slot), piece[:size]
        if self._cipher:
            from cryptography.exceptions import InvalidTag

            plain = _planes.plain.take(size) if is_packed else slot
            try:
                self._cipher.decrypt_into(number.to_bytes(12), piece, None, plain)
            except InvalidTag:
                raise Damaged("a block fails its authentication") from None
        elif xxh3_128_digest(plain, self._seed ^ number) != piece[size:]:
            raise Damaged("a block's checksum is wrong")
        elif not is_packed:
            _copy(slot, plain)
        if is_packed:
            _planes.unpack(plain, slot)


class Packing:
    """Decides whether to pack, by a trial now and then. Its threads may race, which is harmless."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._scratch = clock, Scratch()
        self._trials: dict[str, tuple[float, float]] = {}  # When, and the bytes a second saved.

    def pays(self, namespace: str, sample: memoryview, link_rate: float) -> bool:
        """Whether the spare cores take bytes off the link quicker than it would carry them."""
        tried_at, saving = self._trials.get(namespace, (-math.inf, 0.0))
        if link_rate > 1e9 * SPARE_CORES:  # No core saves that much, so spare the trial.
            return False
        if self._clock() - tried_at > TRIAL_SECONDS:
            sample = sample[:TRIAL_BYTES]
            _planes.pack(sample, out := self._scratch.take(len(sample)))  # It imports, untimed.
            began = time.thread_time()
            size = _planes.pack(sample, out)
            saved = len(sample) - size if 0 < size <= WORST_RATIO * len(sample) else 0
            saving = saved / max(time.thread_time() - began, 1e-6)
            self._trials[namespace] = self._clock(), saving
        return link_rate < saving * SPARE_CORES
