"""The real keeper, on modelled memory and a modelled drive. Segments and files stay sparse.

Faulting pages in, reading and writing take their time, but no CPU; checksums take neither.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from pendra_vllm import host as readings
from pendra_vllm.ipc.home import Home, own_variables
from pendra_vllm.keeper import server
from pendra_vllm.keeper.server import TICK_SECONDS
from pendra_vllm.keeper.threads import threads_for
from pendra_vllm.rules.budgets import Capacity
from pendra_vllm.rules.units import GB
from pendra_vllm.tiers.disk import runfile
from pendra_vllm.tiers.ram import segment
from tests.support.host import Host, eventually

from . import hosts


def _slowness(home: Home) -> Path:
    return home.path / "slowness"


def set_slowness(host: Host, factor: float) -> None:
    """The keeper's surroundings take this many times their modelled time, from a moment on."""
    (new := host.home.path / "slowness.new").write_text(str(factor))
    new.rename(_slowness(host.home))


@contextlib.contextmanager
def instant(host: Host) -> Iterator[None]:
    set_slowness(host, 0)
    yield
    set_slowness(host, 1)


@contextlib.contextmanager
def running(host: Host, ram_bytes: int) -> Iterator[psutil.Process]:
    env = host.env | {"PENDRA_KV_RAM": f"{ram_bytes}B", "PENDRA_KV_DISK_WRITES": "unlimited"}
    with host.home.log_file.open("ab") as log:
        process = subprocess.Popen([sys.executable, "-m", __name__], env=env, stderr=log)
    try:
        eventually(lambda: (status := host.status()) and status.indexed, 60, "the keeper")
        yield psutil.Process(process.pid)
    finally:
        process.kill()
        process.wait()


def cpu_seconds(process: psutil.Process) -> float:
    """Of all of its threads, to the nanosecond."""
    tasks = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in tasks) / 1e9


class Surroundings:
    """The keeper's clock, memory and drive. All slow down with a benchmark that can't keep pace."""

    def __init__(self, home: Home) -> None:
        self._file, self._transfer = _slowness(home), runfile._transfer
        self._slowness, self._drive_free_at = 1.0, 0.0
        self._now = self._looked_at = time.time()

    def _look(self) -> None:
        if (seconds := time.time() - self._looked_at) > 0.1:
            self._now += seconds / max(self._slowness, 1)
            self._looked_at += seconds
            self._slowness = float(self._file.read_text())
            server.TICK_SECONDS = TICK_SECONDS * max(self._slowness, 1)

    def time(self) -> float:
        self._look()
        return self._now + (time.time() - self._looked_at) / max(self._slowness, 1)

    def fault_in(self, shard: int, offset: int, size: int) -> None:
        if self._slowness:
            time.sleep(self._slowness * size / hosts.FAULT_RATE)

    def transfer(self, fd: int, buffers: Sequence[memoryview], offset: int, *, write: bool) -> None:
        size = sum(map(len, buffers))
        if write:  # The header is real, so that a restart finds the file.
            self._transfer(fd, buffers[:1], offset, write=True)
            os.ftruncate(fd, size)
        if seconds := self._slowness * size / hosts.DRIVE_RATE:
            self._drive_free_at = max(self._drive_free_at, time.monotonic()) + seconds
            time.sleep(max(self._drive_free_at - time.monotonic(), 0))


def main() -> None:
    home, digest = Home.from_environ(), runfile.xxh3_64_digest
    around = Surroundings(home)
    readings.steady_time = around.time
    segment.Segment.fault_in, runfile._transfer = around.fault_in, around.transfer
    runfile.xxh3_64_digest = lambda data: digest(b"" if type(data) is memoryview else data)
    readings.read_memory = lambda _: Capacity(4000 * GB, 2000 * GB)
    readings.read_drive = lambda _: Capacity(8000 * GB, 8000 * GB)
    server.THREADS |= threads_for(hosts.CORES)
    server.run(home, own_variables())


if __name__ == "__main__":
    main()
