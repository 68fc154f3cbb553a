"""Memory readings, from made-up /proc and cgroup trees."""

import os
from types import SimpleNamespace

import psutil
import pytest

from pendra_vllm.host import memory_cgroups, read_drive, read_memory
from pendra_vllm.rules.budgets import Capacity

GIB = 2**30
MACHINE = (100, 90)  # All sizes are in GiB.
V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,memory"


def v2(limit=None, used=0, high=None, cache=0):
    half = cache * GIB // 2
    return {
        "memory.max": limit * GIB if limit else "max",
        "memory.high": high * GIB if high else "max",
        "memory.current": used * GIB,
        # `file` counts shared memory, such as the RAM tier, which can't be reclaimed.
        "memory.stat": f"file {used * GIB}\nactive_file {half}\ninactive_file {half}",
    }


def v1(limit=None, used=0, cache=0, inherited=None):
    half, own = cache * GIB // 2, limit * GIB if limit else 2**63 - 4096
    return {
        "memory.limit_in_bytes": own,
        "memory.usage_in_bytes": used * GIB,
        "memory.stat": f"total_cache {used * GIB}\ntotal_active_file {half}\n"
        f"total_inactive_file {half}\n"
        f"hierarchical_memory_limit {inherited * GIB if inherited else own}",
    }


def without(name, files):
    return {key: value for key, value in files.items() if key != name}


@pytest.fixture
def read(tmp_path, monkeypatch):
    machine = SimpleNamespace(total=MACHINE[0] * GIB, available=MACHINE[1] * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)

    def read(membership, kind, tree, root="/"):
        for folder, files in tree.items():
            (path := tmp_path / "memory" / folder).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (path / name).write_text(f"{value}\n")
        mounts = (
            "20 1 8:1 / /media/caf\udce9 rw - vfat /dev/sda1 rw\n"  # A name that isn't UTF-8.
            f"21 1 0:20 / {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
            f"22 1 0:21 {root} {tmp_path}/memory rw shared:9 master:2 - {kind}\n"
        )
        (tmp_path / "mountinfo").write_bytes(os.fsencode(mounts))
        if membership:
            (tmp_path / "cgroup").write_text(f"{membership}\n")
        memory = read_memory(memory_cgroups(tmp_path))
        return memory.total / GIB, memory.free / GIB

    return read


@pytest.mark.parametrize(
    ("parent", "own", "expected"),
    [
        (v2(), v2(), MACHINE),
        (v2(), v2(200, 5), MACHINE),
        (v2(), v2(16, 4), (16, 12)),
        (v2(), v2(99, 1), (99, 90)),  # The machine has less free than the cgroup.
        (v2(8, 5), v2(16, 4), (8, 3)),
        (v2(32, 31), v2(16, 4), (16, 1)),  # A sibling has filled the parent.
        (v2(), v2(16, 4, high=10), (10, 6)),
        (v2(high=10, used=12), v2(), (10, -2)),
        (v2(), v2(16, 16, cache=10), (16, 10)),  # Page cache isn't pressure.
        (v2(8, 5), {}, (8, 3)),  # The controller isn't enabled further down.
        (v2(), without("memory.high", v2(16, 4)), (16, 12)),  # Sandboxes offer only some files.
        (v2(), without("memory.stat", v2(16, 4)), (16, 12)),
    ],
)
def test_v2(read, parent, own, expected):
    assert read("0::/pod/own", V2, {"pod": parent, "pod/own": own, "other": v2(1)}) == expected


@pytest.mark.parametrize(
    ("parent", "own", "expected"),
    [
        (v1(), v1(), MACHINE),
        (v1(), v1(16, 16, cache=10), (16, 10)),
        (v1(8, 5), v1(16, 4, inherited=8), (8, 3)),
    ],
)
def test_v1(read, parent, own, expected):
    membership = "5:cpu,cpuacct:/other\n4:memory:/pod/own\n1:name=systemd:/other\n0::/other"
    assert read(membership, V1, {"pod": parent, "pod/own": own, "other": v1(1)}) == expected


@pytest.mark.parametrize(
    ("membership", "kind", "root", "tree"),
    [
        ("0::/", V2, "/", {"": v2(16, 4)}),
        ("4:memory:/docker/abc", V1, "/docker/abc", {"": v1(16, 4)}),
        ("4:memory:/", V1, "/docker/abc", {"": v1(16, 4)}),
        ("4:memory:/docker/abc/job", V1, "/docker/abc", {"": v1(32, 4), "job": v1(16, 4)}),
        ("4:memory:/pod/abc", V1, "/pod/abc", {"": v1(None, 4, inherited=16)}),
        ("0::/a\\x2db.scope/job:1", V2, "/a\\134x2db.scope", {"": v2(), "job:1": v2(16, 4)}),
    ],
)
def test_a_container_sees_only_part_of_the_tree(read, membership, kind, root, tree):
    assert read(membership, kind, tree, root) == (16, 12)


def test_a_kernel_without_cgroups(read):
    assert read(None, "tmpfs tmpfs rw", {}) == MACHINE


def test_a_folder_yet_to_be_made_is_on_its_parents_drive(tmp_path, monkeypatch):
    drives = {str(tmp_path): SimpleNamespace(total=100, free=40)}
    monkeypatch.setattr(psutil, "disk_usage", drives.get)
    assert read_drive(tmp_path / "not/yet") == Capacity(100, 40)
    drives[str(tmp_path)].total = 0  # As some network file systems report.
    assert read_drive(tmp_path) is None
