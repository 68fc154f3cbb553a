"""Has the keeper give RAM back before a model loads into host memory. For the model's thread."""

import contextlib

import psutil
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ....ipc import protocol as p
from ....ipc.connection import call_keeper
from ....ipc.home import Home
from ...identity.namespace import is_unified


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
