"""Readings of the host: the memory that this process may use, and a folder's drive."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from ..rules.budgets import Capacity

_CGROUP_FILES = {  # Limits, usage, and the page cache that can be reclaimed.
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "cgroup": (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def memory_cgroups(proc: Path = Path("/proc/self")) -> list[tuple[str, Path]]:
    """The kind and folder of this process's cgroup, and of each above it that it can see."""
    memberships = {}
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = Path(path)
    found = []
    for line in (proc / "mountinfo").read_text().splitlines():
        mount, _, source = line.partition(" - ")
        (root, point), (kind, *_, options) = mount.split()[3:5], source.split()
        if kind in memberships and (kind == "cgroup2" or "memory" in options.split(",")):
            own = memberships[kind]
            inside = own.relative_to(root) if own.is_relative_to(root) else Path()
            found += [(kind, Path(point, step)) for step in (inside, *inside.parents)]
    return found


def _cgroup_limits(cgroups: list[tuple[str, Path]], machine_total: int) -> Iterator[Capacity]:
    for kind, folder in cgroups:
        limit_files, usage_file, reclaimable = _CGROUP_FILES[kind]
        try:
            texts = [(folder / name).read_text().strip() for name in limit_files]
            limit = min((int(text) for text in texts if text != "max"), default=machine_total)
            if limit >= machine_total:
                continue
            usage = int((folder / usage_file).read_text())
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        except OSError:  # The root has no such files, nor has a cgroup without the controller.
            continue
        yield Capacity(limit, limit - usage + sum(int(stat.get(name, 0)) for name in reclaimable))


def read_memory(cgroups: list[tuple[str, Path]]) -> Capacity:
    machine = psutil.virtual_memory()
    limits = [Capacity(machine.total, machine.available), *_cgroup_limits(cgroups, machine.total)]
    return Capacity(min(limit.total for limit in limits), min(limit.free for limit in limits))


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def read_drive(folder: Path) -> Capacity | None:
    try:
        usage = psutil.disk_usage(str(nearest_existing(folder)))
    except OSError:
        return None
    return Capacity(usage.total, usage.free) if usage.total else None
