"""The device that holds a rank's pool: its copy runtime, and what our threads need beside it."""

import contextlib
import dataclasses
import logging
import math
import os
import threading
from collections.abc import Collection
from typing import Any

import torch

from .kernels.cpu import CpuEngine, leave_model_core
from .plan import PoolPages
from .runtime import Addresses, Engine, Runtime

logger = logging.getLogger("vllm.pendra")

HOST_COPY_THREADS = 4
SMALL_PAGE_BYTES = 28 << 10  # From here up, DMA fills the link and leaves the model its processors.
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
        has_triton: bool = True,
    ) -> None:
        """`cores` are those of `numa_node`. `neighbours` counts the host's ranks, this one too."""
        self.runtime, self.neighbours = runtime, neighbours
        self.numa_node, self.cores, self._entered = numa_node, cores, threading.local()
        self.index = index  # Torch's, which counts only the devices visible to this process.
        self.has_triton = has_triton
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

    def new_engine(self, pool: PoolPages, to_host: bool, pinned: bool) -> Engine:
        sizes = [size for group in pool.page_sizes for size in group]
        return self.runtime.create_copy_engine(
            device_to_cpu=to_host, host_memory_is_pinned=pinned, page_sizes=sizes
        )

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

    def new_engine(self, pool: PoolPages, to_host: bool, pinned: bool) -> Engine:
        engine: Any = super().new_engine(pool, to_host, pinned)
        pages = [page for group in pool.groups for page in group]
        is_small = all(page.shape[1] < SMALL_PAGE_BYTES for page in pages)
        is_aligned = not any((x.data_ptr() | x.stride(0) | x.shape[1]) % 16 for x in pages)
        is_nvidia = pages[0].is_cuda and torch.version.cuda and hasattr(engine, "config")
        if pinned and is_small and is_aligned and is_nvidia and self.has_triton:
            from .kernels import small_pages

            engine.config = dataclasses.replace(engine.config, copy_fn=small_pages.copy)
        return engine  # type: ignore[no-any-return]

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
