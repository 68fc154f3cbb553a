"""Finds a worker's copy runtime and its nearest NUMA node, on the model's thread at the start."""

from collections.abc import Callable
from pathlib import Path

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.platforms.interface import get_assigned_physical_gpu_ids
from vllm.triton_utils import HAS_TRITON
from vllm.utils.cpu_resource_utils import parse_id_list

from ....faults import Contained
from ....transfer.device import Device, Gpu
from ....transfer.kernels.cpu import CpuRuntime
from ....transfer.runtime import Runtime

FindRuntime = Callable[[], Runtime | None]  # None if the platform has none.


def numa_node_of(index: int) -> int | None:
    """`index` is torch's. vLLM's own ids differ from it under `--device-ids` and Ray."""
    platform = type(current_platform)
    if (find := getattr(platform, "get_device_numa_node", None)) is None:
        return None
    if (assigned := get_assigned_physical_gpu_ids()) and not current_platform.is_xpu():
        index = assigned.index(platform.visible_device_id_to_physical_device_id(index))
    node: int | None = find(index)
    return node


def open_device(
    device: torch.device, config: VllmConfig, find_runtime: FindRuntime, is_idle: Callable[[], bool]
) -> Device:
    if current_platform.is_cpu():
        return Device(CpuRuntime(is_idle))
    if (runtime := find_runtime()) is None:
        raise ValueError(f"vLLM can't copy KV on {current_platform.device_name}")
    node, cores = None, []
    with Contained("find its GPU's NUMA node"):
        if (node := numa_node_of(device.index)) is not None:
            cpulist = Path(f"/sys/devices/system/node/node{node}/cpulist")
            cores = parse_id_list(cpulist.read_text().strip()) if cpulist.exists() else []
    parallel = config.parallel_config
    ranks = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    return Gpu(runtime, node, cores, ranks, device.index, HAS_TRITON)
