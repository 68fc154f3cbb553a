"""Where the model goes into the host's own memory, the cache makes room for it first."""

import contextlib
import sys
from typing import Any

import psutil
import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ..keeper import protocol as p
from ..keeper.home import Home
from ..keeper.link import call_keeper
from .wraps import wrap


def is_unified() -> bool:
    """Whether the current GPU shares the host's memory. Only a worker may ask."""
    return current_platform.is_cuda() and current_platform.is_integrated_gpu(
        torch.accelerator.current_device_index()
    )


def _wanted_bytes(config: VllmConfig) -> int:
    cache, total = config.cache_config, psutil.virtual_memory().total
    if is_unified() or cache.kv_cache_memory_bytes is None:
        return int(total * cache.resolved_gpu_memory_utilization)  # vLLM wants all of it free.
    return cache.kv_cache_memory_bytes * config.parallel_config.local_world_size


def make_room(config: VllmConfig) -> None:
    if current_platform.is_cpu() or is_unified():
        # With no keeper, there is nothing to give back.
        with contextlib.suppress(OSError):
            call_keeper(Home.from_environ(), p.MakeRoom(_wanted_bytes(config)), p.Done, timeout=30)


def make_room_at_start(worker: Any) -> None:
    """Call as a worker is built. vLLM measures free memory just after the call wrapped here."""
    modules = (sys.modules[kind.__module__] for kind in type(worker).__mro__)
    module = next((m for m in modules if hasattr(m, "init_worker_distributed_environment")), None)
    if module is None:  # Another platform's own worker.
        return

    @wrap(module, "init_worker_distributed_environment", unless="before_memory_snapshot")
    def make_room_first(original: Any, config: VllmConfig, *args: Any, **kwargs: Any) -> Any:
        if config.kv_transfer_config:
            make_room(config)
        return original(config, *args, **kwargs)
