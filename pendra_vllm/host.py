"""Reads the host's memory, drives and clock, in any thread. Reading a drive may hang."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from .rules.budgets import Capacity

_CGROUP_FILES = {  # Limits, usage, and the page cache that can be reclaimed.
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "cgroup": (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


def steady_time() -> float:
    """It never steps, and runs on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _lines(path: Path) -> list[str]:
    """A missing file has none: kernels and sandboxes each leave out some of these."""
    try:
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    except OSError:
        return []


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def memory_cgroups(proc: Path = Path("/proc/self")) -> list[tuple[str, Path]]:
    """The kind and folder of this process's cgroup, and of each above it that it can see."""
    memberships = {}
    for line in _lines(proc / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = Path(path)
    found = []
    for line in _lines(proc / "mountinfo"):
        mount, _, source = line.partition(" - ")
        root, point = map(_unescape, mount.split(" ")[3:5])
        kind, *_, options = source.split(" ")
        if kind in memberships and (kind == "cgroup2" or "memory" in options.split(",")):
            own = memberships[kind]
            inside = own.relative_to(root) if own.is_relative_to(root) else Path()
            found += [(kind, Path(point, step)) for step in (inside, *inside.parents)]
    return found


def _cgroup_limits(cgroups: list[tuple[str, Path]], machine_total: int) -> Iterator[Capacity]:
    for kind, folder in cgroups:
        limit_files, usage_file, reclaimable = _CGROUP_FILES[kind]
        texts = [text for name in limit_files for text in _lines(folder / name) if text != "max"]
        if not texts:
            continue
        stat = dict(line.split() for line in _lines(folder / "memory.stat"))
        # On v1, this is the one trace of a limit above the container, such as its pod's.
        inherited = int(stat.get("hierarchical_memory_limit", machine_total))
        if (limit := min(inherited, *map(int, texts))) >= machine_total:
            continue
        usage = sum(map(int, _lines(folder / usage_file)))
        yield Capacity(limit, limit - usage + sum(int(stat.get(name, 0)) for name in reclaimable))


def read_memory(cgroups: list[tuple[str, Path]]) -> Capacity:
    machine = psutil.virtual_memory()
    limits = [Capacity(machine.total, machine.available), *_cgroup_limits(cgroups, machine.total)]
    return Capacity(min(limit.total for limit in limits), min(limit.free for limit in limits))


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def mount_of(folder: Path) -> tuple[str, str]:
    """Its mount point and file system. Of two mounts on one point, the later shows."""
    real = folder.resolve()
    above = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    nearest = max(reversed(above), key=lambda m: len(m.mountpoint), default=None)
    return (nearest.mountpoint, nearest.fstype) if nearest else ("/", "unknown")


def is_in_memory(file_system: str) -> bool:
    return file_system in _IN_MEMORY


def read_drive(folder: Path) -> Capacity | None:
    try:
        usage = psutil.disk_usage(str(existing := nearest_existing(folder)))
        in_memory = is_in_memory(mount_of(existing)[1])
        device = existing.stat().st_dev
    except OSError:
        return None
    if in_memory and not usage.total:  # It has no size of its own.
        return Capacity(total := psutil.virtual_memory().total, total, True, device)
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ  # The kubelet gives it to every container.
    return Capacity(usage.total, usage.free, in_memory, device, in_pod) if usage.total else None
