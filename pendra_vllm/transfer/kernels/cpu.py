"""Copies within host memory, for the ring and vLLM's CPU platform, in threads without the GIL."""

import contextlib
import ctypes
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache, partial

import llvmlite.binding as llvm
import numpy as np
import torch

from ..runtime import Addresses

MIN_BYTES_PER_THREAD = 8 << 20
MAX_THREADS = 16

# Compiled at start by llvmlite, which comes with vLLM, so the wheel stays pure Python.
# memcpy bypasses the CPU's caches only for pieces far larger than ours; without that, every
# line is read before it is overwritten, at nearly twice the cost. Threads share the cursor.
_KERNEL = """
declare ptr @memcpy(ptr, ptr, i64)

define void @copy_batch(ptr %targets, ptr %sources, ptr %sizes, ptr %cursor, i64 %count) {
start:
  br label %next
next:
  %i = atomicrmw add ptr %cursor, i64 1 monotonic
  %more = icmp ult i64 %i, %count
  br i1 %more, label %piece, label %end
piece:
  %target_at = getelementptr ptr, ptr %targets, i64 %i
  %source_at = getelementptr ptr, ptr %sources, i64 %i
  %size_at = getelementptr i64, ptr %sizes, i64 %i
  %target = load ptr, ptr %target_at
  %source = load ptr, ptr %source_at
  %size = load i64, ptr %size_at
  %address = ptrtoint ptr %target to i64
  %bits = or i64 %address, %size
  %low_bits = and i64 %bits, 63
  %aligned = icmp eq i64 %low_bits, 0
  %large = icmp uge i64 %size, 4096
  %streams = and i1 %aligned, %large
  br i1 %streams, label %line, label %plain
plain:
  call ptr @memcpy(ptr %target, ptr %source, i64 %size)
  br label %next
line:
  %offset = phi i64 [0, %piece], [%following, %line]
  %from = getelementptr i8, ptr %source, i64 %offset
  %to = getelementptr i8, ptr %target, i64 %offset
  %bytes = load <8 x i64>, ptr %from, align 1
  store <8 x i64> %bytes, ptr %to, align 64, !nontemporal !0
  %following = add i64 %offset, 64
  %unfinished = icmp ult i64 %following, %size
  br i1 %unfinished, label %line, label %next
end:
  fence seq_cst
  ret void
}

!0 = !{i32 1}
"""


@cache
def _compile() -> tuple[Callable[..., None], object]:
    """The function, and the owner of its code."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten()
    )
    code = llvm.create_mcjit_compiler(llvm.parse_assembly(_KERNEL), machine)
    code.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)
    return signature(code.get_function_address("copy_batch")), code


def leave_model_core() -> None:
    """For a new thread. vLLM binds a worker's main thread to one core, but not its parent's."""
    if (parent := multiprocessing.parent_process()) and parent.pid:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, os.sched_getaffinity(parent.pid))


@dataclass
class CpuBatch:
    src_ptrs: Addresses
    dst_ptrs: Addresses
    sizes: Addresses

    def copy(self, cursor: Addresses, count: int) -> None:
        arrays = (self.dst_ptrs, self.src_ptrs, self.sizes, cursor)
        _compile()[0](*(array.ctypes.data for array in arrays), count)


class CpuStream:
    def __init__(self, engine: "CpuEngine") -> None:
        self._engine = engine
        self._parts: list[Future[None]] = []

    def submit(self, batch: CpuBatch, num_ops: int) -> None:
        engine, self._parts = self._engine, []
        if not num_ops:
            return
        copy = partial(batch.copy, np.zeros(1, np.int64), num_ops)
        size = int(batch.sizes[:num_ops].sum())
        threads = min(size // MIN_BYTES_PER_THREAD, engine.threads_now())
        try:
            for _ in range(max(threads, 1) - engine.caller_copies):
                self._parts.append(engine.pool.submit(copy))
        except RuntimeError:  # No thread can start, as at exit. A job that is queued finds no work.
            copy()
        if engine.caller_copies:
            copy()
            self._parts = [part for part in self._parts if not part.cancel()]

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def synchronize(self) -> None:
        wait(self._parts)
        for part in self._parts:
            part.result()

    make_compute_wait = abort = synchronize

    def wait_for(self, previous: "CpuStream") -> None:
        wait(previous._parts)

    def wait_for_compute(self) -> None:
        """The model computes in the calling thread, so it has finished."""


class CpuEngine:
    def __init__(
        self,
        threads: int,
        threads_now: Callable[[], int],
        caller_copies: bool,
        enter_thread: Callable[[], None] = leave_model_core,
    ) -> None:
        _compile()
        self.pool = ThreadPoolExecutor(threads, "pendra-copy", enter_thread)
        self.threads_now = threads_now
        self.caller_copies = caller_copies

    def new_stream(self) -> CpuStream:
        return CpuStream(self)

    def new_batch(self, num_ops: int) -> CpuBatch:
        return CpuBatch(*np.empty((3, num_ops), np.int64))


class CpuRuntime:
    def __init__(self, model_is_idle: Callable[[], bool] = lambda: False) -> None:
        cores = min(torch.get_num_threads(), MAX_THREADS)  # This rank's share.
        # A busy model keeps cores for other users. A load is waited for, so it gets the most.
        half, few = max(cores // 2, 1), max(cores // 8, 1)
        self._engines = {
            False: CpuEngine(cores, lambda: cores if model_is_idle() else half, caller_copies=True),
            True: CpuEngine(few, lambda: few, caller_copies=False),
        }

    def create_copy_engine(
        self, *, device_to_cpu: bool, host_memory_is_pinned: bool, page_sizes: Sequence[int]
    ) -> CpuEngine:
        return self._engines[device_to_cpu]

    def register_host(self, ptr: int, num_bytes: int) -> bool:
        return False

    def unregister_host(self, ptr: int) -> None:
        """Nothing is ever registered."""

    def relax_stream_capture(self) -> None:
        """There are no graphs to capture."""
