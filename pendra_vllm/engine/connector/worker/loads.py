"""Loads, each in a thread: disk reads stream in ahead while earlier blocks go to the pool."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
from vllm.v1.kv_offload.base import GPULoadStoreSpec, TransferResult

from ....faults import Contained
from ....ipc import protocol as p
from ....ipc.connection import Answer, Connection
from ....rules.privacy import Reach
from ....rules.units import MIB
from ....transfer.copier import Copier
from ....transfer.mappings import Mappings
from ....transfer.plan import Blocks, blocks_of
from ..jobs import LoadOrder

LOADS_AT_ONCE = 8
QUEUE_SECONDS = 8.0  # A load that hasn't begun by then is computed instead.
RAM_STEP_BYTES = 512 * MIB  # Also the most that one load copies before another gets a turn.
DISK_STEP_BYTES, MAX_DISK_STEP_BYTES = 8 * MIB, 32 * MIB  # A long load takes larger ones.
# More would keep the other ranks and loads waiting for their first slots.
RAM_BYTES_AHEAD, DISK_BYTES_AHEAD, STEPS_AHEAD = 2 * RAM_STEP_BYTES, 128 * MIB, 16
_SLOWEST_FIRST = p.Tier.SHARED, p.Tier.DISK, p.Tier.RAM
_DAMAGED = p.Refused(p.DAMAGED)


class _Load(NamedTuple):
    result: Future[TransferResult]
    called_off: threading.Event
    begin_by: float


def _steps(order: LoadOrder, slot_bytes: int) -> Iterator[range]:
    start, on_disk_bytes = 0, (len(order.tiers) - order.tiers.count(p.Tier.RAM)) * slot_bytes
    disk_step = min(max(on_disk_bytes // 64, DISK_STEP_BYTES), MAX_DISK_STEP_BYTES)
    for tier, same in itertools.groupby(order.tiers):
        end = start + len(list(same))
        blocks = max((RAM_STEP_BYTES if tier == p.Tier.RAM else disk_step) // slot_bytes, 1)
        yield from (range(first, min(first + blocks, end)) for first in range(start, end, blocks))
        start = end


def _share(order: LoadOrder, step: range, slot_bytes: int) -> float:
    """Of what a load may ask for ahead."""
    most = RAM_BYTES_AHEAD if order.tiers[step.start] == p.Tier.RAM else DISK_BYTES_AHEAD
    return max(len(step) * slot_bytes / most, 1 / STEPS_AHEAD)


def _report_damage(
    connection: Connection, order: LoadOrder, asked: dict[Answer, tuple[int, range]]
) -> None:
    """To the store that it came from: a bad object costs no local file."""
    bad = (x for answer, (_, x) in asked.items() if answer.done() and answer.result() == _DAMAGED)
    for is_shared in {order.tiers[step.start] == p.Tier.SHARED for step in bad}:
        if order.reach is Reach.ANY:
            connection.notify(p.Invalidate(order.keys(0, len(order.tiers)), is_shared))


class Loads:
    def __init__(self, copier: Copier, mappings: Mappings) -> None:
        self._copier, self._mappings = copier, mappings
        # By a load's slowest tier, so that a slow drive or store holds up no others.
        self._lanes = {
            tier: ThreadPoolExecutor(LOADS_AT_ONCE, "pendra-load") for tier in _SLOWEST_FIRST
        }
        self._running: dict[int, _Load] = {}
        self._loading = Contained("load blocks")

    def start(
        self, job_id: int, connection: Connection, order: LoadOrder, targets: GPULoadStoreSpec
    ) -> bool:
        """In the model's thread, so it does no work that grows with the load."""
        called_off = threading.Event()

        def load(mark: int) -> TransferResult:
            began = time.perf_counter()
            with self._loading:
                self._copier.device.enter_thread()
                blocks = blocks_of(targets.block_ids, targets.group_sizes)
                if self._load(connection, order, blocks, mark, called_off):
                    size = int(self._copier.pool.block_bytes[blocks[:, 0]].sum())
                    return TransferResult(job_id, True, size, time.perf_counter() - began)
            return TransferResult(job_id, False)

        with self._loading:
            mark = self._copier.marks.set()  # An earlier step may still be zeroing these blocks.
            slowest = next(tier for tier in _SLOWEST_FIRST if tier in order.tiers)
            result = self._lanes[slowest].submit(load, mark)
            self._running[job_id] = _Load(result, called_off, time.monotonic() + QUEUE_SECONDS)
            return True
        called_off.set()  # If no thread could start, it is queued all the same.
        return False

    def _load(
        self,
        connection: Connection,
        order: LoadOrder,
        blocks: Blocks,
        mark: int,
        called_off: threading.Event,
    ) -> bool:
        """When it returns or raises, no copy can still land."""
        assert len(blocks) == len(order.tiers)
        slot_bytes = self._copier.slot_bytes
        steps = deque(_steps(order, slot_bytes))
        asked: dict[Answer, tuple[int, range]] = {}  # The lease, and its blocks.
        try:
            while steps or asked:
                if connection.stalled or called_off.is_set():
                    return False
                ahead = sum(_share(order, step, slot_bytes) for _, step in asked.values())
                while steps and ahead < 1:
                    step = steps.popleft()
                    fetch = p.Fetch(order.keys(step.start, step.stop), order.reach)
                    lease, answer = connection.request(fetch)
                    asked[answer], ahead = (lease, step), ahead + _share(order, step, slot_bytes)
                # In any order: holding slots while waiting for others could deadlock.
                wait(asked, 0.1, FIRST_COMPLETED)
                taken, places, grant = [], list[int](), p.Granted([], [])
                for answer in [answer for answer in asked if answer.done()]:
                    if not isinstance(reply := answer.result(), p.Granted):
                        _report_damage(connection, order, asked)
                        return False
                    if len(places) * slot_bytes < RAM_STEP_BYTES / 2:
                        taken.append(answer)
                        places += asked[answer][1]
                        grant.segments += reply.segments
                        grant.indexes += reply.indexes
                if taken and not self._copy(connection, blocks[np.array(places)], grant, mark):
                    return False
                for answer in taken:
                    connection.notify(p.Release(asked.pop(answer)[0]))
            return True
        finally:
            for lease, _ in asked.values():
                connection.notify(p.Release(lease))

    def _copy(self, connection: Connection, blocks: Blocks, grant: p.Granted, mark: int) -> bool:
        if (hold := self._mappings.hold(grant.segments, grant.indexes)) is None:
            return False
        try:
            if connection.lost.is_set():  # Then the slots are no longer ours.
                return False
            self._copier.inbound.load(blocks, hold, mark)
            return True
        finally:
            self._mappings.let_go(hold)

    def finished(self, timeout: float) -> list[TransferResult]:
        """Waits up to `timeout` seconds for the first."""
        if self._running and timeout:
            wait([load.result for load in self._running.values()], timeout, FIRST_COMPLETED)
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
        for lane in self._lanes.values():
            lane.shutdown()
