"""The keeper's policy behind a modelled pool, beside plain LRU, on seeded traffic."""

import random

import pytest

from benchmarks.policies import Lru, replay
from benchmarks.replay import Replay, Request
from pendra_vllm.rules.rates import Rate, loading_clearly_loses
from pendra_vllm.rules.units import DAY
from pendra_vllm.tiers import history


def chats(seed, returning, gap, requests=4000, seconds=1):
    """A chat's first turn returns with one chance, and each later one with another."""
    draw, due, next_id, trace = random.Random(seed), {}, 0, []
    for turn in range(requests):
        prompt = due.pop(turn, [])
        goes_on = draw.random() < (returning[1] if prompt else returning[0])
        prompt = prompt + list(range(next_id, next_id := next_id + draw.randint(2, 8)))
        if goes_on and len(prompt) < 100:
            due.setdefault(turn + 1 + int(draw.expovariate(1 / gap)), prompt)
        trace.append(Request(turn * seconds, prompt, 512 * len(prompt), 100))
    return trace


def gain(trace, pool=300, ram=500):
    """Over an LRU as large as the two together."""
    return replay(trace, pool, ram, 512).total() / sum(map(Lru(pool + ram).serve, trace))


def test_it_beats_lru_where_most_prompts_never_return():
    trace = chats(1, (0.15, 0.8), gap=200, requests=6000)
    assert gain(trace, pool=1, ram=799) > 1.3
    assert gain(trace) > 1.25  # The pool's part of the room stays LRU.


@pytest.mark.parametrize(("returning", "gap"), [((0.95, 0.0), 60), ((0.7, 0.7), 10)])
def test_it_keeps_up_with_lru_where_history_misleads_or_says_nothing(returning, gap):
    assert gain(chats(2, returning, gap)) > 0.99


def test_until_it_has_learnt_anything_the_pool_and_ram_are_one_lru():
    assert gain(chats(3, (0.5, 0.5), gap=40, requests=200), pool=70, ram=90) == 1


def test_where_nothing_returns_the_newest_stay():
    trace = chats(4, (0, 0), gap=1, requests=1000)
    again = [request._replace(seconds=1000) for request in trace[-120:]]
    assert gain(trace + again[::-1]) == 1


def test_in_a_loop_too_long_for_lru_it_keeps_a_part():
    trace = [Request(n, range(n % 120 * 10, n % 120 * 10 + 10), 5120, 0) for n in range(1200)]
    assert sum(map(Lru(800).serve, trace)) == 0
    assert replay(trace, 300, 500, 512).total() > 0.25 * 12_000


def test_what_it_remembers_is_bounded(monkeypatch):
    monkeypatch.setattr(history, "USES", 256)
    pendra = Replay(300, 500, 512)
    assert sum(map(pendra.serve, chats(5, (0.5, 0.5), gap=10, requests=1500))) > 1000
    assert len(pendra.cache.ram.history.by_tag) <= 256
    pendra.close()


def test_a_small_write_budget_lasts_and_goes_to_what_returns():
    trace = chats(6, (0.15, 0.8), gap=200, seconds=DAY / 4000)
    by_arrival, paced = (Replay(100, 100, 512, 2000, paced) for paced in (False, True))
    written = []
    for request in trace:
        by_arrival.serve(request), paced.serve(request)
        written.append(len(paced.disk.saved))
    assert written[-1] <= 4000
    assert written[500] < 1500, "by arrival, the burst of 2,000 is gone by then"
    assert paced.hits["DISK"] > 1.25 * by_arrival.hits["DISK"]
    by_arrival.close(), paced.close()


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
