"""The one subfolder of `cache_dir` that is ours. Its methods block, so they run in threads."""

import contextlib
import errno
import fcntl
import math
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..base import Extent
from ..codec import Key
from . import runfile
from .runfile import FORMAT_VERSION, Encoding, Header, Locked

SUBFOLDER = "pendra-kv-store"
FILES_PER_BIN = 128  # Their names fit one directory block.
_SUFFIX = ".kv"


class Run(Extent, eq=False, gc=False):
    checksums: bytes
    name: str  # Its path inside the folder.
    size: int
    used_at: float  # Kept as the file's access time.
    read_at: float  # Kept as its modification time.
    encoding: Encoding | None = None

    @property
    def is_encrypted(self) -> bool:
        return bool(self.encoding and self.encoding.key)


class Scan(msgspec.Struct):
    """Of one bin."""

    runs: list[Run] = []
    damaged: int = 0
    unreadable: int = 0
    unreadable_bytes: int = 0
    locked: int = 0  # Of the unreadable, those that only lack their key.
    oldest: float = math.inf  # Of the unreadable, by the wall clock.
    is_measured: bool = True  # Not if its files can't even be listed.
    error: OSError | None = None  # Of the last that was unreadable.


class FolderBusy(OSError):
    pass


def is_lost(error: OSError) -> bool:
    """Whether it shows that the file is gone or wrong. Any other error may pass."""
    no_file = (errno.ENOENT, errno.ELOOP, errno.ESPIPE, errno.EISDIR)
    return isinstance(error, runfile.Damaged) or error.errno in no_file


def make_private(folder: Path) -> None:
    """`mkdir -p` with 0700 all the way, which `parents=True` doesn't give."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def describe(runs: Path, name: str, key: Key | None) -> Run:
    fd = os.open(runs / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG((found := os.fstat(fd)).st_mode):
            raise runfile.Damaged("it is no plain file")
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # No read-ahead into the blocks.
        try:
            header, encoding = runfile.read_header(fd, found.st_size, key)
        finally:
            with contextlib.suppress(OSError):  # Indexing it isn't using it.
                if os.fstat(fd).st_atime_ns != found.st_atime_ns:
                    os.utime(fd, ns=(found.st_atime_ns, found.st_mtime_ns))
    finally:
        os.close(fd)
    described = header.layout, header.salt, header.keys, header.checksums
    return Run(*described, name, found.st_size, found.st_atime, found.st_mtime, encoding)


def runs_in(cache_dir: Path, key: Key | None, locked: list[int] | None = None) -> Iterator[Run]:
    """Those that can be read. It takes no lock, and deletes nothing.

    `locked` gets the size of each that was saved under another key.
    """
    for path in (runs := cache_dir / SUBFOLDER / f"v{FORMAT_VERSION}").glob(f"*/*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            try:
                yield describe(runs, f"{path.parent.name}/{path.name}", key)
            except Locked:
                if locked is not None:
                    locked.append(path.stat().st_size)


class Folder:
    """Holds the folder's lock until it is closed."""

    # Set as it is opened. Under another key it is opened afresh.
    key: Key | None = None
    wants_key: bool = False

    def __init__(self, cache_dir: Path) -> None:
        self.root = cache_dir / SUBFOLDER
        self._runs = self.root / f"v{FORMAT_VERSION}"
        self._bin, self._files_in_bin = "", FILES_PER_BIN
        make_private(self.root)
        self._lock = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.chmod(self._lock, 0o700)
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise FolderBusy("another keeper is using it") from error
            raise

    def close(self) -> None:
        os.close(self._lock)

    def is_intact(self) -> bool:
        """False once someone has removed or replaced it."""
        return self.root.exists() and os.path.samestat(os.fstat(self._lock), self.root.stat())

    def list_bins(self) -> list[str]:
        """Also reclaims what a later release left, after a downgrade."""
        for entry in self.root.iterdir():
            if re.fullmatch(r"v\d+", entry.name) and int(entry.name[1:]) > FORMAT_VERSION:
                shutil.rmtree(entry, ignore_errors=True)
        make_private(self._runs)
        return [e.name for e in os.scandir(self._runs) if e.is_dir(follow_symlinks=False)]

    def scan_bin(self, bin_name: str, is_known: Callable[[str], bool], stale_before: float) -> Scan:
        """Deletes what is damaged or unfinished, and what is unreadable and older than that."""
        scan, doomed = Scan(), []
        with contextlib.suppress(FileNotFoundError):  # It went with its last file.
            for file in os.listdir(self._runs / bin_name):
                stem, suffix = os.path.splitext(name := f"{bin_name}/{file}")
                if is_known(stem + _SUFFIX):
                    continue
                if suffix == runfile.TEMPORARY_SUFFIX or (
                    suffix == _SUFFIX and not self._scan_file(name, scan, stale_before)
                ):
                    doomed.append(name)
        try:
            self.delete(doomed, [bin_name])
        except OSError as error:
            scan.unreadable, scan.error = scan.unreadable + len(doomed), error.with_traceback(None)
            scan.damaged = 0  # Or each retry would count them again.
        return scan

    def _scan_file(self, name: str, scan: Scan, stale_before: float) -> bool:
        """Whether it stays."""
        try:
            run = self._describe(name)
            if self.wants_key and run.encoding and not run.is_encrypted:
                if self.key:  # Anybody could have made it, and anybody can read it.
                    return False
                raise Locked("it was packed with no key")
            scan.runs.append(run)
        except FileNotFoundError:
            pass
        except OSError as error:
            if is_lost(error):
                scan.damaged += 1
                return False
            with contextlib.suppress(OSError):
                if (found := os.lstat(self._runs / name)).st_mtime < stale_before:
                    return False
                scan.unreadable_bytes += found.st_size
                scan.oldest = min(scan.oldest, found.st_mtime)
            scan.locked += isinstance(error, Locked)
            scan.unreadable, scan.error = scan.unreadable + 1, error.with_traceback(None)
        return True

    def _describe(self, name: str) -> Run:
        return describe(self._runs, name, self.key)

    def next_name(self) -> str:
        """Doesn't block."""
        if self._files_in_bin == FILES_PER_BIN:
            self._bin, self._files_in_bin = secrets.token_hex(8), 0
        self._files_in_bin += 1
        return f"{self._bin}/{self._files_in_bin}{_SUFFIX}"

    def write(self, run: Run, shards: Sequence[Sequence[memoryview]], packs: bool = False) -> Run:
        """Returns the run as it was written. The size that was planned is only an upper bound."""
        path, described = self._runs / run.name, (run.layout, run.salt, run.keys)

        def write() -> Run:
            if not (self.key or packs):
                header = runfile.write_run(path, *described, shards)
                return replace(run, checksums=header.checksums, size=runfile.file_size(*described))
            header, how, size = runfile.write_encoded(path, *described, shards, self.key, packs)
            return replace(run, checksums=header.checksums, encoding=how, size=size)

        try:
            return write()
        except FileNotFoundError:  # A new bin, or one that went with its last file.
            self._runs.mkdir(0o700, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            return write()

    def read(self, run: Run, shard: int, first: int, slots: Sequence[memoryview]) -> None:
        path = f"{self._runs}/{run.name}"
        header = Header(run.layout, run.salt, run.keys, run.checksums)
        if run.encoding:
            runfile.read_encoded(path, header, run.encoding, run.size, shard, first, slots)
        else:
            runfile.read_blocks(path, header, run.size, shard, first, slots)

    def stamp(self, runs: Iterable[Run], wall_ahead: float) -> list[Run]:
        """Records their times for the next start. Returns those whose files are gone."""
        gone = []
        for run in runs:
            times = run.used_at + wall_ahead, run.read_at + wall_ahead
            try:
                os.utime(self._runs / run.name, times)
            except FileNotFoundError:
                gone.append(run)
        return gone

    def delete(self, names: Sequence[str], bins: Iterable[str] = ()) -> None:
        for name in names:
            (self._runs / name).unlink(missing_ok=True)
        for bin_name in {*bins, *(name.split("/")[0] for name in names)} - {self._bin}:
            with contextlib.suppress(OSError):  # It isn't empty.
                (self._runs / bin_name).rmdir()
