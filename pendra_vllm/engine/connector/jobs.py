"""What the scheduler's thread sends each rank's model thread: plain data, quick to unpickle."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import TransferJob
from vllm.v1.kv_offload.base import LoadStoreSpec

from ...rules.privacy import Reach
from ...transfer.plan import Blocks
from ..identity.namespace import RankAssignment


@dataclass
class LoadOrder(LoadStoreSpec):
    packed_keys: bytes  # End to end: unpickling a list would hold up the model's thread.
    tiers: bytes  # The `Tier` of each key.
    reach: Reach

    def keys(self, first: int, last: int) -> list[bytes]:
        packed, size = self.packed_keys, len(self.packed_keys) // len(self.tiers)
        return [packed[at : at + size] for at in range(first * size, last * size, size)]


@dataclass
class StoreBatch:
    """Blocks of any requests, or of none, that earlier steps have computed."""

    id: int
    blocks: Blocks
    leases: list[tuple[bytes, int]]  # An encoded `Reserve`, and how many of the blocks it takes.


@dataclass
class Step(KVConnectorMetadata):
    idle: bool = False
    loads: dict[int, TransferJob] = field(default_factory=dict)
    called_off: set[int] = field(default_factory=set)  # Loads whose blocks have been freed.
    stores: StoreBatch | None = None
    # Blocks that this step overwrites while a store has yet to read them. None if unknown.
    overwritten: set[int] | None = field(default_factory=set)
    assignments: dict[int, RankAssignment] = field(default_factory=dict)  # Sent once.
