"""Loads, each in a thread: disk reads stream in ahead while earlier blocks go to the pool."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from vllm.v1.kv_offload.base import TransferResult

from ..keeper import protocol as p
from ..keeper.link import Answer, Link
from ..rules.units import MIB
from ..transfer.copier import Copier, Transfer
from ..transfer.mappings import Mappings
from ..transfer.plan import DeviceBlocks, join
from .jobs import LoadOrder

LOADS_AT_ONCE = 8
RAM_STEP_BYTES = 256 * MIB
DISK_STEP_BYTES = 8 * MIB
STEPS_AHEAD = 16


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
        self._threads = ThreadPoolExecutor(LOADS_AT_ONCE, "pendra-load", enter_thread)
        self._running: dict[int, tuple[Future[TransferResult], threading.Event]] = {}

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

        self._running[job_id] = self._threads.submit(load), called_off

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
            wait([future for future, _ in self._running.values()], patience, FIRST_COMPLETED)
        done = [job_id for job_id, (future, _) in self._running.items() if future.done()]
        return [self._running.pop(job_id)[0].result() for job_id in done]

    def call_off(self, job_ids: set[int]) -> None:
        """Returns once they have stopped writing to the pool."""
        running = [self._running[job_id] for job_id in job_ids & self._running.keys()]
        for _, called_off in running:
            called_off.set()
        wait([future for future, _ in running])

    def close(self) -> None:
        self.call_off(set(self._running))
        self._threads.shutdown()
