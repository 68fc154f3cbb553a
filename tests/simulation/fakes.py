"""The keeper's surroundings, under the simulation's control. Segments and files are real."""

import errno
import os
from unittest.mock import patch

from pendra_vllm.rules.budgets import Capacity
from pendra_vllm.rules.units import GIB
from pendra_vllm.tiers.disk.folder import SUBFOLDER, Folder

DISK_FAULTS = {"full": errno.ENOSPC, "read-only": errno.EROFS, "broken": errno.EIO}
DISK_FAULTS["out of descriptors"] = errno.EMFILE
UNREADABLE = ("broken", "out of descriptors")


class Jobs:
    """Work runs, and is reported, whenever the simulation says: in any order, or never."""

    def __init__(self):
        self.unstarted = []
        self.unreported = []

    def run(self, lane, work, then):
        self.unstarted.append((lane, work, then))

    def start(self, index):
        _, work, then = self.unstarted.pop(index)
        try:
            result = work()
        except OSError as error:
            result = error.with_traceback(None)
        self.unreported.append((then, result))

    def report(self, index):
        then, result = self.unreported.pop(index)
        then(result)


class Killed(BaseException):
    pass


class Drive:
    def __init__(self, random, check_write):
        self.fault = None
        self.folders = []
        self.damaged = set()  # The names of the only files that may be deleted as such.
        self._random = random
        self._check_write = check_write

    def _fail_if(self, *faults):
        if self.fault in faults:
            raise OSError(DISK_FAULTS[self.fault], self.fault)

    def _sometimes_fail(self):
        if self._random.random() < 0.3:
            self._fail_if(*UNREADABLE)

    def _write(self, real, fd, buffers, offset):
        if self._random.random() < 0.5:
            self._fail_if("full", "broken")
            if self.fault == "killed":
                raise Killed
        if self.fault == "short":
            buffers = [buffers[0][: self._random.choice((512, 1000, 4096))]]
        return real(fd, buffers, offset)

    def read(self, path):
        return Capacity(100 * GIB, 50 * GIB)

    def open(self, cache_dir, create):
        if not create and not (cache_dir / SUBFOLDER).is_dir():
            return None
        drive, pwritev = self, os.pwritev

        class FaultyFolder(Folder):
            def write(self, run, shards, packs=False):
                drive._check_write(run, shards)
                drive._fail_if("read-only")
                with patch("os.pwritev", lambda *args: drive._write(pwritev, *args)):
                    return super().write(run, shards, packs)

            def read(self, *args):
                drive._fail_if(*UNREADABLE)
                super().read(*args)

            def list_bins(self):
                drive._sometimes_fail()
                return super().list_bins()

            def scan_bin(self, name, is_known, stale_before):
                drive._sometimes_fail()
                self.stale_before = stale_before  # What can't be read still expires.
                return super().scan_bin(name, is_known, stale_before)

            def _describe(self, name):
                drive._sometimes_fail()
                return super()._describe(name)

            def delete(self, names, bins=()):
                if not bins:
                    drive._fail_if("read-only")
                else:
                    good = {name for name in names if name.endswith(".kv")} - drive.damaged
                    good = [
                        x for x in good if (self._runs / x).stat().st_mtime >= self.stale_before
                    ]
                    assert not good, "a scan deleted a good file"
                super().delete(names, bins)

            def close(self):
                drive.folders.remove(self)
                super().close()

        self.folders.append(folder := FaultyFolder(cache_dir))
        return folder
