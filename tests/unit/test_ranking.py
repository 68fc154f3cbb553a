"""The batched order of use, beside a plain list."""

import random

import pytest

from pendra_vllm.tiers.disk.order import Order
from pendra_vllm.tiers.ram.ranking import Ranked, Ranking


@pytest.mark.parametrize("seed", range(5))
def test_it_orders_items_as_a_list_would_and_keeps_few_that_have_left(seed):
    generator, ranking = random.Random(seed), Ranking()
    items, places = (
        [Ranked() for _ in range(60)],
        {},
    )  # Whether each is proven, and when it was used.
    for now in range(1500):
        start = generator.randrange(len(items))
        some = items[start : start + generator.randint(0, 25)]
        held, action = [item for item in some if item in places], generator.random()
        if action < 0.3:
            ranking.remove(held)
            places = {item: place for item, place in places.items() if item not in held}
        elif action < 0.6:
            ranking.refresh(held, now)
            places |= {item: (places.pop(item)[0], now) for item in reversed(held)}
        else:
            ranking.put(some * 2, proven := action < 0.8, now)  # A client may name a key twice.
            places = {item: place for item, place in places.items() if item not in some}
            places |= dict.fromkeys(reversed(some), (proven, now))
        assert list(ranking.lowest_first(10**9)) == sorted(places, key=places.get)
        assert list(ranking.lowest_first(0)) == sorted(places, key=lambda x: places[x][::-1])
        assert set(ranking.unused_since(now - 9)) == {x for x in places if places[x][1] <= now - 9}
        assert sum(len(b.items) for queue in ranking.queues for b in queue) <= 2 * len(places)


@pytest.mark.parametrize("seed", range(3))
def test_the_disks_order_is_that_of_a_list(seed, monkeypatch):
    monkeypatch.setattr("pendra_vllm.tiers.disk.order.PIECE_RUNS", 4)
    draw, runs, order, model = random.Random(seed), [object() for _ in range(40)], Order(), []
    for _ in range(2000):
        run, place = draw.choice(runs), draw.choice(("first", "last", "out"))
        order.remove(run) if place == "out" else order.put(run, place == "last")
        model = [other for other in model if other is not run]
        model = [run] * (place == "first") + model + [run] * (place == "last")
        assert (list(order), run in order) == (model, place != "out")
