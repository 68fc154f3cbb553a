"""Opens a device for tests, also on a GPU host that has torch but not vLLM."""

import ctypes
import functools
import importlib.util
from ctypes import POINTER, byref, c_int, c_long, c_size_t, c_uint, c_void_p
from pathlib import Path

import torch

from pendra_vllm.transfer.device import Device, Gpu
from pendra_vllm.transfer.kernels.cpu import CpuRuntime
from pendra_vllm.transfer.torch_copies import Calls, TorchRuntime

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


def _copy(sources, targets, sizes, is_src_access_order_any):
    """As vLLM's `swap_blocks_batch`."""
    stream, columns = torch.cuda.current_stream().cuda_stream, (targets, sources, sizes)
    if _has_batch_call():
        order = _ACCESS_IN_ANY_ORDER if is_src_access_order_any else _ACCESS_IN_STREAM_ORDER
        attributes = byref(_MemcpyAttributes(order)), byref(c_size_t(0)), 1
        pieces = [column.data_ptr() for column in columns]
        _call("cudaMemcpyBatchAsync", *pieces, len(sizes), *attributes, stream)
    else:
        for piece in zip(*(column.tolist() for column in columns), strict=True):
            _call("cudaMemcpyAsync", *piece, _MEMCPY_DEFAULT, stream)


def _register(ptr, num_bytes):
    try:
        _call("cudaHostRegister", ptr, num_bytes, 0)
    except RuntimeError:
        return False
    return True


def _runtime_without_vllm():
    return TorchRuntime(
        Calls(torch.cuda, _copy, can_pin=True),
        _register,
        functools.partial(_call, "cudaHostUnregister"),
        lambda: _call("cudaThreadExchangeStreamCaptureMode", byref(c_int(_CAPTURE_MODE_RELAXED))),
    )


def device_for(kind):
    """For "cpu" or "cuda", with an engine's runtime. "cuda-own" has that of the older vLLMs."""
    if kind == "cpu":
        return Device(CpuRuntime())
    if importlib.util.find_spec("vllm") is None:
        return Gpu(_runtime_without_vllm(), index=torch.cuda.current_device())
    from pendra_vllm.engine.compat import worker
    from pendra_vllm.engine.compat.older.worker import torch_runtime

    runtime = worker.find_runtime()
    if kind == "cuda-own":
        runtime = torch_runtime(runtime.register_host, runtime.unregister_host)
    return Gpu(runtime, index=torch.cuda.current_device())
