"""Narrows packed rows to each KV group's own pages.

Where layers interleave within a block, vLLM offers the whole row for every group. The rest of
the row holds whatever its last owner left, and that may have been a private request.
"""

from collections.abc import Mapping

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import get_offloading_group_ids
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches, CanonicalKVCacheTensor


def narrow_packed_rows(
    caches: CanonicalKVCaches, layers: Mapping[str, torch.Tensor], config: KVCacheConfig
) -> bool:
    """Changes `caches` in place. False if blocks may still carry others' bytes."""
    groups = [config.kv_cache_groups[id] for id in get_offloading_group_ids(config)]
    owned = [sum(s.unpadded_page_size_bytes for s in g.kv_cache_specs.values()) for g in groups]
    offered = [sum(ref.page_size_bytes for ref in refs) for refs in caches.group_data_refs]
    if all(whole <= own for whole, own in zip(offered, owned, strict=True)):
        return True
    row = caches.tensors[0].tensor
    if config.kv_cache_layout is None or not KVCacheLayout[config.kv_cache_layout].is_block_compact:
        return False
    spans_by_group = []
    for group in groups:
        spans: list[list[int]] = []
        pages = {
            (layers[name].data_ptr() - row.data_ptr(), spec.unpadded_page_size_bytes)
            for name, spec in group.kv_cache_specs.items()
        }
        for start, size in sorted(pages):
            if start < 0 or start + size > row.shape[1]:
                return False
            if spans and start <= spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], start + size)
            else:
                spans.append([start, start + size])
        spans_by_group.append(spans)
    caches.tensors, caches.group_data_refs = [], []
    for spans in spans_by_group:
        refs = []
        for start, end in spans:
            refs.append(CanonicalKVCacheRef(len(caches.tensors), end - start))
            caches.tensors.append(CanonicalKVCacheTensor(row[:, start:end], end - start))
        caches.group_data_refs.append(refs)
    return True
