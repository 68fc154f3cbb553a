"""A kernel that copies small pages over the link, for our copy threads on an NVIDIA GPU.

For DMA the driver works through the pieces one by one, and holds up the model's launches meanwhile.
vLLM's own kernel only loads, and keeps too few reads in flight. The host's end must be pinned.
"""

import torch
import triton
import triton.language as tl

PROGRAMS = 32  # The fewest that fill an H100's link. Each takes a part of one processor.
CHUNK_WORDS = 1024


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def kernel(
    sources: tl.tensor, targets: tl.tensor, sizes: tl.tensor, count: tl.tensor, chunk: tl.constexpr
) -> None:
    for piece in range(tl.program_id(0), count, tl.num_programs(0)):
        source = tl.multiple_of(tl.load(sources + piece).to(tl.pointer_type(tl.int64)), 16)
        target = tl.multiple_of(tl.load(targets + piece).to(tl.pointer_type(tl.int64)), 16)
        words = tl.multiple_of(tl.load(sizes + piece) // 8, 2)
        for start in range(0, words, chunk):
            at = start + tl.arange(0, chunk)
            tl.store(target + at, tl.load(source + at, at < words), at < words)


def copy(*columns: torch.Tensor, is_src_access_order_any: bool) -> None:
    """Takes the place of vLLM's `swap_blocks_batch`. All must be multiples of 16 bytes."""
    on_device = [column.to("cuda", non_blocking=True) for column in columns]
    kernel[(PROGRAMS,)](*on_device, len(columns[0]), CHUNK_WORDS)
