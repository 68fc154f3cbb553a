"""Builds the namespace from the workers' reports, on their model threads and the session's."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

from ...ipc.home import Home, host_id
from ...ipc.protocol import Footprint
from ...rules.keys import SlotLayout, digest_of, slot_size
from .digests import Stamp, digest_files
from .namespace_inputs import shard_inputs
from .traits import Traits
from .weights import LoadedWeights


@dataclass
class WorkerReport(KVConnectorHandshakeMetadata):
    """A worker's report."""

    rank: int
    keeper: str  # The same for the ranks that share one.
    slot_bytes: int
    inputs: dict[str, Any]
    only_own_bytes: bool
    unified_memory: bool
    devices: dict[str, int] = field(default_factory=dict)  # Its GPU's memory, by its id.
    files: list[Stamp] = field(default_factory=list)
    digest: str | None = None
    unidentified: str | None = None  # Why the weights can't be told from others.
    problem: str | None = None  # Why it can't copy blocks.


@dataclass(frozen=True)
class RankAssignment:
    """A rank's place in its host's keeper."""

    layout: SlotLayout
    shard: int
    engine_id: str = ""  # The scheduler's.
    host: int = 0
    hosts: int = 1
    relays: bool = False  # It carries erasures between its host and the others.


@dataclass(frozen=True)
class Identity:
    layout: SlotLayout  # On the scheduler's host.
    assignments: dict[int, RankAssignment]  # By rank.
    spans_hosts: bool
    unsavable: str | None  # Why no copy may go to disk.
    inputs: dict[str, Any]


def is_unified() -> bool:
    """Whether the current GPU shares the host's memory. Only a worker may ask."""
    index = current_platform.is_cuda() and torch.accelerator.current_device_index()
    return current_platform.is_cuda() and current_platform.is_integrated_gpu(index)


def keeper_name(home: Home) -> str:
    """Not the name of the socket that answers: the namespace mustn't depend on when one is up.

    Containers with different ids that share a keeper count as hosts of their own.
    """
    return f"{host_id()}:{home.path}"


def model_names(config: VllmConfig) -> str:
    """One a line."""
    served, model = config.model_config.served_model_name, config.model_config.model
    names = [*([served] if isinstance(served, str) else served or []), model]
    if os.path.exists(model):
        names.append(os.path.realpath(model))
    return "\n".join(dict.fromkeys(names))[:2048]


def describe_worker(
    config: VllmConfig,
    caches: KVCacheConfig,
    page_sizes: list[list[int]],
    only_own_bytes: bool,
    weights: LoadedWeights,
    traits: Traits,
) -> WorkerReport:
    parallel, home = config.parallel_config, Home.from_environ()
    slot_bytes = slot_size(max(map(sum, page_sizes)))
    inputs = shard_inputs(config, caches, traits) | {"pages": page_sizes}
    keeper = keeper_name(home)
    shard = WorkerReport(parallel.rank, keeper, slot_bytes, inputs, only_own_bytes, is_unified())
    if not current_platform.is_cpu():
        index = torch.accelerator.current_device_index()
        gpu = torch.get_device_module().get_device_properties(index)
        shard.devices = {str(getattr(gpu, "uuid", shard.rank)): gpu.total_memory}
    try:
        shard.files = weights.loaded_files(config, traits)
        if not shard.files:
            shard.digest = weights.name_by_checksum(config, home)
        elif parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend == "ray":
            shard.digest = digest_files(shard.files, home)  # The scheduler can't read these.
    except Exception as error:  # Of any kind: no engine ends for want of a name.
        shard.unidentified = str(error) or repr(error)
    return shard


def footprint_of(shards: Sequence[WorkerReport]) -> Footprint:
    files = list(dict.fromkeys(file for shard in shards for file in shard.files))
    return Footprint(
        {id: size for shard in shards for id, size in shard.devices.items()},
        sum(file.size for file in files),
        os.path.dirname(os.path.realpath(files[0].path)) if files else None,
        any(shard.unified_memory for shard in shards),
    )


def _weights_digest(shards: Sequence[WorkerReport], home: Home) -> str:
    for shard in shards:
        if shard.unidentified:
            raise OSError(shard.unidentified)
    files = {tuple(shard.files) for shard in shards if shard.digest is None}
    digests = {shard.digest for shard in shards if shard.digest}
    return digest_of({"weights": sorted(digests | {digest_files(own, home) for own in files})})


def identify(
    config: VllmConfig,
    inputs: dict[str, Any],
    shards: Sequence[WorkerReport],
    replicated: bool,
    home: Home,
) -> Identity:
    """Slow the first time, since it waits for the weights to be hashed."""
    shards = sorted(shards, key=lambda shard: shard.rank)
    unsavable = None
    if not all(shard.only_own_bytes for shard in shards):
        unsavable = "blocks in this KV layout may carry other requests' bytes"
    try:
        weights = _weights_digest(shards, home)
    except Exception as error:
        weights, unsavable = secrets.token_hex(16), f"the weights can't be identified: {error}"
    inputs = inputs | {"weights": weights, "shards": [shard.inputs for shard in shards]}
    assert config.kv_transfer_config is not None
    label, engine_id = model_names(config), str(config.kv_transfer_config.engine_id)

    assignments: dict[int, RankAssignment] = {}
    keepers = sorted({shard.keeper for shard in shards})
    spans_hosts = keepers != [keeper_name(home)]
    for host, keeper in enumerate(keepers):
        local = [shard for shard in shards if shard.keeper == keeper]
        kept = local[:1] if replicated else local  # Ranks with the same bytes keep one copy.
        namespace = digest_of(inputs | {"ranks": [shard.rank for shard in kept]})
        layout = SlotLayout(namespace, weights, label, tuple(shard.slot_bytes for shard in kept))
        for place, shard in enumerate(local):
            number, relays = 0 if replicated else place, spans_hosts and not place
            assignments[shard.rank] = RankAssignment(
                layout, number, engine_id, host, len(keepers), relays
            )
    parallel = config.parallel_config
    tp = parallel.tensor_parallel_size
    stage = tp * parallel.prefill_context_parallel_size
    for rank in range(parallel.world_size):
        # Prefill context ranks that copy another's KV send no report of their own.
        if rank not in assignments:
            twin = assignments[rank // stage * stage + rank % tp]
            assignments[rank] = replace(twin, relays=False)
    own = next((shard for shard in shards if shard.keeper == keeper_name(home)), shards[0])
    return Identity(assignments[own.rank].layout, assignments, spans_hosts, unsavable, inputs)
