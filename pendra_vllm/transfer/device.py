"""The device that holds a rank's pool: its copy runtime, and what our threads need beside it."""

import contextlib
import logging
import math
import os
import threading
from collections.abc import Collection

import torch

from .cpu import CpuEngine, leave_model_core
from .runtime import Addresses, Runtime

logger = logging.getLogger("vllm.pendra")

HOST_COPY_THREADS = 4
UNCAPPED_ALLOCATOR_BYTES = 1 << 30  # What torch may yet take, where vLLM has set it no cap.


class Device:
    """As it stands, vLLM's CPU platform, whose pool is host memory."""

    is_gpu = False

    def __init__(
        self,
        runtime: Runtime,
        numa_node: int | None = None,
        cores: Collection[int] = (),
        neighbours: int = 1,
        index: int = 0,
    ) -> None:
        """`cores` are those of `numa_node`. `neighbours` counts the host's ranks, this one too."""
        self.runtime, self.neighbours = runtime, neighbours
        self.numa_node, self.cores, self._entered = numa_node, cores, threading.local()
        self.index = index  # Torch's, which counts only the devices visible to this process.
        threads = min(HOST_COPY_THREADS, os.cpu_count() or 1)
        self._host = CpuEngine(threads, lambda: threads, True, self._move_to_cores)

    def _move_to_cores(self) -> None:
        leave_model_core()
        with contextlib.suppress(OSError):  # This process may use none of them.
            os.sched_setaffinity(0, os.sched_getaffinity(0).intersection(self.cores))

    def enter_thread(self) -> None:
        """Call in each of our threads, before it uses the runtime. It acts once."""
        if not hasattr(self._entered, "done"):
            self._enter()
            self._entered.done = True

    def _enter(self) -> None:
        self._move_to_cores()

    def synchronize(self) -> None:
        """Waits for all of the device's work. Only for when a stream can't say that it is done."""

    def spare_bytes(self) -> float:
        """Free device memory that the model won't claim."""
        return math.inf

    def copy_in_host(self, targets: Addresses, sources: Addresses, sizes: Addresses) -> None:
        """In the calling thread and a few helpers, without the GIL."""
        batch, stream = self._host.new_batch(len(sizes)), self._host.new_stream()
        batch.dst_ptrs[:], batch.src_ptrs[:], batch.sizes[:] = targets, sources, sizes
        try:
            stream.submit(batch, len(sizes))
        finally:
            stream.synchronize()


class Gpu(Device):
    is_gpu = True

    def _enter(self) -> None:
        super()._enter()
        self.make_current()
        try:
            self.runtime.relax_stream_capture()
        except Exception as error:  # ROCm lacks the call. Graphs are captured before we pin.
            logger.debug("Pendra can't relax stream capture: %s", error)

    def make_current(self) -> None:
        torch.accelerator.set_device_index(self.index)

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.index)

    def spare_bytes(self) -> float:
        module = torch.get_device_module()
        free, total = module.mem_get_info(self.index)
        if (cap := module.get_per_process_memory_fraction(self.index)) >= 1:
            return float(free - UNCAPPED_ALLOCATOR_BYTES)
        return float(free - max(cap * total - module.memory_reserved(self.index), 0))
