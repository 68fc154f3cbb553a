"""Loads, each in a thread: disk reads stream in ahead while earlier blocks go to the pool."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from vllm.v1.kv_offload.base import TransferResult

from ..keeper import protocol as p
from ..keeper.link import Answer, Link
from ..rules.units import MIB
from ..transfer.copier import Copier, Transfer
from ..transfer.mappings import Mappings
from ..transfer.plan import DeviceBlocks, join
from .jobs import LoadOrder

LOADS_AT_ONCE = 8
QUEUE_SECONDS = 8.0  # A load that hasn't begun by then is computed instead.
RAM_STEP_BYTES = 256 * MIB
DISK_STEP_BYTES = 8 * MIB
STEPS_AHEAD = 16


class _Load(NamedTuple):
    result: Future[TransferResult]
    called_off: threading.Event
    begin_by: float


def _steps(order: LoadOrder, slot_bytes: int) -> Iterator[tuple[int, int]]:
    start = 0
    for on_disk, same in itertools.groupby(order.on_disk):
        end = start + len(list(same))
        blocks = max((DISK_STEP_BYTES if on_disk else RAM_STEP_BYTES) // slot_bytes, 1)
        yield from ((first, min(first + blocks, end)) for first in range(start, end, blocks))
        start = end


class Loads:
    def __init__(
        self, copier: Copier, mappings: Mappings, enter_thread: Callable[[], None]
    ) -> None:
        self._copier = copier
        self._mappings = mappings
        # One lane for loads that need the disk, so that a slow drive holds up no others.
        self._lanes = [
            ThreadPoolExecutor(LOADS_AT_ONCE, "pendra-load", enter_thread) for _ in range(2)
        ]
        self._running: dict[int, _Load] = {}

    def start(
        self, job_id: int, link: Link, order: LoadOrder, blocks: DeviceBlocks, slot_bytes: int
    ) -> None:
        steps, called_off = deque(_steps(order, slot_bytes)), threading.Event()
        # An earlier step may still be zeroing these blocks.
        mark = self._copier.mark_compute()

        def load() -> TransferResult:
            began = time.perf_counter()
            loaded = self._load(link, order, blocks, steps, mark, called_off)
            mark.finish()
            size = int(blocks.block_bytes.sum())
            return TransferResult(job_id, loaded, size, time.perf_counter() - began)

        result = self._lanes[any(order.on_disk)].submit(load)
        self._running[job_id] = _Load(result, called_off, time.monotonic() + QUEUE_SECONDS)

    def _load(
        self,
        link: Link,
        order: LoadOrder,
        blocks: DeviceBlocks,
        steps: deque[tuple[int, int]],
        mark: Transfer,
        called_off: threading.Event,
    ) -> bool:
        """When it returns, no copy can still land."""
        asked: dict[Answer, tuple[int, int]] = {}  # The lease, and its first block.
        try:
            while steps or asked:
                if link.stalled or called_off.is_set():
                    return False
                while steps and len(asked) < STEPS_AHEAD:
                    first, last = steps.popleft()
                    lease, answer = link.ask(p.Fetch(order.keys[first:last], order.private))
                    asked[answer] = lease, first
                # In any order: holding slots while waiting for others could deadlock.
                answered = wait(asked, 0.1, FIRST_COMPLETED).done
                replies = {asked[answer][1]: answer.result() for answer in answered}
                grants = {first: r for first, r in replies.items() if isinstance(r, p.Granted)}
                if p.Refused(p.DAMAGED) in replies.values():
                    link.tell(p.Distrust(order.keys))
                if len(grants) < len(replies) or not self._copy(link, blocks, grants, mark):
                    return False
                for answer in answered:
                    link.tell(p.Release(asked.pop(answer)[0]))
            return True
        finally:
            for lease, _ in asked.values():
                link.tell(p.Release(lease))

    def _copy(
        self, link: Link, blocks: DeviceBlocks, grants: dict[int, p.Granted], mark: Transfer
    ) -> bool:
        holds = {
            first: hold
            for first, grant in grants.items()
            if (hold := self._mappings.hold(grant.segments, grant.indexes))
        }
        try:
            # Over a lost link, the slots are no longer ours.
            if not holds or len(holds) < len(grants) or link.lost.is_set():
                return not grants
            pieces = join([blocks.pieces(first, hold.slots) for first, hold in holds.items()])
            pinned = all(hold.pinned for hold in holds.values())
            return self._copier.start(pieces, to_host=False, pinned=pinned, after=mark).finish()
        finally:
            for hold in holds.values():
                self._mappings.let_go(hold)

    def finished(self, patience: float) -> list[TransferResult]:
        """Waits up to `patience` seconds for the first."""
        if self._running and patience:
            wait([load.result for load in self._running.values()], patience, FIRST_COMPLETED)
        results, now = [], time.monotonic()
        for job_id, load in list(self._running.items()):
            if load.result.done():
                results.append(self._running.pop(job_id).result.result())
            elif now > load.begin_by and load.result.cancel():
                del self._running[job_id]
                results.append(TransferResult(job_id, False))
        return results

    def call_off(self, job_ids: set[int]) -> None:
        """Returns once they have stopped writing to the pool."""
        running = [self._running[job_id] for job_id in job_ids & self._running.keys()]
        for load in running:
            load.called_off.set()
        wait([load.result for load in running if load.result.running()])

    def close(self) -> None:
        self.call_off(set(self._running))
        for lane in self._lanes:
            lane.shutdown()
