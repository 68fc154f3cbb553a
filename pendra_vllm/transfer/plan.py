"""Where blocks lie in a rank's pool, and the pieces that copy them. Read by any thread.

In a slot, a block's pages stand end to end. A piece is one page, so it never leaves its slot,
and so never crosses from one host registration into another, which CUDA refuses.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from .runtime import Addresses

Blocks = NDArray[np.int64]  # A row for each: the number of its KV group, and its id in the pool.


def blocks_of(ids: Sequence[int] | NDArray[np.integer], group_sizes: Sequence[int]) -> Blocks:
    """From vLLM's form, in which the ids stand group by group."""
    return np.stack([np.repeat(np.arange(len(group_sizes)), group_sizes), ids], 1, dtype=np.int64)


class PoolPages:
    def __init__(self, groups: Sequence[Sequence[torch.Tensor]]) -> None:
        """For each KV group, its pages: views of bytes, with a row for each block."""
        self.groups = groups
        self.page_sizes = [[page.shape[1] for page in pages] for pages in groups]
        self.block_bytes: Addresses = np.array([sum(sizes) for sizes in self.page_sizes])
        self.most_pages = max(map(len, groups))
        rows = [[[p.data_ptr(), p.stride(0), p.shape[1]] for p in pages] for pages in groups]
        self._columns = [np.array(own, np.int64).reshape(-1, 3).T.copy() for own in rows]
        self._offsets = [sizes.cumsum() - sizes for *_, sizes in self._columns]

    def plan(
        self, blocks: Blocks, slots: Addresses, device: Addresses, host: Addresses, sizes: Addresses
    ) -> int:
        """Writes the pieces into the last three, and returns their count.

        In few numpy calls, since each may have to win the GIL back from the model's thread.
        """
        start = 0
        for number, (bases, strides, page_sizes) in enumerate(self._columns):
            own = blocks[:, 0] == number if len(self._columns) > 1 else slice(None)
            ids, shape = blocks[own, 1:], (-1, len(bases))
            if not (count := len(ids) * len(bases)):
                continue
            span = slice(start, start := start + count)
            np.add(ids * strides, bases, out=device[span].reshape(shape))
            np.add(slots[own, None], self._offsets[number], out=host[span].reshape(shape))
            sizes[span].reshape(shape)[:] = page_sizes
        return start
