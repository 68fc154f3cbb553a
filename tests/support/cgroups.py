"""A cgroup inside the test's own, to put a limit on a process that the test starts."""

import contextlib
import os
from pathlib import Path

import pytest

from .host import eventually


def _own_cgroup(controller):
    """Its kind and folder."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {name: path.lstrip("/") for _, names, path in rows for name in names.split(",")}
    if controller in paths:
        return "cgroup", Path("/sys/fs/cgroup", controller, paths[controller])
    return "cgroup2", Path("/sys/fs/cgroup", paths.get("", ""))


@contextlib.contextmanager
def limited(controller, v1, v2):
    """`v1` and `v2` each name a file and its text. Yields the words that run a command inside."""
    kind, parent = _own_cgroup(controller)
    folder, (name, text) = parent / f"pendra-test-{os.getpid()}", v1 if kind == "cgroup" else v2
    try:
        folder.mkdir()
        with open(os.open(folder / name, os.O_WRONLY), "w") as file:
            file.write(text)
    except OSError:
        with contextlib.suppress(OSError):
            folder.rmdir()
        pytest.skip(f"needs the right to make a {controller} cgroup inside its own")
    try:
        yield ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"], (kind, folder)
    finally:
        eventually(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@contextlib.contextmanager
def slow_reads(folder, bytes_a_second):
    """Yields the words that run a command whose reads from that folder's drive are held back."""
    device = os.stat(folder).st_dev
    name = f"{os.major(device)}:{os.minor(device)}"
    v1 = "blkio.throttle.read_bps_device", f"{name} {bytes_a_second}"
    with limited("blkio", v1, ("io.max", f"{name} rbps={bytes_a_second}")) as (words, _):
        yield words
