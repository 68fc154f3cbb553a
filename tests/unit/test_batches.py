"""Batches against a plain model: each block goes once, in order, and is fenced in time."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from pendra_vllm.ipc import protocol as p
from pendra_vllm.rules.privacy import Reach

blocks = st.integers(1, 30)
steps = st.tuples(st.lists(st.lists(blocks, min_size=1, max_size=9), max_size=3), st.sets(blocks))


@given(st.lists(st.tuples(steps, st.booleans())), st.integers(1, 7))
def test_any_offers_and_overwrites(script, lease_blocks):
    from pendra_vllm.engine.connector.scheduler.stores.batches import (
        MIN_LEASE_BYTES,
        Batches,
        Offer,
    )

    batches, offered, sent, ended = Batches(ranks=2), [], [], []
    batches.slot_bytes = MIN_LEASE_BYTES // lease_blocks
    unsent, in_flight = set(), {}  # Blocks that still hold what is to be stored.
    for (offers, written), reports in [*script, (([], set()), True)]:
        for ids in offers:
            keys = [(len(offered) + place).to_bytes(4) for place in range(len(ids))]
            span = p.Span(
                keys, Reach.PRIVATE if len(ids) % 2 == 0 else Reach.ANY, len(offered), 5, b"salt"
            )
            offered += [(key, ids[i], span.reach, span.tag, 5 + i) for i, key in enumerate(keys)]
            batches.add(Offer(span, lambda keys=keys: ended.extend(keys)), [0] * len(ids), ids)
            unsent.update(ids)
        batch, overwritten = batches.take(written, hurry=reports)
        assert batch or not unsent & written
        if batch:
            in_flight[batch.id], unsent, ids = unsent, set(), iter(batch.blocks[:, 1].tolist())
            for reserve, count in batch.leases:
                spans = msgspec.msgpack.decode(reserve, type=p.Reserve).spans
                assert sum(len(span.keys) for span in spans) == count <= lease_blocks
                for s in spans:
                    places = enumerate(s.keys, s.position)
                    sent += [(key, next(ids), s.reach, s.tag, at) for at, key in places]
        assert overwritten == written & set().union(*in_flight.values())
        in_flight = {id: kept - written for id, kept in in_flight.items()}
        while reports and in_flight:
            before = len(ended)
            batches.reported(id := in_flight.popitem()[0], 1)
            assert len(ended) == before, "one rank isn't all"
            batches.reported(id, 1)
    assert (sent, sorted(ended), batches.pending) == (offered, [row[0] for row in offered], False)
