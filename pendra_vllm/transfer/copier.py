"""Runs planned copies as one asynchronous batch, in order with the model's own work."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from .device import Batch, Runtime, Stream
from .plan import Pieces

logger = logging.getLogger("vllm.pendra")


@dataclass(eq=False)
class Transfer:
    stream: Stream
    batch: Batch  # The device reads it until the end.
    idle_streams: list[Stream]
    failed: bool = False

    def done(self) -> bool:
        try:
            return self.stream.done()
        except RuntimeError:
            return True  # `finish` reports it.

    def finish(self) -> bool:
        """Waits, and says whether every byte arrived. Call it once."""
        try:
            self.stream.synchronize()
        except RuntimeError as error:
            logger.warning("A Pendra copy failed: %s", error)
            return False
        self.idle_streams.append(self.stream)
        return not self.failed


class Copier:
    def __init__(self, runtime: Runtime, page_sizes: Sequence[int]) -> None:
        # Two each way: vLLM's small-page kernel reads host pointers, which must be pinned.
        self._engines = {
            (to_host, pinned): runtime.create_copy_engine(
                device_to_cpu=to_host, host_memory_is_pinned=pinned, page_sizes=page_sizes
            )
            for to_host in (False, True)
            for pinned in (False, True)
        }
        # Reused, since torch deals new streams from a small pool that the model's come from too.
        self._idle: dict[tuple[bool, bool], list[Stream]] = {kind: [] for kind in self._engines}

    def _new_transfer(self, kind: tuple[bool, bool], count: int) -> Transfer:
        engine = self._engines[kind]
        try:
            stream = self._idle[kind].pop()
        except IndexError:
            stream = engine.new_stream()
        return Transfer(stream, engine.new_batch(max(count, 1)), self._idle[kind])

    def mark_compute(self) -> Transfer:
        """On the model thread: the point that another thread's later copies must follow."""
        mark = self._new_transfer((False, False), 0)
        mark.stream.wait_for_compute()
        mark.stream.submit(mark.batch, 0)
        return mark

    def start(
        self, pieces: Pieces, *, to_host: bool, pinned: bool, after: Transfer | None = None
    ) -> Transfer:
        """Without `after`, it follows the calling thread's compute so far."""
        count = len(pieces.sizes)
        transfer = self._new_transfer((to_host, pinned), count)
        batch, stream = transfer.batch, transfer.stream
        batch.src_ptrs[:count] = pieces.device if to_host else pieces.host
        batch.dst_ptrs[:count] = pieces.host if to_host else pieces.device
        batch.sizes[:count] = pieces.sizes
        try:
            if after is None:
                stream.wait_for_compute()
            else:
                stream.wait_for(after.stream)
            stream.submit(batch, count)
        except RuntimeError as error:
            logger.warning("A Pendra copy failed: %s", error)
            transfer.failed = True
            with contextlib.suppress(RuntimeError):
                stream.abort()
        return transfer
