"""The keeper's threads: a lane for each kind of work, so a stuck drive holds up only its own."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..tiers.context import Lane, T
from ..tiers.disk.writer import WRITES_AT_ONCE

REPORTS_AT_ONCE = 64
FOLDER_LANES: set[Lane] = {"read", "write", "chores", "drive"}  # Each folder has its own.
SHARED_LANES: set[Lane] = {"ping", "shared-find", "shared-read", "shared-write", "shared-erase"}


def threads_for(cores: int) -> dict[Lane, int]:
    return {
        "read": min(max(cores, 4), 8),  # Each has megabytes in flight.
        "write": WRITES_AT_ONCE,
        "chores": 4,
        "drive": 4,  # For following links. Each folder has a thread of its own.
        "home": 1,
        "key": 1,
        "memory": min(max(cores // 2, 2), 8),  # One faults in about 2 GB/s, and prefill makes 6.
        "release": 2,
        "ping": 1,
        "shared-find": 2,
        "shared-read": min(max(cores // 2, 3), 6),
        "shared-write": 2,
        "shared-erase": 1,
    }


class ThreadJobs:
    """Not asyncio's executor, whose futures cost more than all the rest of a read's bookkeeping."""

    def __init__(self, threads: Mapping[Lane, int]) -> None:
        self.after_some: Callable[[], None] = lambda: None
        self._loop, self._threads = asyncio.get_running_loop(), threads
        self._lanes: dict[Lane, queue.SimpleQueue[tuple[Any, Any]]] = {}
        self._ended: deque[Callable[[], None]] = deque()
        self._is_called = False
        for lane in threads.keys() - FOLDER_LANES - SHARED_LANES:  # Those start on demand.
            self._start(lane)

    def for_a_folder(self) -> "ThreadJobs":
        jobs = ThreadJobs(
            {lane: self._threads[lane] for lane in FOLDER_LANES} | {"drive": 1, "release": 1}
        )
        jobs.after_some = lambda: self.after_some()
        return jobs

    def _start(self, lane: Lane) -> None:
        self._lanes[lane] = queue.SimpleQueue()
        for _ in range(self._threads[lane]):
            threading.Thread(target=self._work, args=(lane,), name=lane, daemon=True).start()

    def run(self, lane: Lane, work: Callable[[], T], then: Callable[[T | OSError], Any]) -> None:
        if lane not in self._lanes:
            self._start(lane)
        self._lanes[lane].put((work, then))

    def _work(self, lane: Lane) -> None:
        while True:
            self._ended.append(_outcome(*self._lanes[lane].get()))
            if not self._is_called:
                self._is_called = True
                self._loop.call_soon_threadsafe(self._report)

    def _report(self) -> None:
        self._is_called = False
        for _ in range(min(len(self._ended), REPORTS_AT_ONCE)):
            self._ended.popleft()()
        if self._ended and not self._is_called:
            self._is_called = True
            self._loop.call_later(0, self._report)
        self.after_some()


def _outcome(work: Callable[[], T], then: Callable[[T | OSError], Any]) -> Callable[[], None]:
    try:
        return partial(then, work())
    except OSError as error:
        return partial(then, error.with_traceback(None))  # Its frames hold views of segments.
    except Exception as bug:
        return partial(_raise, bug)


def _raise(bug: Exception) -> None:
    raise bug
