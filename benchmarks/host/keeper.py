"""The real keeper, on modelled memory and a modelled drive. Segments and files stay sparse.

Faulting pages in, reading and writing take their time, but no CPU; checksums take neither.
"""

import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from pendra_vllm.keeper import host as readings
from pendra_vllm.keeper import server
from pendra_vllm.keeper.home import Home, own_variables
from pendra_vllm.rules.budgets import Capacity
from pendra_vllm.rules.units import GB
from pendra_vllm.tiers import runfile, segment
from tests.support.host import Host, eventually

from . import hosts


def _slowness(home: Home) -> Path:
    return home.path / "slowness"


def set_slowness(host: Host, factor: float) -> None:
    """Memory and the drive take this many times their modelled time, from a moment on."""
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


def main() -> None:
    home, real_digest = Home.from_environ(), runfile.xxh3_64_digest
    looked_at, factor, drive_free_at = -math.inf, 1.0, 0.0

    def slowness() -> float:
        nonlocal looked_at, factor
        if time.monotonic() - looked_at > 0.1 and _slowness(home).exists():
            looked_at, factor = time.monotonic(), float(_slowness(home).read_text())
        return factor

    def fault_in(of: segment.Segment, shard: int, offset: int) -> None:
        size = min(of.slots * of.slot_bytes[shard] - offset, segment._PIECE_BYTES)
        if seconds := slowness() * size / hosts.FAULT_RATE:
            time.sleep(seconds)

    def transfer(fd: int, buffers: Sequence[memoryview], offset: int, *, write: bool) -> int:
        nonlocal drive_free_at
        end = offset + (size := sum(map(len, buffers)))
        if not offset:  # The header is real, so that a restart finds the file.
            with open(f"/proc/self/fd/{fd}", "r+b") as file:
                file.write(buffers[0])
            return end
        if write:
            os.ftruncate(fd, end)
        if seconds := slowness() * size / hosts.DRIVE_RATE:
            drive_free_at = max(drive_free_at, time.monotonic()) + seconds
            time.sleep(max(drive_free_at - time.monotonic(), 0))
        return end

    segment.Segment.fault_in = fault_in
    runfile._transfer = transfer
    runfile.xxh3_64_digest = lambda data: real_digest(b"" if type(data) is memoryview else data)
    readings.read_memory = lambda _: Capacity(4000 * GB, 2000 * GB)
    readings.read_drive = lambda _: Capacity(8000 * GB, 8000 * GB)

    server.THREADS |= server.threads_for(hosts.CORES)
    server.run(home, own_variables())


if __name__ == "__main__":
    main()
