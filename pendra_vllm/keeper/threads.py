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


def threads_for(cores: int) -> dict[Lane, int]:
    return {
        "read": min(max(cores, 4), 8),  # Each has megabytes in flight.
        "write": WRITES_AT_ONCE,
        "chores": 4,
        "drive": 4,  # Each folder has one job there at a time.
        "home": 1,
        "key": 1,
        "memory": min(max(cores // 2, 2), 8),  # One faults in about 2 GB/s, and prefill makes 6.
        "release": 2,
    }


class ThreadJobs:
    """Not asyncio's executor, whose futures cost more than all the rest of a read's bookkeeping."""

    def __init__(self, threads: Mapping[Lane, int]) -> None:
        self.after_some: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._lanes = {lane: queue.SimpleQueue[tuple[Any, Any]]() for lane in threads}
        self._ended: deque[Callable[[], None]] = deque()
        self._is_called = False
        for lane, count in threads.items():
            for _ in range(count):
                threading.Thread(target=self._work, args=(lane,), name=lane, daemon=True).start()

    def run(self, lane: Lane, work: Callable[[], T], then: Callable[[T | OSError], Any]) -> None:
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
