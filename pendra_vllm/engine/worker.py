"""The worker side: moves blocks between this rank's pool and the keeper's segments."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from vllm.platforms import current_platform
from vllm.v1.kv_offload.base import (
    CanonicalKVCaches,
    DevicePointers,
    LoadStoreSpec,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.cpu.platforms.factory import get_device_runtime

from ..keeper import protocol as p
from ..keeper.client import KeeperClient
from ..keeper.home import Home
from ..keeper.link import Link
from ..rules.keys import Layout
from ..transfer.copier import Copier
from ..transfer.device import Runtime
from ..transfer.mappings import Mappings
from ..transfer.plan import DeviceBlocks
from .jobs import LoadOrder, StoreOrder
from .loads import Loads
from .stores import Stores

# An engine with only a load to wait for would spin, and take a core from that load.
IDLE_PATIENCE_SECONDS = 0.005


def _runtime(model_is_idle: Callable[[], bool]) -> Runtime:
    if current_platform.is_cpu():
        from ..transfer.cpu import CpuRuntime

        return CpuRuntime(model_is_idle)
    runtime = get_device_runtime()
    if not runtime.capabilities.cpu_offload:
        raise ValueError(f"Pendra can't run on {current_platform.device_name}: vLLM can't copy KV.")
    return runtime


def _thread_entry(device: torch.device) -> Callable[[], None]:
    if device.type == "cpu":
        from ..transfer.cpu import leave_model_core

        return leave_model_core
    return lambda: torch.accelerator.set_device_index(device.index)


def _numa_node(device: torch.device) -> int | None:
    find = getattr(type(current_platform), "get_device_numa_node", None)
    return find(device.index) if find else None


def _device_blocks(pointers: DevicePointers) -> DeviceBlocks:
    """vLLM lists them by group, then page, then block."""
    groups, start = [], 0
    addresses, sizes = pointers.ptrs.view(np.int64), pointers.sizes.view(np.int64)
    counts = zip(pointers.group_block_counts, pointers.group_data_ref_counts, strict=True)
    for blocks, pages in counts:
        if blocks:
            end = start + blocks * pages
            groups.append((addresses[start:end].reshape(pages, blocks).T, sizes[start:end:blocks]))
            start = end
    return DeviceBlocks(groups)


class PendraWorker(OffloadingWorker):
    def __init__(
        self, caches: CanonicalKVCaches, home: Home, variables: Mapping[str, str], engine_id: str
    ) -> None:
        self.page_sizes = [[ref.page_size_bytes for ref in g] for g in caches.group_data_refs]
        self._model_is_idle = False
        self._patience = 0.0
        self._device = caches.tensors[0].tensor.device
        self._slot_bytes = 0
        runtime, enter_thread = _runtime(lambda: self._model_is_idle), _thread_entry(self._device)
        copier = Copier(runtime, [size for sizes in self.page_sizes for size in sizes])
        self._mappings = Mappings(runtime, enter_thread)
        self._loads = Loads(copier, self._mappings, enter_thread)
        self._stores = Stores(copier, self._mappings)
        callbacks = self._on_push, self._mappings.remove_all, enter_thread
        self.client = KeeperClient(home, variables, "worker", engine_id, *callbacks)

    def attach(self, layout: Layout, shard: int) -> None:
        self._slot_bytes = layout.slot_bytes[shard]
        self.client.attach(p.Attach(layout, shard, _numa_node(self._device)))

    def _on_push(self, link: Link, push: p.Map | p.Unmap, fd: int) -> None:
        if isinstance(push, p.Map):
            self._mappings.add(push.segment, fd, push.slots, push.slot_bytes)
        else:
            self._mappings.remove(push.segment, lambda: link.tell(p.Unmapped(push.segment)))

    def begin_step(self, idle: bool) -> None:
        self._model_is_idle, self._patience = idle, IDLE_PATIENCE_SECONDS * idle

    def expect_store(self, job_id: int, order: LoadStoreSpec) -> None:
        assert isinstance(order, StoreOrder)
        if link := self.client.link:
            self._stores.expect(job_id, link, order, self._slot_bytes)

    def submit_store(
        self, job_id: int, device_ptrs: DevicePointers, dst_spec: LoadStoreSpec
    ) -> bool:
        self._stores.submit(job_id, _device_blocks(device_ptrs))
        return True

    def start_stores(self) -> None:
        self._stores.start_copies()

    def submit_load(
        self,
        job_id: int,
        src_spec: LoadStoreSpec,
        device_ptrs: DevicePointers,
        expedited: bool = False,
    ) -> bool:
        assert isinstance(src_spec, LoadOrder)
        if (link := self.client.link) is None or not src_spec.keys:
            return False
        self._loads.start(job_id, link, src_spec, _device_blocks(device_ptrs), self._slot_bytes)
        return True

    def get_finished(self) -> list[TransferResult]:
        patience, self._patience = self._patience, 0.0  # vLLM's polls between steps mustn't wait.
        return self._stores.finished() + self._loads.finished(patience)

    def wait(self, job_ids: set[int]) -> None:
        self._loads.call_off(job_ids)
        for transfer in self._stores.fence(job_ids):
            transfer.stream.synchronize()

    def make_compute_wait(self, job_ids: set[int]) -> None:
        self._loads.call_off(job_ids)
        for transfer in self._stores.fence(job_ids):
            transfer.stream.make_compute_wait()

    def shutdown(self) -> None:
        self._loads.close()
        self._stores.close()
        self.client.close()
        self._mappings.close()
