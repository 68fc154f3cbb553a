"""What the scheduler tells the workers about a load or a store. Workers find copies by key."""

from dataclasses import dataclass

from vllm.v1.kv_offload.base import LoadStoreSpec


@dataclass
class LoadOrder(LoadStoreSpec):
    keys: list[bytes]
    on_disk: bytes  # A flag for each key.
    private: bool


@dataclass
class StoreOrder(LoadStoreSpec):
    keys: list[bytes]
    private: bool
    chain: int
    position: int  # How many of the request's keys come before these.
    salt: bytes
