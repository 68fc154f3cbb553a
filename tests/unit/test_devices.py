"""A worker finds its own GPU's NUMA node, however vLLM has numbered the GPUs."""

from types import SimpleNamespace

import pytest
import torch

from pendra_vllm.transfer.device import UNCAPPED_ALLOCATOR_BYTES, Gpu

MIB = 1 << 20


@pytest.mark.parametrize(
    ("visible", "assigned", "index", "physical"),
    [
        (None, None, 3, 3),
        ("4,6", None, 1, 6),
        (None, [5], 5, 5),  # --device-ids 5, and a Ray worker.
        (None, [2, 1, 0], 2, 2),
        ("4,5,6,7", [7, 6], 3, 7),
        ("6", [4, 5, 6, 7], 0, 6),
    ],
)
def test_the_node_is_that_of_the_physical_gpu(monkeypatch, visible, assigned, index, physical):
    from vllm.platforms import interface

    from pendra_vllm.engine.connector.worker import devices

    class Cuda(interface.Platform):
        """With vLLM's own numbering. NVML's answer is made up: a node for each GPU."""

        _enum = interface.PlatformEnum.CUDA
        device_control_env_var = "TEST_VISIBLE_DEVICES"

        @classmethod
        def get_device_numa_node(cls, device_id):
            return 100 + cls.device_id_to_physical_device_id(device_id)

    monkeypatch.setenv("TEST_VISIBLE_DEVICES", visible or "")
    monkeypatch.setattr(interface, "_assigned_physical_gpu_ids", assigned)
    monkeypatch.setattr(devices, "current_platform", Cuda())
    assert devices.numa_node_of(index) == 100 + physical


@pytest.mark.parametrize(
    ("fraction", "reserved", "spare"),
    [(0.5, 3000, 1000), (0.5, 4500, 2000), (1.0, 3000, 2000 - UNCAPPED_ALLOCATOR_BYTES // MIB)],
)
def test_what_torch_may_yet_take_is_not_spare(monkeypatch, fraction, reserved, spare):
    module = SimpleNamespace(
        mem_get_info=lambda _: (2000 * MIB, 8000 * MIB),
        get_per_process_memory_fraction=lambda _: fraction,
        memory_reserved=lambda _: reserved * MIB,
    )
    assert all(hasattr(torch.cuda, name) for name in vars(module))
    monkeypatch.setattr(torch, "get_device_module", lambda: module)
    assert Gpu(None).spare_bytes() == spare * MIB
