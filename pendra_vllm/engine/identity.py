"""Puts the workers' reports together into the namespace, and seats each rank in it."""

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

from ..keeper.home import Home, host_id
from ..keeper.protocol import Footprint
from ..rules.keys import Layout, digest_of, slot_size
from .digests import Stamp, digest_files
from .facts import shard_facts
from .jobs import Seat
from .room import is_unified
from .weights import loaded_files, name_by_checksum


@dataclass
class Shard(KVConnectorHandshakeMetadata):
    """A worker's report."""

    rank: int
    keeper: str  # The same for the ranks that share one.
    slot_bytes: int
    facts: dict[str, Any]
    only_own_bytes: bool
    unified_memory: bool
    devices: dict[str, int] = field(default_factory=dict)  # Its GPU's memory, by its id.
    files: list[Stamp] = field(default_factory=list)
    digest: str | None = None
    unidentified: str | None = None  # Why the weights can't be told from others.
    problem: str | None = None  # Why it can't copy blocks.


@dataclass(frozen=True)
class Identity:
    layout: Layout  # On the scheduler's host.
    seats: dict[int, Seat]  # By rank.
    spans_hosts: bool
    unsavable: str | None  # Why no copy may go to disk.


def keeper_name(home: Home) -> str:
    """Not the name of the socket that answers: the namespace mustn't depend on when one is up.

    Containers with different ids that share a keeper are seated apart in it, as hosts are.
    """
    return f"{host_id()}:{home.path}"


def model_names(config: VllmConfig) -> str:
    """One a line."""
    served, model = config.model_config.served_model_name, config.model_config.model
    names = [*([served] if isinstance(served, str) else served or []), model]
    if os.path.exists(model):
        names.append(os.path.realpath(model))
    return "\n".join(dict.fromkeys(names))[:2048]


def describe_shard(
    config: VllmConfig,
    caches: KVCacheConfig,
    page_sizes: list[list[int]],
    only_own_bytes: bool,
    home: Home,
) -> Shard:
    parallel = config.parallel_config
    slot_bytes = slot_size(max(map(sum, page_sizes)))
    facts = shard_facts(config, caches) | {"pages": page_sizes}
    shard = Shard(parallel.rank, keeper_name(home), slot_bytes, facts, only_own_bytes, is_unified())
    if not current_platform.is_cpu():
        gpu = torch.get_device_module().get_device_properties(
            torch.accelerator.current_device_index()
        )
        shard.devices = {str(getattr(gpu, "uuid", shard.rank)): gpu.total_memory}
    try:
        shard.files = loaded_files(config)
        if not shard.files:
            shard.digest = name_by_checksum(config, home)
        elif parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend == "ray":
            shard.digest = digest_files(shard.files, home)  # The scheduler can't read these.
    except Exception as error:  # Of any kind: no engine ends for want of a name.
        shard.unidentified = str(error) or repr(error)
    return shard


def footprint_of(shards: Sequence[Shard]) -> Footprint:
    files = list(dict.fromkeys(file for shard in shards for file in shard.files))
    return Footprint(
        {id: size for shard in shards for id, size in shard.devices.items()},
        sum(file.size for file in files),
        os.path.dirname(os.path.realpath(files[0].path)) if files else None,
        any(shard.unified_memory for shard in shards),
    )


def _weights_digest(shards: Sequence[Shard], home: Home) -> str:
    for shard in shards:
        if shard.unidentified:
            raise OSError(shard.unidentified)
    files = {tuple(shard.files) for shard in shards if shard.digest is None}
    digests = {shard.digest for shard in shards if shard.digest}
    return digest_of({"weights": sorted(digests | {digest_files(own, home) for own in files})})


def identify(
    config: VllmConfig,
    facts: dict[str, Any],
    shards: Sequence[Shard],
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
    facts = facts | {"weights": weights, "shards": [shard.facts for shard in shards]}
    assert config.kv_transfer_config is not None
    label, engine_id = model_names(config), str(config.kv_transfer_config.engine_id)

    seats: dict[int, Seat] = {}
    keepers = sorted({shard.keeper for shard in shards})
    spans_hosts = keepers != [keeper_name(home)]
    for host, keeper in enumerate(keepers):
        local = [shard for shard in shards if shard.keeper == keeper]
        kept = local[:1] if replicated else local  # Ranks with the same bytes keep one copy.
        namespace = digest_of(facts | {"ranks": [shard.rank for shard in kept]})
        layout = Layout(namespace, weights, label, tuple(shard.slot_bytes for shard in kept))
        for place, shard in enumerate(local):
            number, relays = 0 if replicated else place, spans_hosts and not place
            seats[shard.rank] = Seat(layout, number, engine_id, host, len(keepers), relays)
    parallel = config.parallel_config
    tp = parallel.tensor_parallel_size
    stage = tp * parallel.prefill_context_parallel_size
    for rank in range(parallel.world_size):
        # Prefill context ranks that copy another's KV send no report of their own.
        if rank not in seats:
            seats[rank] = replace(seats[rank // stage * stage + rank % tp], relays=False)
    own = next((shard for shard in shards if shard.keeper == keeper_name(home)), shards[0])
    return Identity(seats[own.rank].layout, seats, spans_hosts, unsavable)
