"""A `Runtime` on torch's streams and a batched copy, for a vLLM that has none of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Calls:
    device_module: Any  # `torch.cuda`, or the like.
    copy_fn: Callable[..., None]  # Takes sources, targets and sizes, on the current stream.
    can_pin: bool
    clear_error: Callable[[], object] = _nothing
    pointer_type: torch.dtype = torch.int64


class TorchBatch:
    def __init__(self, calls: Calls, count: int) -> None:
        self.columns = torch.empty(3, count, dtype=calls.pointer_type, pin_memory=calls.can_pin)
        self.src_ptrs, self.dst_ptrs, self.sizes = self.columns.numpy().view(np.int64)


class TorchStream:
    def __init__(self, calls: Calls, to_host: bool) -> None:
        self._calls, self._to_host = calls, to_host
        self._stream, self.end = calls.device_module.Stream(), calls.device_module.Event()

    def wait_for_compute(self) -> None:
        self._stream.wait_stream(self._calls.device_module.current_stream())

    def make_compute_wait(self) -> None:
        self._calls.device_module.current_stream().wait_event(self.end)

    def wait_for(self, previous: "TorchStream") -> None:
        self._stream.wait_event(previous.end)

    def submit(self, batch: TorchBatch, num_ops: int) -> None:
        with self._calls.device_module.stream(self._stream):
            if num_ops:
                # The model keeps writing the pool, but no stream writes the slots of a load.
                columns = batch.columns[:, :num_ops]
                self._calls.copy_fn(*columns, is_src_access_order_any=not self._to_host)
            self.end.record(self._stream)

    def abort(self) -> None:
        self._calls.clear_error()  # Or the next call would report it.
        self.end.record(self._stream)

    def done(self) -> bool:
        return bool(self.end.query())

    def synchronize(self) -> None:
        self.end.synchronize()


@dataclass
class TorchEngine:
    config: Calls  # Named as on vLLM's engine, since `Gpu` replaces the `copy_fn` of either.
    to_host: bool

    def new_stream(self) -> TorchStream:
        return TorchStream(self.config, self.to_host)

    def new_batch(self, num_ops: int) -> TorchBatch:
        return TorchBatch(self.config, num_ops)


class TorchRuntime:
    def __init__(
        self,
        calls: Calls,
        register: Callable[[int, int], bool],
        unregister: Callable[[int], None],
        relax_capture: Callable[[], None] = _nothing,
    ) -> None:
        self._calls, self._relax_capture = calls, relax_capture
        self._register, self._unregister = register, unregister

    def create_copy_engine(
        self, *, device_to_cpu: bool, host_memory_is_pinned: bool, page_sizes: Sequence[int]
    ) -> TorchEngine:
        return TorchEngine(self._calls, device_to_cpu)

    def relax_stream_capture(self) -> None:
        self._relax_capture()

    def register_host(self, ptr: int, num_bytes: int) -> bool:
        return self._register(ptr, num_bytes)

    def unregister_host(self, ptr: int) -> None:
        self._unregister(ptr)
