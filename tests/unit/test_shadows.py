"""The forecasts from a sample, beside the real cache at each size, on seeded traffic."""

import contextlib
import gc
import tracemalloc

import pytest

from benchmarks.advice import compare
from benchmarks.replay import Replay, Request, key_of
from pendra_vllm.admin.advice import notes
from pendra_vllm.ipc import protocol as p
from pendra_vllm.keeper.cache.peer import Peer
from pendra_vllm.keeper.insight import shadows
from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.rules.privacy import Policy, Reach
from pendra_vllm.rules.units import GIB, MIB, PAGE

from .test_eviction import chats


@pytest.mark.parametrize(
    ("seed", "returning", "disk"), [(1, (0.3, 0.8), 0), (2, (0.9, 0.6), 0), (3, (0.5, 0.7), 600)]
)
def test_a_forecast_is_within_three_points_of_a_replay(seed, returning, disk):
    """With each block split into 32, the shadows follow about one key in ten, or fewer."""
    pairs = compare(chats(seed, returning, gap=80, requests=1200), 150, 300, disk, 512)
    assert pairs[-1][1] - pairs[1][1] > 0.15, "the size has to matter"
    assert [ours for ours, _ in pairs] == pytest.approx([real for _, real in pairs], abs=0.03)


class Engines:
    """They tell a cache only of each request's end, and never find anything themselves."""

    def __init__(self, replay):
        self.replay, self.cache, self._tag = replay, replay.cache, 0

    def add(self, model="a", block_bytes=PAGE, pool_bytes=0):
        pool = self.cache.ram.pool_for(SlotLayout(model, model, model, (block_bytes,)))
        hello, policy = p.Hello(p.VERSION, "scheduler", 1), Policy("memory+nvme", Reach.ANY)
        peer = Peer(lambda *_: None, hello, policy, pool)
        tiers = {"gpu": p.TierStatus(limit_bytes=pool_bytes)}
        peer.report = p.Report(0, tiers, "standard", None, None, p.Footprint())
        self.cache.peers[peer] = None
        return peer

    def ask(self, peer, prompts, blocks=10, reach=Reach.ANY):
        for prompt in prompts:
            self.replay.now, self._tag = self.replay.now + 1, self._tag + 1
            keys = [key_of((prompt, block)) for block in range(blocks)]
            self.cache.request_ended(
                peer, peer.pool, p.RequestEnded(keys, reach, self._tag, 0, True)
            )

    def reuse(self):
        return {(x.ram, x.disk): x.reuse for x in self.cache.shadows.advice(0).forecasts}


@pytest.fixture
def engines():
    with contextlib.closing(Replay(0, 100, 16, float("inf"), cap=400)) as replay:
        yield Engines(replay)


def test_a_tiny_tier_is_followed_whole_and_adds_to_the_pool(engines):
    engines.ask(engines.add(pool_bytes=100 * PAGE), [*range(25)] * 2, reach=Reach.PRIVATE)
    assert engines.cache.shadows.advice(0).sampled_blocks == 500
    assert (engines.reuse()[1, 1], engines.reuse()[2, 1]) == (0, 0.5)


def test_engines_that_share_turns_have_ram_repeat_their_pools(engines):
    for peer in [engines.add(pool_bytes=100 * PAGE) for _ in range(2)]:
        engines.ask(peer, range(15), reach=Reach.PRIVATE)
    assert engines.reuse()[2, 1] == 0.5


def test_a_pool_that_ends_goes_to_ram(engines):
    engines.ask(peer := engines.add(pool_bytes=150 * PAGE), range(15), reach=Reach.PRIVATE)
    engines.cache.pool_ending(peer, [])
    engines.ask(peer, [*range(100, 105), *range(15)], reach=Reach.PRIVATE)
    assert engines.reuse()[4, 1] > engines.reuse()[1, 1]


@pytest.mark.parametrize(
    ("reach", "ttl", "other_model", "reuse"),
    [
        (Reach.ANY, 1000, "a", 0.5),
        (Reach.PRIVATE, 1000, "a", 0),
        (Reach.ANY, 50, "a", 0),
        (Reach.ANY, 1000, "b", 0),
    ],
)
def test_a_larger_disk_serves_only_what_is_public_fresh_and_of_the_model(
    engines, reach, ttl, other_model, reuse
):
    engines.cache.admission.ttl = ttl
    for model in ("a", other_model):
        engines.ask(engines.add(model), range(60), reach=reach)
    assert engines.reuse()[1, 2] == reuse


def test_it_follows_a_small_change_of_size_and_starts_afresh_at_a_large_one(engines):
    engines.ask(peer := engines.add(), range(5))
    for blocks, requests in ((90, 6), (50, 1), (0, 1), (1000, 1)):
        engines.cache.ram.limit = blocks * PAGE
        engines.ask(peer, [blocks])
        advice = engines.cache.shadows.advice(0)
        assert (advice.ram_bytes, advice.requests) == (blocks * PAGE, requests)


def test_its_memory_is_bounded_with_any_mix_of_blocks(engines, monkeypatch):
    monkeypatch.setattr(shadows, "MEMORY_KEYS", 256)
    monkeypatch.setattr(shadows, "DISK_KEYS", 128)
    peers = [engines.add("small", PAGE, 4 * MIB), engines.add("large", 16 * PAGE, 4 * MIB)]
    tracemalloc.start()
    for turn in range(4):  # Each starts afresh, and must free the one before.
        engines.cache.ram.limit = (4 + turn % 2 * 2) * MIB
        for peer in peers:
            engines.ask(peer, range(turn * 100, turn * 100 + 12), blocks=400)
    gc.collect()
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/insight/*")])
    tracemalloc.stop()
    assert 0 < sum(trace.size for trace in kept.traces) < (256 + 128) * 400


def test_old_traffic_fades(monkeypatch):
    monkeypatch.setattr(shadows, "HALF_LIFE_REQUESTS", 20)
    with contextlib.closing(Replay(100, 100, 16)) as replay:
        for turn in range(200):
            replay.serve(Request(turn, [max(turn, 100)], 16, 0))
        assert replay.cache.shadows.advice(0).forecasts[1].reuse < 0.05


@pytest.mark.parametrize(
    ("reuse", "computed", "spare", "code", "words"),
    [
        ((0.1, 0.2, 0.4, 0.41), 9, 9, "more_ram", "config set ram 2GiB"),
        ((0.1, 0.2, 0.3, 0.5), 9, 9, "more_ram", "config set ram 4GiB"),
        ((0.1, 0.2, 0.3, 0.5), 9, 3, "more_ram", "config set ram 2GiB"),
        ((0.1, 0.2, 0.2, 0.5), 9, 3, "more_ram", "can spare only 3 GiB"),
        ((0.1, 0.2, 0.2, 0.21), 9, 9, "keep_ram", "Leave it"),
        ((0.2, 0.2, 0.2, 0.2), 9, 9, "less_ram", "config set ram 512MiB"),
        ((0.2, 0.2, 0.2, 0.2), 0, 9, "ram_not_filled", "Too little traffic"),
    ],
)
def test_what_it_says_to_change(reuse, computed, spare, code, words):
    forecasts = [p.Forecast(x, 1, y, y) for x, y in zip(shadows.FACTORS, reuse, strict=True)]
    advice = p.Advice(
        forecasts, 10**4, 60, 10**4, computed * GIB, 0, GIB, 0, spare * GIB, 1, 0, False
    )
    said = dict(notes(advice))
    assert set(said) == {"disk_off", code}
    assert words in said[code]
