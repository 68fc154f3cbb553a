"""Hashes weight files once, in threads of its own, and remembers each by its identity."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from ...ipc.home import Home, locked
from ...rules.keys import digest_of
from ...rules.units import MIB, PAGE

SETTLED_SECONDS = 2  # A file this fresh could change again within one tick of its clock.
THREADS = 8  # They mostly wait for the drive, so the count of cores doesn't matter.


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


def _record_name(stamp: Stamp) -> str:
    """Without the device's number, which a new mount may change.

    To be mistaken for this one, a file on another drive would need its path, inode, size, times
    to the nanosecond, and sampled bytes. Images and buckets make up times in whole seconds, which
    tell too little, so there the device stays in.
    """
    with open(stamp.path, "rb", buffering=0) as file:
        samples = [os.pread(file.fileno(), PAGE, stamp.size * n // 8) for n in range(8)]
    known = stamp._replace(
        path=os.path.realpath(stamp.path), device=0 if stamp.ctime_ns % 10**9 else stamp.device
    )
    return digest_of({"file": known, "samples": xxhash.xxh3_128_hexdigest(b"".join(samples))})


def _content(stamp: Stamp, home: Home | None, wait: bool) -> str | None:
    """None if another is hashing it, and we may not wait."""
    if home is None:
        return _hash_file(stamp)
    record = home.state / "weights" / _record_name(stamp)
    with contextlib.ExitStack() as stack:
        try:
            home.create()
            record.parent.mkdir(0o700, exist_ok=True)
            stack.enter_context(locked(record, wait))
            if len(remembered := record.read_text(errors="replace")) == 32:
                return remembered
        except OSError as error:  # Without a home to remember in, it still hashes.
            if isinstance(error, BlockingIOError) and not wait:
                return None
        settled = time.time() - stamp.ctime_ns / 1e9 > SETTLED_SECONDS
        content = _hash_file(stamp)
        if settled:
            with contextlib.suppress(OSError):
                record.write_text(content)
        return content


def in_background(work: Callable[[], None]) -> threading.Thread | None:
    """None if no thread can start. Not in a pool, whose threads keep a process from exiting."""
    thread = threading.Thread(target=work, name="pendra-hash", daemon=True)
    with contextlib.suppress(RuntimeError):
        thread.start()
        return thread
    return None


def digest_files(stamps: Iterable[Stamp], home: Home | None) -> str:
    """Of their names and content, not their folder. Raises OSError if one has changed."""
    stamps = list(stamps)
    queue = deque((stamp, False) for stamp in dict.fromkeys(stamps))
    contents: dict[Stamp, str] = {}
    errors: list[Exception] = []

    def work() -> None:
        while not errors:
            try:
                stamp, wait = queue.popleft()
            except IndexError:
                return
            try:
                if content := _content(stamp, home, wait):
                    contents[stamp] = content
                else:  # Ranks share the work: wait for this file only when no other is left.
                    queue.append((stamp, True))
            except Exception as error:
                errors.append(error)

    helpers = [in_background(work) for _ in range(min(THREADS, len(queue)) - 1)]
    work()
    for helper in filter(None, helpers):
        helper.join()
    if errors:
        raise OSError(str(errors[0]) or repr(errors[0])) from errors[0]
    return digest_of({"files": [(Path(s.path).name, contents[s]) for s in stamps]})
