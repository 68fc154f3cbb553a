"""The RAM tier's policy beside plain LRU, on seeded traffic of several shapes."""

import random

import pytest

from benchmarks.policies import Lru, Pendra, hit_rate
from pendra_vllm.rules.rates import Rate, loading_clearly_loses


def chats(generator, returning, gap):
    """Each prompt is a list of block ids. A chat that returns once tends to go on."""
    due, next_id = {}, 0
    for turn in range(6000):
        prompt = due.pop(turn, [])
        goes_on = generator.random() < (returning[1] if prompt else returning[0])
        prompt = prompt + list(range(next_id, next_id := next_id + generator.randint(2, 8)))
        if goes_on and len(prompt) < 100:
            due.setdefault(turn + 1 + int(generator.expovariate(1 / gap)), prompt)
        yield prompt


def test_it_beats_lru_where_most_prompts_never_return():
    trace = list(chats(random.Random(1), (0.15, 0.8), gap=200))
    assert hit_rate(Pendra(800), trace) > 1.3 * hit_rate(Lru(800), trace)


@pytest.mark.parametrize(("returning", "gap"), [((0.95, 0.0), 60), ((0.7, 0.7), 10)])
def test_it_keeps_up_with_lru_where_history_misleads_or_says_nothing(returning, gap):
    trace = list(chats(random.Random(2), returning, gap))
    assert hit_rate(Pendra(800), trace) > 0.99 * hit_rate(Lru(800), trace)


def test_a_rate_counts_overlapping_work_once_and_goes_out_of_date():
    now = [0.0]
    rate = Rate(lambda: now[0], valid_seconds=30)
    assert rate.recent() is None
    now[0] = 1
    for _ in range(4):
        rate.record(100, began_at=0)
    assert rate.recent() == pytest.approx(400)
    now[0] = 32
    assert rate.recent() is None


@pytest.mark.parametrize(
    ("load", "compute", "loses"), [(0.9, 0.1, False), (5, 3, False), (1.2, 0.1, True), (7, 3, True)]
)
def test_loading_loses_only_at_twice_as_long_and_a_second_more(load, compute, loses):
    assert loading_clearly_loses(load, compute) == loses
