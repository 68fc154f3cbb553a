"""The two hosts that are modelled, from published figures: of a range, the harder end."""

from dataclasses import dataclass

from pendra_vllm.rules.units import GB, KIB

LINK_RATE = 50 * GB  # For each GPU, each way.
PIN_RATE = 10 * GB  # Under one lock for the whole host, which other calls wait for.
CALL_SECONDS = 10e-6  # Of CPU time, for each call into the runtime.
HOST_COPY_RATE = 10 * GB  # For each rank's ring.
FAULT_RATE = 2 * GB  # For each of the keeper's threads.
DRIVE_RATE = 3 * GB
CORES = 32


@dataclass(frozen=True)
class GpuHost:
    name: str
    ranks: int
    layers: int
    page_bytes: int
    pool_bytes: int
    ram_bytes: int
    step_seconds: float
    prefill_rate: int  # Bytes of KV a second.

    @property
    def block_bytes(self) -> int:
        return self.ranks * self.layers * self.page_bytes


ONE = GpuHost("1 GPU", 1, 32, 64 * KIB, 55 * GB, 100 * GB, 0.005, 4 * GB)
EIGHT = GpuHost("TP 8", 8, 80, 8 * KIB, 450 * GB, 1000 * GB, 0.015, 6 * GB)
