"""A worker on vLLM 0.35 and 0.34, on the model's thread: its copy runtime, and what it refuses."""

import ctypes
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

import torch
from vllm.distributed.device_communicators.cuda_wrapper import CudaRTLibrary
from vllm.platforms import current_platform
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.kv_cache_interface import AttentionSpec, group_kernel_blocks

from ....transfer.torch_copies import Calls, TorchRuntime
from ..wraps import unsupported

_CAPTURE_MODE_RELAXED = 2


def _relax_stream_capture() -> None:
    library, mode = CudaRTLibrary().lib, ctypes.c_int(_CAPTURE_MODE_RELAXED)
    if code := library.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
        library.cudaGetLastError()
        raise RuntimeError(f"cudaThreadExchangeStreamCaptureMode failed with {code}")


def torch_runtime(
    register: Callable[[int, int], bool], unregister: Callable[[int], None]
) -> TorchRuntime:
    """On vLLM's batched copy, which every release has."""
    from vllm import _custom_ops as ops

    if current_platform.is_xpu():
        calls = Calls(torch.xpu, ops.swap_blocks_batch, PIN_MEMORY, pointer_type=torch.uint64)
        return TorchRuntime(calls, register, unregister)
    calls = Calls(
        torch.cuda, ops.swap_blocks_batch, PIN_MEMORY, lambda: CudaRTLibrary().cudaGetLastError()
    )
    return TorchRuntime(calls, register, unregister, _relax_stream_capture)


def find_runtime() -> TorchRuntime | None:
    if not (current_platform.is_cuda_alike() or current_platform.is_xpu()):
        return None
    pinning = import_module("vllm.v1.kv_offload.cpu.host_register")
    return torch_runtime(pinning.host_register, pinning.host_unregister)


def check_pool_034(
    groups: Iterable[Mapping[str, Any]], layers: Mapping[str, torch.Tensor], blocks: int
) -> None:
    """It would copy the wrong bytes of such a pool. `groups` has each layer's spec."""
    for name, spec in (item for group in groups for item in group.items()):
        view = group_kernel_blocks(layers[name], blocks)
        stride = view.stride(0) * view.itemsize
        if isinstance(spec, AttentionSpec) and stride < spec.page_size_bytes:
            raise unsupported("a KV layout with heads outside blocks, such as LHBNC", "0.35")
