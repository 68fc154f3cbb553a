"""Stores. A thread of ours leases the slots and copies; the model's thread marks and fences."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import msgspec
from vllm.v1.kv_offload.base import TransferResult

from ....faults import Contained
from ....ipc import protocol as p
from ....ipc.connection import Answer, Connection
from ....rules.units import GB
from ....transfer.copier import Copier
from ....transfer.mappings import Hold, Mappings
from ....transfer.outbound import Move, Place
from ....transfer.runtime import Stream
from ..jobs import StoreBatch

# Waiting in CUDA would spin. Each look takes the GIL, so look often only while the model waits.
POLL_SECONDS, FENCE_POLL_SECONDS, KEEPER_POLL_SECONDS = 0.002, 0.0002, 0.1
# For slots, when the ring is full: this, and as long as computing the blocks again would take.
SLOT_TIMEOUT_SECONDS, PREFILL_BYTES_A_SECOND = 0.02, 4 * GB
FENCE_SECONDS = 10.0  # Most of a fence is the step before it, which the GPU has yet to end.


@dataclass(eq=False)
class _Storing:
    order: StoreBatch
    connection: Connection
    began_at: float = field(default_factory=time.monotonic)
    overwritten: set[int] = field(default_factory=set)  # With no fence. The model's thread's.
    leases: list["_Lease"] = field(default_factory=list)
    commit: Answer | None = None  # Of its last lease. With that, any later lookup finds it.
    size: int = 0
    is_reported: bool = True  # Not if the scheduler has waited for it.


@dataclass(eq=False)
class _Lease:
    id: int
    moves: list[Move]
    hold: Hold | None = None  # Once granted.


@dataclass
class _Fence:
    moves: list[Move]
    streams: Future[list[Stream]]
    began_at: float = field(default_factory=time.monotonic)


class Stores:
    def __init__(self, copier: Copier, mappings: Mappings) -> None:
        self._copier, self._outbound, self._mappings = copier, copier.outbound, mappings
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._results: deque[TransferResult] = deque()
        self._unreported: dict[int, _Storing] = {}  # The model's thread's.
        self._batches: list[_Storing] = []  # From here on, the store thread's.
        self._fence: _Fence | None = None
        self._ordering = Contained("order a store with the model's work")
        self._thread = threading.Thread(target=self._work, name="pendra-store", daemon=True)
        self._thread.start()

    # In the model's thread.

    def submit(self, order: StoreBatch, connection: Connection) -> bool:
        with self._ordering:
            mark = self._copier.marks.set()
            self._unreported[order.id] = batch = _Storing(order, connection)
            self._inbox.put(partial(self._begin, batch, mark))
            return True
        return False

    def fence(self, blocks: set[int] | None, on_host: bool) -> None:
        """Lets these blocks be overwritten, or any if None.

        The model's stream waits for their copies. With `on_host` this thread does instead.
        """
        if not self._unreported:
            return
        if blocks is not None:
            with self._ordering:
                streams: Future[list[Stream]] = Future()
                self._inbox.put(partial(self._begin_fence, blocks, streams))
                for stream in streams.result(FENCE_SECONDS):
                    stream.synchronize() if on_host else stream.make_compute_wait()
                return
        for batch in self._unreported.values():
            batch.overwritten.update(blocks or batch.order.blocks[:, 1].tolist())

    def finished(self) -> list[TransferResult]:
        """A dropped store succeeds too: the keeper alone knows what it holds."""
        results = []
        while self._results:
            result = self._results.popleft()
            if self._unreported.pop(result.job_id).is_reported:
                results.append(result)
        return results

    def save_now(self, order: StoreBatch, connection: Connection, seconds: float) -> None:
        """Waits for it and all before it, and gives up what is left after so long."""
        if not self.submit(order, connection):
            return
        batch = self._unreported[order.id]
        batch.is_reported = False
        if not self._wait(seconds):
            self._inbox.put(self._abandon)
            self._wait(FENCE_SECONDS)

    def _wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while len(self._results) < len(self._unreported):
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def close(self) -> None:
        self._wait(1)
        self._inbox.put(None)
        self._thread.join(5)

    # In the store thread.

    def _work(self) -> None:
        storing = Contained("store blocks")
        while (event := self._next_event()) is not None:
            with storing:
                event()
                self._copier.device.enter_thread()
                if self._inbox.empty():
                    self._advance()
                continue
            with storing:
                self._abandon()
        self._abandon()

    def _next_event(self) -> Callable[[], None] | None:
        seconds = KEEPER_POLL_SECONDS if self._batches else None
        if self._fence or self._outbound.is_busy:
            seconds = FENCE_POLL_SECONDS if self._fence else POLL_SECONDS
        try:
            return self._inbox.get(timeout=seconds)
        except queue.Empty:
            return _nothing

    def _begin(self, batch: _Storing, mark: int) -> None:
        self._batches.append(batch)
        moves = [Move(group, id, mark) for group, id in batch.order.blocks.tolist()]
        start = 0
        for reserve, count in batch.order.leases:
            id, answer = batch.connection.request(msgspec.Raw(reserve))
            batch.leases.append(lease := _Lease(id, moves[start : start + count]))
            start += count
            answer.add_done_callback(partial(self._post_answer, batch, lease))

    def _post_answer(self, batch: _Storing, lease: _Lease, answer: Answer) -> None:
        self._inbox.put(partial(self._answered, batch, lease, answer.result()))

    def _answered(self, batch: _Storing, lease: _Lease, reply: p.Reply) -> None:
        if lease not in batch.leases:
            return
        if isinstance(reply, p.Granted) and not batch.connection.lost.is_set():
            lease.hold = self._mappings.hold(reply.segments, reply.indexes)
        if (hold := lease.hold) is None:
            self._drop(lease.moves)
            return
        for move, slot, pinned in zip(lease.moves, hold.addresses, hold.pinned, strict=True):
            self._outbound.send(move, slot, pinned) if slot else self._outbound.drop(move)

    def _drop(self, moves: list[Move]) -> None:
        for move in moves:
            self._outbound.drop(move)

    def _begin_fence(self, blocks: set[int], streams: Future[list[Stream]]) -> None:
        leases = (lease for batch in self._batches for lease in batch.leases)
        moves = [move for lease in leases for move in lease.moves if move.block in blocks]
        self._fence = _Fence(moves, streams)

    def _advance(self) -> None:
        left = self._outbound.advance(self._fence.moves if self._fence else ())
        if self._fence:
            self._advance_fence(self._fence, left)
        for batch in list(self._batches):
            stalled = batch.connection.stalled
            for lease in list(batch.leases):
                if stalled and lease.hold is None:
                    self._drop(lease.moves)
                if all(move.has_ended for move in reversed(lease.moves)):
                    self._release(batch, lease)
            if not batch.leases and (stalled or batch.commit is None or batch.commit.done()):
                self._end(batch)

    def _advance_fence(self, fence: _Fence, left: list[Move]) -> None:
        if unplaced := [move for move in left if not move.slot]:
            worth = len(unplaced) * self._copier.slot_bytes / PREFILL_BYTES_A_SECOND
            if time.monotonic() - fence.began_at > SLOT_TIMEOUT_SECONDS + worth:
                self._drop(unplaced)
        if not left:
            self._fence = None
            fence.streams.set_result(self._outbound.streams_of(fence.moves))

    def _release(self, batch: _Storing, lease: _Lease) -> None:
        batch.leases.remove(lease)
        lost: list[int] = []
        if hold := lease.hold:
            self._mappings.let_go(hold)
            for place, (move, slot) in enumerate(zip(lease.moves, hold.addresses, strict=True)):
                if slot and (move.place is not Place.SLOT or move.block in batch.overwritten):
                    lost.append(place)
                elif slot:
                    batch.size += self._copier.slot_bytes
        release = p.Release(lease.id, hold is not None, lost)
        if batch.leases:
            batch.connection.notify(release)
        else:
            batch.commit = batch.connection.request(release)[1]
            batch.commit.add_done_callback(lambda _: self._inbox.put(_nothing))

    def _end(self, batch: _Storing) -> None:
        self._batches.remove(batch)
        seconds = time.monotonic() - batch.began_at
        self._results.append(TransferResult(batch.order.id, True, batch.size, seconds))

    def _abandon(self) -> None:
        """Drops whatever hasn't reached its slot."""
        self._outbound.recover()
        for batch in list(self._batches):
            try:
                for lease in list(batch.leases):
                    self._drop(lease.moves)
                    self._release(batch, lease)
            finally:
                self._end(batch)
        if fence := self._fence:
            self._fence = None
            fence.streams.set_result([])


def _nothing() -> None:
    """An event that only wakes the store thread."""
