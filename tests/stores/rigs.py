"""What the contract's tests need of each kind of store. Add a rig here for a new one."""

import contextlib
import errno
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

from pendra_vllm.ipc.home import Home
from pendra_vllm.keeper.drives import HomeDrives
from pendra_vllm.rules.settings import resolve
from pendra_vllm.rules.units import PAGE, parse_size
from pendra_vllm.tiers.context import Context, TierStats
from pendra_vllm.tiers.disk.folder import Folder
from pendra_vllm.tiers.disk.runfile import read_header
from pendra_vllm.tiers.disk.store import DiskStore


class Rig:
    """The keeper's loop, with real threads and a clock that a test can move on."""

    is_local = True

    def __init__(self, in_each_thread=None):
        self.ahead, self.stats, self._ended = 0, TierStats(), deque()
        self._threads = ThreadPoolExecutor(8, initializer=in_each_thread)
        self.context = Context(self.now, lambda: time.time() + self.ahead, self, self.stats)

    def now(self):
        return time.monotonic() + self.ahead

    def run(self, lane, work, then):
        def job():
            try:
                self._ended.append((then, work()))
            except OSError as error:
                self._ended.append((then, error))

        self._threads.submit(job)

    def until(self, check, speed=0):
        """Turns the loop. `speed` is the seconds that each turn skips."""
        deadline = time.monotonic() + 20
        while not (result := check()):
            assert time.monotonic() < deadline, "it never came about"
            while self._ended:
                then, outcome = self._ended.popleft()
                then(outcome)
            self.govern()
            self.store.advance()
            self.ahead += speed
            time.sleep(0.001)
        return result

    def look_up(self, layout, keys):
        """For a store that has to be asked."""

    def recover(self):
        """Waits until a store that had failed is used again."""

    def close(self):
        self._threads.shutdown()


class EachItsOwnDrive(HomeDrives):
    def read(self, path):
        return replace(super().read(path), device=hash(path))


class DiskRig(Rig):
    folders, key_file = ("kvcache",), None

    def __init__(self, folder, cap="1GB", writes="unlimited"):
        super().__init__()
        self._home, sizes = Home(folder), {"disk_cap": cap, "disk_writes": writes}
        self._home.create()
        for name, text in sizes.items():  # They are for each drive.
            sizes[name] = (
                f"{size // len(self.folders)}B" if (size := parse_size(text.lower())) else text
            )
        named = {"cache_dir": ",".join(str(folder / name) for name in self.folders)}
        self._settings = resolve({}, sizes | named)
        drives = EachItsOwnDrive(self._home, will_write=True)
        self.store = DiskStore(self.context, drives, drives.used_folders())
        self.until(lambda: self.store.limit and self.store.status().is_indexed)

    def govern(self):
        self.store.keyring.follow(self.key_file)
        self.store.folders.govern(self._settings, self._home.cache_dirs(self._settings), True, True)
        self.store.folders.size(0)

    def at_rest(self):
        """Every byte that the store holds."""
        found = b""
        for path in self._home.path.rglob("*.kv"):
            with contextlib.suppress(FileNotFoundError):
                found += self._readable(path)
        return found

    def _readable(self, path):
        return path.read_bytes()

    def flip_a_byte(self):
        (path,) = self._home.path.rglob("*.kv")
        content = bytearray(path.read_bytes())
        content[-PAGE - 1] ^= 1  # Before any padding.
        path.write_bytes(content)

    def failing(self):
        def fail(*_):
            raise OSError(errno.EIO, "Input/output error")

        return patch.multiple(Folder, read=fail, write=fail, delete=fail)

    @contextlib.contextmanager
    def hanging(self):
        def held(call):
            return lambda *args: gate.wait() and call(*args)

        gate = threading.Event()
        with patch.multiple(
            Folder, **{n: held(getattr(Folder, n)) for n in ("read", "write", "delete")}
        ):
            try:
                yield
            finally:
                gate.set()

    def close(self):
        super().close()
        for index in self.store.folders.indexes:
            index.folder.close()


class KeyedDiskRig(DiskRig):
    def __init__(self, folder, **limits):
        self.key_file = folder / "key"
        self.key_file.write_text("k" * 32)
        super().__init__(folder, **limits)

    def _readable(self, path):
        """With the block keys that its key shows, in place of its first bytes."""
        with path.open("rb") as file:
            header, _ = read_header(file.fileno(), path.stat().st_size, self.store.keyring.key)
            content, keys = file.read(), b"".join(header.keys)
        assert header.keys[0] not in content
        return keys + content[len(keys) :]


class TwoDrivesRig(DiskRig):
    folders = ("one", "two")


RIGS = [DiskRig, KeyedDiskRig, TwoDrivesRig]
