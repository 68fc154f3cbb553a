"""The content of weight files: hashed once, then remembered by the file's identity."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..keeper.home import Home, locked
from ..rules.keys import digest_of
from ..rules.units import MIB

SETTLED_SECONDS = 2  # A file this fresh could change again within one tick of its clock.


class Stamp(NamedTuple):
    path: str
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int  # The one that a writer can't set back.

    @classmethod
    def of(cls, path: str | Path) -> "Stamp":
        s = os.stat(path)
        return cls(
            os.path.abspath(path), s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns
        )

    def is_current(self) -> bool:
        try:
            return Stamp.of(self.path) == self
        except OSError:
            return False


def _hash_file(stamp: Stamp) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(4 * MIB))
    with open(stamp.path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    if not stamp.is_current():
        raise OSError(f"{stamp.path} changed while it was in use")
    return digest.hexdigest()


def _content(stamp: Stamp, home: Home) -> str:
    record = home.state / "weights" / digest_of({"file": stamp[1:]})
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Without a home to remember in, it still hashes.
            home.create()
            record.parent.mkdir(0o700, exist_ok=True)
            stack.enter_context(locked(record))  # Ranks share the work.
            if len(remembered := record.read_text(errors="replace")) == 32:
                return remembered
        settled = time.time() - stamp.ctime_ns / 1e9 > SETTLED_SECONDS
        content = _hash_file(stamp)
        if settled:
            with contextlib.suppress(OSError):
                record.write_text(content)
        return content


def digest_files(stamps: Iterable[Stamp], home: Home) -> str:
    """Of their names and content, not their folder. Raises OSError if one has changed."""
    return digest_of({"files": [(Path(s.path).name, _content(s, home)) for s in stamps]})
