"""Planned copies against the naive one: a copy for each page of each block."""

from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pendra_vllm.transfer.plan import DeviceBlocks, Slots, join


@st.composite
def jobs(draw):
    """Groups, slots, and the naive (block, device, host, size, registration) of each page."""
    gap = st.sampled_from([0, 0, 0, 1, -50])  # Mostly adjacent, so that there is much to merge.
    groups, slots, pages = [], [], []
    device, host, registration = 10_000, 50_000, 0
    for sizes in draw(st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1)):
        addresses = []
        for _ in range(draw(st.integers(0, 4))):
            host += draw(gap)
            registration += draw(gap)
            wanted = draw(st.sampled_from([True, True, True, False]))
            slots.append((host if wanted else 0, registration))
            for size in sizes:
                addresses.append(device := device + draw(gap))
                if wanted:
                    pages.append((len(slots) - 1, device, host, size, registration))
                device, host = device + size, host + size
        groups.append((np.array(addresses, np.int64).reshape(-1, len(sizes)), np.array(sizes)))
    return groups, np.array(slots, np.int64).reshape(-1, 2), pages


def rows(pieces):
    return list(zip(*(column.tolist() for column in pieces), strict=True))


def byte_moves(pieces):
    return [(device + at, host + at) for device, host, size in pieces for at in range(size)]


@settings(max_examples=150)
@given(jobs(), st.integers(0, 6))
def test_pieces_move_the_same_bytes_and_merge_all_that_may_be_merged(job, first):
    groups, slots, pages = job
    first = min(first, len(slots))
    pages = [page[1:] for page in pages if page[0] >= first]
    pieces = rows(DeviceBlocks(groups).pieces(first, Slots(*slots[first:].T)))
    assert byte_moves(pieces) == byte_moves(page[:3] for page in pages)

    of_each_byte = iter([registration for *_, size, registration in pages for _ in range(size)])
    registrations = [{next(of_each_byte) for _ in range(size)} for *_, size in pieces]
    assert all(len(found) == 1 for found in registrations)
    for ((device, host, size), one), (after, other) in pairwise(
        zip(pieces, registrations, strict=True)
    ):
        assert (device + size, host + size, one) != (*after[:2], other)


def test_a_job_planned_in_parts():
    layers = np.array([[100, 200], [108, 204]]), np.array([8, 4])
    packed = np.array([[300], [316], [332]]), np.array([16])
    blocks = DeviceBlocks([layers, packed])
    assert blocks.block_bytes.tolist() == [12, 12, 16, 16, 16]
    head = blocks.pieces(0, Slots(np.array([0, 1000]), np.array([1, 1])))
    tail = blocks.pieces(2, Slots(np.array([2000, 2016, 2032]), np.array([1, 1, 2])))
    expected = [(108, 1000, 8), (204, 1008, 4), (300, 2000, 32), (332, 2032, 16)]
    assert rows(join([head, tail])) == expected
