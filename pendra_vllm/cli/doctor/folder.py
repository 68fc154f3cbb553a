"""The doctor's checks of the cache folder and its drive."""

import contextlib
import mmap
import os
import stat
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ... import host
from ...admin.config import show_cap
from ...admin.effect import InEffect, limits
from ...admin.offline import real_folders, without_keeper
from ...ipc.drives import show_key
from ...rules.budgets import DiskBudget
from ...rules.units import MIB, show_size
from ...tiers.disk.folder import SUBFOLDER
from .finding import Finding

_NETWORK = ("nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "beegfs", "gluster", "9p", "fuse")
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io")
_MOVE = "Point cache_dir at a local NVMe drive: pendra-vllm config set cache_dir FOLDER"
PROBE_READS, PROBE_READ_BYTES = 16, 8 * MIB
SLOW_BYTES_PER_SECOND = 500 * 10**6


def judge_drive(point: str, kind: str, in_container: bool) -> Finding:
    if host.is_in_memory(kind):
        return Finding("drive", "warn", f"{point} is {kind}, so its files take RAM", _MOVE)
    if kind == "overlay" or (in_container and point == "/"):
        text = "the container's own layer, so copies go when the container does"
        fix = "Mount a volume at PENDRA_VLLM_HOME, or at cache_dir."
        return Finding("drive", "warn", text, fix)
    if kind.startswith(_NETWORK):
        text = f"{point} is {kind}: over a network, loads are slow and copies leave this host"
        return Finding("drive", "warn", text, _MOVE)
    shared = "shared with the system" if point == "/" else "a drive or volume of its own"
    return Finding("drive", "ok", f"{kind} at {point}, {shared}")


def measure_reads(folder: Path) -> float:
    """Bytes a second, read as the keeper reads. The file has no name, so nothing is left."""
    fd = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT, 0o600)
    try:
        buffers = [mmap.mmap(-1, PROBE_READ_BYTES) for _ in range(PROBE_READS)]
        offsets = range(0, PROBE_READS * PROBE_READ_BYTES, PROBE_READ_BYTES)
        noise = os.urandom(PROBE_READ_BYTES)  # Some drives don't really store zeros.
        for buffer, offset in zip(buffers, offsets, strict=True):
            buffer.write(noise)
            os.pwrite(fd, buffer, offset)
        with ThreadPoolExecutor(8) as threads:
            began = time.perf_counter()
            size = sum(threads.map(lambda b, at: os.preadv(fd, [b], at), buffers, offsets))
            return size / (time.perf_counter() - began)
    finally:
        os.close(fd)


def check_folder(effect: InEffect) -> Iterator[Finding]:
    caps = limits(effect, effect.settings)[1]
    for folder in real_folders(effect.home, effect.settings).values():
        yield from _check_one(folder, caps.get(folder))
    key = (effect.status or without_keeper(effect.home)).key
    if lines := show_key(key):
        is_well = not (key.problem or key.file_problem)
        detail, fix = " ".join(lines), "Point key_file at the key that the copies were saved under."
        yield Finding("key", "ok", detail) if is_well else Finding("key", "warn", detail, fix)
    with contextlib.suppress(OSError):
        if key.file and os.stat(key.file).st_mode & stat.S_IROTH:
            yield Finding("key", "warn", f"others may read {key.file}", f"chmod 600 {key.file}")


def _check_one(folder: Path, cap: DiskBudget | None) -> Iterator[Finding]:
    """It has no cap if an earlier folder is on the same drive."""
    store = folder / SUBFOLDER
    existing = host.nearest_existing(store)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        fix = f"Make {existing} a folder that this user may write to, or change cache_dir."
        yield Finding("cache folder", "fail", f"{folder} can't be written to", fix)
        return
    if existing == store and stat.S_IMODE(store.stat().st_mode) & 0o077:
        yield Finding("cache folder", "warn", f"others may enter {store}", f"chmod 700 {store}")
    else:
        yield Finding("cache folder", "ok", str(folder))
    yield judge_drive(*host.mount_of(existing), any(map(os.path.exists, _CONTAINER_MARKS)))

    if cap is None:
        text = f"{folder} is on one drive with another cache folder, so they share its cap"
        yield Finding("disk cap", "warn", text, "Name one folder for each drive in cache_dir.")
        return
    words = show_cap(cap)
    if not cap.limit:
        fix = "Free some space, set disk_cap, or move cache_dir."
        yield Finding("disk cap", "warn", words, fix)
        return
    yield Finding("disk cap", "ok", words)
    if host.is_in_memory(host.mount_of(existing)[1]):  # The probe would take memory.
        return
    try:
        speed = measure_reads(existing)
    except OSError as error:
        text = f"can't be measured with direct I/O: {error.strerror}"
        yield Finding("read speed", "warn", text, _MOVE)
        return
    text = f"{show_size(int(speed), decimal=True)}/s"
    if speed < SLOW_BYTES_PER_SECOND:
        yield Finding("read speed", "warn", f"{text}; a GPU may compute faster than that", _MOVE)
    else:
        yield Finding("read speed", "ok", text)
