"""Stores, driven from the model thread. Slots are asked for before the copy is due."""

import ctypes
import time
from collections.abc import Collection
from concurrent.futures import wait
from dataclasses import dataclass, field

from vllm.v1.kv_offload.base import TransferResult

from ..keeper import protocol as p
from ..keeper.link import Answer, Link
from ..rules.units import MIB
from ..transfer.copier import Copier, Transfer
from ..transfer.mappings import Hold, Mappings
from ..transfer.plan import DeviceBlocks, Pieces, join
from .jobs import StoreOrder

STEP_BYTES = 32 * MIB  # So that a store larger than the RAM tier can stream through it.
# From the asking, for blocks that are about to be overwritten.
FENCE_PATIENCE_SECONDS = 0.02
PINNING_PATIENCE_SECONDS = 1.0


@dataclass(eq=False)
class _Job:
    link: Link
    slot_bytes: int
    asked_at: float
    asked: dict[Answer, tuple[int, int]]  # The lease, and its first block.
    blocks: DeviceBlocks | None = None  # Known once vLLM submits the job.
    copying: int = 0
    commits: list[Answer] = field(default_factory=list)
    size: int = 0

    def is_young(self) -> bool:
        return time.monotonic() - self.asked_at < PINNING_PATIENCE_SECONDS


@dataclass
class _Part:
    job: _Job
    lease: int
    hold: Hold


class Stores:
    def __init__(self, copier: Copier, mappings: Mappings) -> None:
        self._copier = copier
        self._mappings = mappings
        self._jobs: dict[int, _Job] = {}
        self._transfers: dict[Transfer, list[_Part]] = {}
        self._unplaced: list[int] = []

    def expect(self, job_id: int, link: Link, order: StoreOrder, slot_bytes: int) -> None:
        asked, blocks = {}, max(STEP_BYTES // slot_bytes, 1)
        for first in range(0, len(order.keys), blocks):
            keys, position = order.keys[first : first + blocks], order.position + first
            lease, answer = link.ask(
                p.Reserve(keys, order.private, order.chain, position, order.salt)
            )
            asked[answer] = lease, first
        self._jobs[job_id] = _Job(link, slot_bytes, time.monotonic(), asked)

    def submit(self, job_id: int, blocks: DeviceBlocks) -> None:
        if job := self._jobs.get(job_id):
            job.blocks = blocks
        else:
            self._unplaced.append(job_id)

    def start_copies(self, urgent: Collection[_Job] = ()) -> None:
        """One batch for all that has both its blocks and its slots."""
        parts: list[_Part] = []
        pieces: list[Pieces] = []
        for job in self._jobs.values():
            if job.blocks is None:
                continue
            for answer in [answer for answer in job.asked if answer.done()]:
                reply, hold = answer.result(), None
                if isinstance(reply, p.Granted):
                    hold = self._mappings.hold(reply.segments, reply.indexes)
                # A copy to pageable memory blocks this thread, so it waits for the pinning.
                early = hold and not hold.prepared and job not in urgent and job.is_young()
                if hold and (early or job.link.lost.is_set()):  # Lost, its slots aren't ours.
                    self._mappings.let_go(hold)
                    hold = None
                if early:
                    continue
                lease, first = job.asked.pop(answer)
                if hold is None:
                    job.link.tell(p.Release(lease))
                    continue
                _blank_padding(job.blocks, first, hold, job.slot_bytes)
                parts.append(_Part(job, lease, hold))
                pieces.append(job.blocks.pieces(first, hold.slots))
                job.copying += 1
                job.size += int(pieces[-1].sizes.sum())
        if parts:
            pinned = all(part.hold.pinned for part in parts)
            self._transfers[self._copier.start(join(pieces), to_host=True, pinned=pinned)] = parts

    def fence(self, job_ids: set[int]) -> list[Transfer]:
        """Their blocks are about to be overwritten: what has no slots by now is dropped."""
        jobs = {self._jobs[job_id] for job_id in job_ids & self._jobs.keys()}
        for job in jobs:
            patience = job.asked_at + FENCE_PATIENCE_SECONDS - time.monotonic()
            if patience > 0 and not job.link.stalled:
                wait(job.asked, patience)
        self.start_copies(urgent=jobs)
        for job in jobs:
            self._drop_unplaced(job)
        return [t for t, parts in self._transfers.items() if any(x.job in jobs for x in parts)]

    def _drop_unplaced(self, job: _Job) -> None:
        while job.asked:
            job.link.tell(p.Release(job.asked.popitem()[1][0]))

    def finished(self) -> list[TransferResult]:
        """A dropped store still succeeds: the keeper alone knows what it holds."""
        for transfer in [transfer for transfer in self._transfers if transfer.done()]:
            copied = transfer.finish()
            for part in self._transfers.pop(transfer):
                self._mappings.let_go(part.hold)
                part.job.copying -= 1
                part.job.commits.append(part.job.link.ask(p.Release(part.lease, copied))[1])
        self.start_copies()
        results = [TransferResult(job_id, True) for job_id in self._unplaced]
        self._unplaced.clear()
        for job_id, job in list(self._jobs.items()):
            if stalled := job.link.stalled:
                self._drop_unplaced(job)
            # Once the keeper has acknowledged it, any later lookup finds it.
            committed = stalled or all(commit.done() for commit in job.commits)
            if job.blocks is not None and committed and not job.asked and not job.copying:
                del self._jobs[job_id]
                results.append(
                    TransferResult(job_id, True, job.size, time.monotonic() - job.asked_at)
                )
        return results

    def close(self) -> None:
        for transfer in self.fence(set(self._jobs)):
            transfer.stream.synchronize()
        self.finished()


def _blank_padding(blocks: DeviceBlocks, first: int, hold: Hold, slot_bytes: int) -> None:
    """Whole slots go to disk, and this one's last owner may have been private."""
    addresses = hold.slots.addresses
    used = blocks.block_bytes[first : first + len(addresses)]
    padded = (used < slot_bytes) & (addresses != 0)
    for address, size in zip(addresses[padded].tolist(), used[padded].tolist(), strict=True):
        ctypes.memset(address + size, 0, slot_bytes - size)
