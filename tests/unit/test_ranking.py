"""The orders in which copies leave, each beside a plain list."""

import random
from types import SimpleNamespace

import pytest

from pendra_vllm.rules.worth import Kind, LifeTable, Part
from pendra_vllm.tiers.disk.order import Order
from pendra_vllm.tiers.history import Use
from pendra_vllm.tiers.ram.ranking import KEPT, Ranked, Ranking


def density(kind, seconds):
    """It rises with age, and then falls."""
    return -abs(seconds - 10.25 * kind.turn) + 10_000


@pytest.mark.parametrize("seed", range(5))
def test_it_orders_items_as_a_list_would_and_keeps_few_that_have_left(seed):
    draw, ranking = random.Random(seed), Ranking(SimpleNamespace(density=density))
    items, places, uses = [Ranked() for _ in range(60)], {}, []
    for now in range(1500):
        start, action = draw.randrange(len(items)), draw.random()
        some = items[start : start + draw.randint(0, 25)]
        uses = [*uses[-5:], Use(Kind(Part.PROMPT, draw.randrange(3)), now, now)]
        if action < 0.2:
            ranking.remove([item for item in some if item in places])
            places = {item: place for item, place in places.items() if item not in some}
        elif action < 0.3:
            while ranking.release(7, 2):
                pass
            places = {item: (0, *place[1:]) for item, place in places.items()}
        else:  # Of an earlier use perhaps, as in a spill. A client may name a key twice.
            use, holder, position = draw.choice(uses), draw.choice((0, 0, 7)), draw.random()
            ranking.put(some * 2, use, holder, position)
            places |= {item: (holder, use, -position, -at) for at, item in enumerate(some)}

        def worth(item, now=now, places=places):
            _, use, *nearness = places[item]
            return density(use.kind, now - use.used_at), use.used_at, nearness

        order = [item for _, cohort in ranking.lowest_first(now) for item in cohort.lowest_first()]
        pooled = {item for item in places if places[item][0]}
        assert set(order[: len(pooled)]) == pooled
        assert order[len(pooled) :] == sorted(places.keys() - pooled, key=worth)
        oldest = [item for cohort in ranking.oldest_first() for item in cohort.lowest_first()]
        assert oldest == sorted(places, key=lambda item: worth(item)[1:])
        assert sum(len(cohort.items) for cohort in ranking.oldest_first()) <= 2 * len(places)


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


def test_what_is_kept_is_never_lowest_and_goes_last_under_pressure():
    ranking, (kept, newer) = Ranking(LifeTable()), (Ranked(), Ranked())
    ranking.put([kept], Use(None, 0, 0), KEPT)
    ranking.put([newer], Use(None, 1, 1))
    assert [cohort.items for _, cohort in ranking.lowest_first(1000)] == [[newer]]
    assert [cohort.items for cohort in ranking.oldest_first(kept_last=True)] == [[newer], [kept]]
