"""Our fixed few streams. Each is made at start, with its descriptors, and used again and again."""

import threading
import time

import numpy as np

from ..faults import Contained
from .device import Device
from .plan import Blocks, PoolPages
from .runtime import Addresses, Engine, Stream

MAX_PIECES = 16_384  # The driver has crashed on a batch of about 50,000.
MAX_BATCH_BYTES = 128 << 20  # A few milliseconds, which is all that a fence then waits behind.
MARKS = 4
LANDING_SECONDS = 2.0  # A batch lands far sooner, or never will.


class Marks:
    """Numbered points in the model's work. The model's thread sets them; any thread waits."""

    def __init__(self, engine: Engine) -> None:
        self._streams = [engine.new_stream() for _ in range(MARKS)]
        self._nothing = engine.new_batch(1)
        self._count = 0
        self._passed = -1
        self._waiting = threading.Lock()

    def set(self) -> int:
        stream = self._streams[self._count % MARKS]
        stream.wait_for_compute()
        stream.submit(self._nothing, 0)
        self._count += 1
        return self._count - 1

    def stream(self, mark: int) -> Stream:
        """It ends no sooner than that mark. For one since overwritten, the next will do."""
        return self._streams[max(mark, self._count - MARKS) % MARKS]

    def has_passed(self, mark: int) -> bool:
        if mark > self._passed and self.stream(mark).done():
            self._passed = max(self._passed, mark)
        return mark <= self._passed

    def wait(self, mark: int) -> None:
        if not self.has_passed(mark):
            with self._waiting:  # CUDA spins while it waits, so let only one core do that.
                self.stream(mark).synchronize()
            self._passed = max(self._passed, mark)


class Channel:
    """A stream with one batch in flight at most. One thread uses it at a time."""

    def __init__(self, device: Device, engine: Engine, pool: PoolPages, to_host: bool) -> None:
        self.stream = engine.new_stream()
        self.is_busy = False
        fit = min(MAX_PIECES // pool.most_pages, MAX_BATCH_BYTES // int(pool.block_bytes.max()))
        self.blocks_at_once = max(fit, 1)
        self._batch = batch = engine.new_batch(self.blocks_at_once * pool.most_pages)
        ends = (batch.src_ptrs, batch.dst_ptrs) if to_host else (batch.dst_ptrs, batch.src_ptrs)
        self._columns = [column.view(np.int64) for column in (*ends, batch.sizes)]
        self._device, self._pool = device, pool
        self._recovering = Contained("wait for a failed copy")

    def start(self, blocks: Blocks, slots: Addresses, after: Stream) -> None:
        count = self._pool.plan(blocks, slots, *self._columns)
        self.stream.wait_for(after)
        self.is_busy = True
        self.stream.submit(self._batch, count)

    def is_done(self) -> bool:
        self.is_busy = self.is_busy and not self.stream.done()
        return not self.is_busy

    def finish(self) -> None:
        if self.is_busy:
            self.stream.synchronize()
            self.is_busy = False

    def recover(self) -> None:
        """Call after any error. When it returns, nothing of the batch can still land."""
        if not self.is_busy:
            return
        with self._recovering:
            self.stream.abort()
            self.finish()
        if self.is_busy:
            with self._recovering:
                self._device.synchronize()
                self.is_busy = False
        if self.is_busy:
            time.sleep(LANDING_SECONDS)
            self.is_busy = False
