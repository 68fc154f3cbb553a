"""Builds a rank's marks, and its ways in and out of the pool, in the model's thread at start."""

from .device import Device
from .inbound import Inbound
from .outbound import Outbound
from .plan import PoolPages
from .ring import Ring
from .streams import Channel, Marks


class Copier:
    def __init__(self, device: Device, pool: PoolPages, ring: Ring) -> None:
        self.device, self.pool, self.ring, self.slot_bytes = device, pool, ring, ring.slot_bytes
        sizes = [size for group in pool.page_sizes for size in group]
        # An engine for pinned memory may read it from a kernel, so it is given no other.
        loading, storing = (
            device.runtime.create_copy_engine(
                device_to_cpu=to_host, host_memory_is_pinned=ring.is_pinned, page_sizes=sizes
            )
            for to_host in (False, True)
        )
        self.marks = Marks(loading)
        # Two each way, so that one is filled while the other runs.
        ins = [Channel(device, loading, pool, False) for _ in range(2)]
        outs = [Channel(device, storing, pool, True) for _ in range(2)]
        self.inbound = Inbound(device, pool, ring, self.marks, ins)
        self.outbound = Outbound(device, pool, ring, self.marks, outs)
