"""A CUDA `Runtime` for a GPU host that has torch but not vLLM. It mirrors vLLM's `CudaRuntime`."""

import ctypes
import functools
import importlib.util
from ctypes import POINTER, byref, c_int, c_long, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pendra_vllm.transfer.device import Device, Gpu
from pendra_vllm.transfer.kernels.cpu import CpuRuntime

_MEMCPY_DEFAULT = 4
_MEMORY_TYPE_HOST = 1
_CAPTURE_MODE_RELAXED = 2
_ACCESS_IN_STREAM_ORDER, _ACCESS_IN_ANY_ORDER = 1, 3


class _MemcpyAttributes(ctypes.Structure):
    _fields_ = (
        ("srcAccessOrder", c_int),
        ("srcLocHint", c_int * 2),
        ("dstLocHint", c_int * 2),
        ("flags", c_uint),
    )


class _PointerAttributes(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("device", c_int),
        ("devicePointer", c_void_p),
        ("hostPointer", c_void_p),
        ("reserved", c_long * 8),
    )


def _has_batch_call():
    """CUDA 12.8 has one too, with other arguments."""
    return int(torch.version.cuda.split(".")[0]) >= 13


@functools.cache
def _cudart():
    """The copy that torch has loaded: another would keep its own last error and capture mode."""
    paths = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    loaded = next((path for path in paths if Path(path).name.startswith("libcudart")), None)
    library = ctypes.CDLL(loaded or f"libcudart.so.{torch.version.cuda.split('.')[0]}")
    library.cudaGetErrorString.restype = ctypes.c_char_p
    library.cudaHostRegister.argtypes = [c_void_p, c_size_t, c_uint]
    library.cudaHostUnregister.argtypes = [c_void_p]
    library.cudaMemcpyAsync.argtypes = [c_void_p, c_void_p, c_size_t, c_int, c_void_p]
    library.cudaPointerGetAttributes.argtypes = [POINTER(_PointerAttributes), c_void_p]
    library.cudaThreadExchangeStreamCaptureMode.argtypes = [POINTER(c_int)]
    if _has_batch_call():
        pieces = [c_void_p, c_void_p, c_void_p, c_size_t]
        attributes = [POINTER(_MemcpyAttributes), POINTER(c_size_t), c_size_t]
        library.cudaMemcpyBatchAsync.argtypes = [*pieces, *attributes, c_void_p]
    return library


def _call(name, *args):
    if code := getattr(_cudart(), name)(*args):
        _cudart().cudaGetLastError()  # Or the next kernel launch would report it.
        raise RuntimeError(f"{name}: {_cudart().cudaGetErrorString(code).decode()}")


def is_pinned(address):
    """By the driver's own account."""
    attributes = _PointerAttributes()
    _call("cudaPointerGetAttributes", byref(attributes), address)
    return attributes.type == _MEMORY_TYPE_HOST


class TorchBatch(NamedTuple):
    src_ptrs: np.ndarray
    dst_ptrs: np.ndarray
    sizes: np.ndarray


class TorchStream:
    def __init__(self, device_to_cpu):
        # The model keeps writing the pool, but no stream writes the slots that a load reads.
        self._order = _ACCESS_IN_STREAM_ORDER if device_to_cpu else _ACCESS_IN_ANY_ORDER
        self._stream = torch.cuda.Stream()
        self._end = torch.cuda.Event()

    def wait_for_compute(self):
        self._stream.wait_stream(torch.cuda.current_stream())

    def make_compute_wait(self):
        torch.cuda.current_stream().wait_event(self._end)

    def wait_for(self, previous):
        self._stream.wait_event(previous._end)

    def submit(self, batch, num_ops):
        columns = [column[:num_ops] for column in (batch.dst_ptrs, batch.src_ptrs, batch.sizes)]
        with torch.cuda.stream(self._stream):
            stream = self._stream.cuda_stream
            if num_ops and _has_batch_call():
                pieces = [column.ctypes.data for column in columns]
                attributes = byref(_MemcpyAttributes(self._order)), byref(c_size_t(0)), 1
                _call("cudaMemcpyBatchAsync", *pieces, num_ops, *attributes, stream)
            else:
                for piece in zip(*(column.tolist() for column in columns), strict=True):
                    _call("cudaMemcpyAsync", *piece, _MEMCPY_DEFAULT, stream)
            self._end.record(self._stream)

    def abort(self):
        self._end.record(self._stream)

    def done(self):
        return self._end.query()

    def synchronize(self):
        self._end.synchronize()


class TorchEngine:
    def __init__(self, device_to_cpu):
        self._device_to_cpu = device_to_cpu

    def new_stream(self):
        return TorchStream(self._device_to_cpu)

    def new_batch(self, num_ops):
        return TorchBatch(*np.empty((3, num_ops), np.uint64))


class TorchRuntime:
    def create_copy_engine(self, *, device_to_cpu, host_memory_is_pinned, page_sizes):
        return TorchEngine(device_to_cpu)

    def relax_stream_capture(self):
        _call("cudaThreadExchangeStreamCaptureMode", byref(c_int(_CAPTURE_MODE_RELAXED)))

    def register_host(self, ptr, num_bytes):
        try:
            _call("cudaHostRegister", ptr, num_bytes, 0)
        except RuntimeError:
            return False
        return True

    def unregister_host(self, ptr):
        _call("cudaHostUnregister", ptr)


def device_for(kind):
    """For "cpu" or "cuda": with the runtime that an engine would use, or else the one above."""
    if kind == "cpu":
        return Device(CpuRuntime())
    if importlib.util.find_spec("vllm") is None:
        return Gpu(TorchRuntime(), index=torch.cuda.current_device())
    from vllm.v1.kv_offload.cpu.platforms.factory import get_device_runtime

    return Gpu(get_device_runtime(), index=torch.cuda.current_device())
