"""A modelled card. Its copies take the time that a real one's would, and move no bytes."""

import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch
from vllm.v1.kv_offload.cpu.platforms.base import RuntimeCapabilities

from pendra_vllm.transfer.device import Device, Gpu
from pendra_vllm.transfer.runtime import Addresses

from . import hosts


def sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


class Driver:
    """One for the host."""

    def __init__(self) -> None:
        self.may_pin = threading.Event()
        self.may_pin.set()
        self._locked_until = 0.0

    def call(self) -> None:
        sleep_until(self._locked_until)
        until = time.perf_counter() + hosts.CALL_SECONDS
        while time.perf_counter() < until:
            pass

    def lock(self, seconds: float) -> None:
        self._locked_until = max(self._locked_until, time.monotonic()) + seconds
        sleep_until(self._locked_until)


class Card(Gpu):
    """Both the device and its runtime. The thread that makes it is the model's."""

    capabilities = RuntimeCapabilities(cpu_offload=True)

    def __init__(self, driver: Driver, ranks: int) -> None:
        super().__init__(self, neighbours=ranks)
        self.driver = driver
        self.moves_bytes = True  # Until the self-check has passed.
        self.computes_until = 0.0
        self.link_free_at = {False: 0.0, True: 0.0}
        self.counts: Counter[str] = Counter()
        self.registered: dict[int, int] = {}
        self.model_thread = threading.get_ident()

    def make_current(self) -> None:
        self.driver.call()

    relax_stream_capture = make_current

    def spare_bytes(self) -> float:
        """vLLM leaves 512 MiB, and page tables take 8 bytes for 4 KiB."""
        return (512 << 20) - sum(self.registered.copy().values()) / 512

    def create_copy_engine(
        self, *, device_to_cpu: bool, host_memory_is_pinned: bool, **_: Any
    ) -> "Engine":
        return Engine(self, device_to_cpu, host_memory_is_pinned)

    def register_host(self, ptr: int, num_bytes: int) -> bool:
        if not self.moves_bytes:
            self.driver.may_pin.wait()
        self.driver.lock(num_bytes / hosts.PIN_RATE)
        self.registered[ptr] = num_bytes
        return True

    def unregister_host(self, ptr: int) -> None:
        del self.registered[ptr]

    def copy_in_host(self, targets: Addresses, sources: Addresses, sizes: Addresses) -> None:
        if self.moves_bytes:
            super().copy_in_host(targets, sources, sizes)
            return
        self.counts["ring bytes"] += (size := int(sizes.sum()))
        self.counts["pageable on the model's thread"] += threading.get_ident() == self.model_thread
        time.sleep(size / hosts.HOST_COPY_RATE)


@dataclass
class Engine:
    card: Card
    to_host: bool
    pinned: bool

    def new_stream(self) -> "Stream":
        return Stream(self)

    def new_batch(self, num_ops: int) -> CopyBatch:
        return CopyBatch(*(np.empty(num_ops, kind) for kind in (np.uint64, np.uint64, np.int64)))

    def close(self) -> None:
        pass


class Stream:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._card = engine, engine.card
        self._free_at = self.ends_at = self._seconds = 0.0

    def wait_for_compute(self) -> None:
        self._card.driver.call()
        self._free_at = max(self._free_at, self._card.computes_until)

    def wait_for(self, previous: "Stream") -> None:
        self._card.driver.call()
        self._free_at = max(self._free_at, previous.ends_at)

    def make_compute_wait(self) -> None:
        self._card.driver.call()
        self._card.computes_until = max(self._card.computes_until, self.ends_at)

    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        card, to_host = self._card, self._engine.to_host
        card.driver.call()
        self._free_at = max(self._free_at, time.monotonic())
        if num_ops and card.moves_bytes:
            columns = (batch.dst_ptrs, batch.src_ptrs, batch.sizes)
            Device.copy_in_host(card, *(column[:num_ops].view(np.int64) for column in columns))
        elif num_ops:
            card.counts["stored" if to_host else "loaded"] += (
                size := int(batch.sizes[:num_ops].sum())
            )
            is_model = threading.get_ident() == card.model_thread
            card.counts["pageable on the model's thread"] += is_model and not self._engine.pinned
            self._seconds = size / hosts.LINK_RATE
            self._free_at = max(self._free_at, card.link_free_at[to_host]) + self._seconds
            card.link_free_at[to_host] = self._free_at
        self.ends_at = self._free_at

    def abort(self) -> None:
        self.ends_at = self._free_at

    def done(self) -> bool:
        self._card.driver.call()
        return time.monotonic() >= self.ends_at

    def synchronize(self) -> None:
        self._card.driver.call()
        sleep_until(self.ends_at)

    def elapsed_seconds(self) -> float:
        return self._seconds
