"""What the throughput benchmarks share: the `wide` test model's geometry, and their figures."""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from pendra_vllm.rules.units import GB, KIB

LAYERS = 4
BLOCK_TOKENS = 32
PAGE_BYTES = 512 * KIB
BLOCK_BYTES = LAYERS * PAGE_BYTES


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("takes a whole number, 1 or more")
    return int(text)


def whole_blocks(text: str) -> int:
    if positive(text) % BLOCK_TOKENS:
        raise argparse.ArgumentTypeError(f"takes a multiple of {BLOCK_TOKENS}")
    return int(text)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(f"No result: {problem}.")


def wait_until(check: Callable[[], object], what: str, pause: float = 0.002) -> None:
    """By default it polls finely enough to end a timing."""
    deadline = time.monotonic() + 120
    while not check():
        require(time.monotonic() < deadline, f"timed out waiting for {what}")
        time.sleep(pause)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def machine() -> str:
    return f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}"


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


class Comparison:
    """Rounds of ours beside the raw limit. The ratio is taken within each, so drift cancels."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._rounds: list[tuple[float, float]] = []

    def run(self, ours: Callable[[], object], raw: Callable[[], object]) -> None:
        """They take turns at going first."""
        if len(self._rounds) % 2:
            raw_seconds, seconds = timed(raw), timed(ours)
        else:
            seconds, raw_seconds = timed(ours), timed(raw)
        self._rounds.append((seconds, raw_seconds))

    def cells(self) -> list[str]:
        sides = zip(*self._rounds, strict=True)
        speeds = [spread([self._size / GB / seconds for seconds in side], ".2f") for side in sides]
        return [*speeds, spread([raw / ours for ours, raw in self._rounds], ".0%")]


def print_table(*rows: Sequence[str]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("   ".join(map(str.ljust, row, widths)).rstrip())


def drop_page_cache(folder: Path) -> None:
    """Of the files under it, which needs no root."""
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            fd = os.open(path, os.O_RDONLY)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(fd)


def wait_for_idle_cores() -> None:
    for _ in range(50):
        if psutil.cpu_percent(0.1) * (os.cpu_count() or 1) < 40:
            return
