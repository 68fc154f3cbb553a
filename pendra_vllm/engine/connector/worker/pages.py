"""Finds each KV group's pages in the pool, and narrows packed rows to them.

Where layers interleave within a block, vLLM offers the whole row for every group. The rest of
the row holds whatever its last owner left, and that may have been a private request. vLLM also
takes any gap between a layer's pages for such a row, and sees none between Mamba states. So
wherever there is a gap, the layers' own views say where the pages are. It runs once, on the
model's thread.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.v1.kv_cache_interface import group_kernel_blocks
from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches, CanonicalKVCacheTensor

from ....transfer.plan import PoolPages

Groups = Sequence[Mapping[str, Any]]  # Those that are offloaded, each with its layers' specs.


def find_pages(
    caches: CanonicalKVCaches, layers: Mapping[str, torch.Tensor], groups: Groups, blocks: int
) -> tuple[PoolPages, bool]:
    """The pool, and whether its blocks hold only their own request's bytes."""
    only_own_bytes = narrow_packed_rows(caches, layers, groups, blocks)
    pages = [
        [caches.tensors[ref.tensor_idx].tensor[:, : ref.page_size_bytes] for ref in refs]
        for refs in caches.group_data_refs
    ]
    return PoolPages(pages), only_own_bytes


def _is_one_piece(page: torch.Tensor) -> bool:
    last = sum((size - 1) * stride for size, stride in zip(page.shape, page.stride(), strict=True))
    return last + 1 == page.numel()


def narrow_packed_rows(
    caches: CanonicalKVCaches, layers: Mapping[str, torch.Tensor], groups: Groups, blocks: int
) -> bool:
    """Changes `caches` in place. False if blocks may still carry others' bytes."""
    specs = {name: spec for group in groups for name, spec in group.items()}
    views = {name: group_kernel_blocks(layers[name], blocks) for name in specs}
    if all(v.stride(0) * v.itemsize <= specs[name].page_size_bytes for name, v in views.items()):
        return True
    # By address, since layers may share their KV.
    owned = [{views[name].data_ptr(): views[name] for name in group} for group in groups]
    if not all(_is_one_piece(view[0]) for view in views.values()):
        row = caches.tensors[0].page_size_bytes
        return all(sum(view[0].nbytes for view in own.values()) == row for own in owned)
    caches.tensors, caches.group_data_refs = [], []
    for own in owned:
        spans: list[torch.Tensor] = []
        for address in sorted(own):
            view = own[address].view(torch.int8)
            size, stride = view[0].nbytes, view.stride(0)
            adjacent = spans and spans[-1].data_ptr() + spans[-1].shape[1] == address
            if adjacent and spans[-1].stride(0) == stride:
                view = spans.pop()
                size += view.shape[1]
            spans.append(view.as_strided((blocks, size), (stride, 1)))
        first = len(caches.tensors)
        caches.tensors += [CanonicalKVCacheTensor(span, span.shape[1]) for span in spans]
        caches.group_data_refs.append(
            [CanonicalKVCacheRef(first + i, span.shape[1]) for i, span in enumerate(spans)]
        )
    return True
