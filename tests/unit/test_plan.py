"""Planned pieces against the naive list: one for each page of each block."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from pendra_vllm.transfer.plan import PoolPages, blocks_of

BLOCKS = 6
pages = st.tuples(st.integers(1, 9), st.integers(0, 5))  # Its size, and the gap after it.
groups = st.lists(st.lists(pages, max_size=4), min_size=1, max_size=3)


@given(groups, st.lists(st.tuples(st.integers(0, 2), st.integers(0, BLOCKS - 1)), min_size=1))
def test_each_page_of_each_block_gets_its_own_place_in_the_slot(groups, wanted):
    views = [
        [torch.empty(BLOCKS, size + gap, dtype=torch.int8)[:, :size] for size, gap in group]
        for group in groups
    ]
    blocks = np.array([(group % len(groups), id) for group, id in wanted])
    slots, expected = 1000 * np.arange(1, len(blocks) + 1), []
    for (group, id), host in zip(blocks.tolist(), slots.tolist(), strict=True):
        for page in views[group]:
            expected.append((page[id].data_ptr(), host, len(page[id])))
            host += len(page[id])
    columns = np.full((3, len(expected) + 1), -1)
    assert PoolPages(views).plan(blocks, slots, *columns) == len(expected)
    *pieces, past_the_end = map(tuple, columns.T.tolist())
    assert (sorted(pieces), past_the_end) == (sorted(expected), (-1, -1, -1))


def test_vllms_ids_stand_group_by_group():
    assert blocks_of(np.array([7, 8, 9], np.int32), [2, 0, 1]).tolist() == [[0, 7], [0, 8], [2, 9]]
