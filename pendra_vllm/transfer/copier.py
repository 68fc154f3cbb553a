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
        # An engine for pinned memory may reach it from a kernel, so it is given no other.
        loading, storing = (device.new_engine(pool, out, ring.is_pinned) for out in (False, True))
        self.marks = Marks(loading)
        # Two each way, so that one is filled while the other runs.
        ins = [Channel(device, loading, pool, False) for _ in range(2)]
        outs = [Channel(device, storing, pool, True) for _ in range(2)]
        self.inbound = Inbound(device, pool, ring, self.marks, ins)
        self.outbound = Outbound(device, pool, ring, self.marks, outs)
