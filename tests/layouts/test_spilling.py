"""Spills, with vLLM's real scheduler and a real keeper whose RAM is no larger than the pool."""

import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pendra_vllm.admin import control
from pendra_vllm.admin.clear import clear
from pendra_vllm.ipc.connection import call_keeper
from pendra_vllm.ipc.protocol import Clear, Done, Reload
from pendra_vllm.rules.keys import salt_digest

from ..support.host import eventually
from ..support.releases import needs
from .test_layouts import CANARY, CASES, FULL, HIT, layers, prompt

PLAIN = dict(layout="LBHNC", layers=FULL)
POOL_PROMPTS = 6  # Of 11 blocks.


@pytest.fixture
def host(harness, shared_host):
    """With a keeper that has learnt nothing, and obeys the settings file."""
    control.stop(shared_host.home)
    shutil.rmtree(shared_host.cache_dir, ignore_errors=True)
    shared_host.env.pop("PENDRA_KV_RAM", None)
    for key, value in {"ttl": "1h", "disk_writes": "auto"}.items():
        shared_host.home.write_setting(key, value)
    shared_host.start_keeper()
    return shared_host


def set_to(host, **settings):
    for key, value in settings.items():
        host.home.write_setting(key, value)
    call_keeper(host.home, Reload(), Done)


def fit_ram(host, engine, blocks=72, mode="memory"):
    size = engine.connector.side.session.identity.layout.block_bytes * blocks
    set_to(host, mode=mode, ram=f"{size}B")
    engine.checks_whole_pool = False


def reused(engine, tokens, **options):
    """From any tier. The engine checks each byte of it."""
    engine.reused = 0
    engine.add(tokens, **options)
    engine.come_to_rest()
    return engine.reused


def assert_all_are_held(engine, count):
    prompts = [prompt(number) for number in range(count)]
    assert [reused(engine, tokens) for tokens in prompts] == [0] * count
    for seed in range(2):
        random.Random(seed).shuffle(prompts)
        assert [reused(engine, tokens) for tokens in prompts] == [HIT] * count


def flood(engine, count=POOL_PROMPTS + 2, seed="flood"):
    for number in range(count):
        reused(engine, prompt(f"{seed}{number}"))


@pytest.mark.parametrize(
    "case",
    [PLAIN, PLAIN | {"async_scheduling": True}, *(CASES[x] for x in ("tp2", "mla-tp2", "BLHNC"))],
    ids=["plain", "async", "tp2", "mla-tp2", "rows"],
)
def test_the_pool_and_ram_hold_their_sum(host, start, case):
    with start(**case) as engine:
        fit_ram(host, engine)
        assert_all_are_held(engine, 11)


@pytest.mark.parametrize(
    "other", [layers(3, "window"), layers(3, "state", size=5000)], ids=["window", "state"]
)
def test_a_hybrid_spills_its_attention_blocks(host, start, other):
    """Its pool may lose a prompt's window or state first, and then can't serve the rest."""
    with start(layout="LBHNC", layers=FULL + other) as engine:
        fit_ram(host, engine)
        assert_all_are_held(engine, 8)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_backlog_hits_what_is_spilt_while_it_waits(host, start, asynchronous):
    with start(**PLAIN, async_scheduling=asynchronous, max_num_seqs=2) as engine:
        fit_ram(host, engine, 100)
        flood(engine, 12, seed="filling")
        flood(engine, 10)
        session = engine.connector.side.session
        before = sum(tier.reused_tokens for tier in session.stats.tiers.values())
        for number in range(10):  # Each load evicts one that the pool had when it was looked up.
            engine.add(prompt(f"flood{number}"))
        engine.come_to_rest()
        assert sum(tier.reused_tokens for tier in session.stats.tiers.values()) - before == 10 * HIT


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_preemptions_and_aborts_spill_only_what_was_computed(host, start, asynchronous, policy):
    from vllm.v1.request import RequestStatus

    options = dict(policy=policy, max_num_batched_tokens=320, long_prefill_token_threshold=40)
    with start(**PLAIN, async_scheduling=asynchronous, **options) as engine:
        fit_ram(host, engine, 300)
        flood(engine, 31)
        draw, requests = random.Random(policy), []
        for number in range(24):
            tokens = prompt(number, draw.randint(40, 200))
            requests.append(engine.add(tokens, max_tokens=90, priority=draw.randrange(9)))
            for _ in range(3):
                engine.step()
            if number % 4 == 3:
                victim = draw.choice(requests).request_id
                engine.scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
        engine.come_to_rest()
        assert sum(request.num_preemptions for request in requests) > 3
        assert engine.connector.side.session.spills.room <= 0
        engine.wipe(b"x")
        hits = [reused(engine, list(request.all_token_ids)) for request in requests[::-1]]
        assert sum(hits) > 200 * 16


def test_it_never_changes_what_the_pool_keeps(host, start):
    def kept(mode):
        with start(**PLAIN) as engine:
            fit_ram(host, engine, mode=mode)
            flood(engine, 15)
            queue = engine.connector.side.session.pool.free_block_queue
            return [(x.block_id, x.block_hash) for x in queue.get_all_free_blocks()]

    assert kept("memory") == kept("off")


def test_a_reset_saves_the_newest_of_what_only_the_pool_holds(host, start):
    with start(**PLAIN) as engine:
        fit_ram(host, engine, 40)
        flood(engine, 12)
        engine.wipe(b"x")
        assert [reused(engine, prompt(f"flood{number}")) for number in (11, 10, 9)] == [HIT] * 3


def test_with_ram_full_the_disk_gets_each_public_prompt_and_no_private_byte(host, start):
    with start(**PLAIN) as engine:
        fit_ram(host, engine, 30, mode="memory+nvme")
        for number in range(10):
            engine.run(prompt(f"private{number}"), CANARY)
            engine.run(prompt(f"public{number}"))
        engine.wipe(b"x")
        host.settle()
        saved = b"".join(path.read_bytes() for path in host.files())
        assert CANARY not in saved and len(saved) < 1.2 * 10 * 10 * 24576
        assert [reused(engine, prompt(f"public{number}")) for number in range(10)] == [HIT] * 10


def test_an_erased_tenants_blocks_are_never_spilt(host, start):
    with start(**PLAIN) as engine:
        fit_ram(host, engine, 200)
        flood(engine, 22, seed="filling")
        for salt in ("erased", "kept"):
            reused(engine, prompt("secret"), cache_salt=salt)
        with ThreadPoolExecutor() as threads:  # While steps spill.
            erasing = threads.submit(
                clear, host.home, Clear(salt=salt_digest("erased"), thorough=True)
            )
            flood(engine)
            assert not erasing.result().problems
        engine.wipe(b"x")
        hits = [reused(engine, prompt("secret"), cache_salt=salt) for salt in ("erased", "kept")]
        assert hits == [0, HIT]


def test_blocks_of_older_weights_are_never_spilt(host, start):
    with start(**PLAIN) as engine:
        fit_ram(host, engine)
        flood(engine, 10, seed="filling")
        reused(engine, prompt("old"))
        session = engine.connector.side.session
        session.weights.assume_changed()
        flood(engine, 3)
        engine.wipe(b"x")
        session.requests.change_epoch(None)  # As if they were back to those that were loaded.
        assert reused(engine, prompt("old")) == 0


def test_a_reset_brings_nothing_back_that_has_expired(host, start):
    with start(**PLAIN) as engine:
        fit_ram(host, engine)
        set_to(host, ttl="1s")
        reused(engine, prompt("stale"))
        time.sleep(1.5)
        engine.wipe(b"x")
        held = host.status().tiers["ram"].held_bytes
        assert (held, reused(engine, prompt("stale"))) == (0, 0)


def test_engines_that_serve_each_others_turns_keep_finding_them_with_ram_full(host, start):
    with start(**PLAIN) as one, start(**PLAIN) as other:
        fit_ram(host, one), fit_ram(host, other)
        flood(one, 10)
        reused(one, prompt("moves"))
        assert reused(other, prompt("moves")) == HIT


PARTIAL_TAILS = dict(layout="LBHNC", layers=FULL + layers(3, "state", size=5000), unit=4)


@needs("0.35", "it is refused")
def test_with_ram_full_a_partial_block_hits_and_the_rest_of_it_stays_private(host, start):
    with start(**PARTIAL_TAILS) as engine:
        fit_ram(host, engine, 150, mode="memory+nvme")
        engine.checks_hits = False  # This forward pass doesn't copy a partial block on write.
        flood(engine, 20)
        request = engine.add(tokens := prompt("partial", 170), private=True, max_tokens=12)
        engine.come_to_rest()
        assert reused(engine, tokens[:168] + prompt("other", 20)) >= HIT
        host.settle()
        saved = b"".join(path.read_bytes() for path in host.files())
        shared, own = (request.block_hashes[end // 4 - 1][-20:] for end in (160, 176))
        assert shared in saved and own not in saved
        reused(engine, tokens := prompt("public", 170), max_tokens=3)
        engine.wipe(b"x")
        assert reused(engine, tokens[:169] + prompt("other", 20)) == 168


def test_with_no_ram_and_writes_rationed_a_hybrids_prefix_still_reaches_the_disk(host, start):
    with start(layout="LBHNC", layers=FULL + layers(3, "window")) as engine:
        fit_ram(host, engine, 0, mode="memory+nvme")
        set_to(host, disk_writes=f"{600 * 24576}B")
        flood(engine, 14)
        hits = []
        for number in range(6):
            hits.append(reused(engine, prompt("system") + prompt(number, 8)))
            assert host.settle().skipped_stores["disk"]["write_budget"]
            engine.wipe(b"x")
        assert hits[-1] == HIT


def test_a_request_that_never_ran_renews_no_block(host, start):
    from vllm.v1.request import RequestStatus

    with start(**PLAIN) as engine:
        fit_ram(host, engine, 200)
        reused(engine, (tokens := prompt("stale", 300))[:170])
        engine.wipe(b"x")
        reused(engine, tokens[:85])
        request = engine.add(tokens)
        while request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
            engine.step()
        engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        engine.come_to_rest()
        set_to(host, ttl="1s")
        eventually(lambda: not host.status().tiers["ram"].held_bytes)
        time.sleep(1)
        engine.wipe(b"x")
        assert not host.status().tiers["ram"].held_bytes


def test_long_prompts_that_queue_are_read_ahead_and_take_no_blocks(host, start, monkeypatch):
    monkeypatch.setattr("pendra_vllm.engine.connector.scheduler.lookups.OPENING_BLOCKS", 1)
    with start(**PLAIN) as engine:
        fit_ram(host, engine, 200, mode="memory+nvme")
        flood(engine, 3)
        engine.wipe(b"x")
        host.settle()
        fit_ram(host, engine, 0, mode="memory+nvme")
        eventually(lambda: not host.status().tiers["ram"].held_bytes)
        fit_ram(host, engine, 200, mode="memory+nvme")
        session = engine.connector.side.session
        with engine.crowded(4):
            engine.add(prompt("running", 8), max_tokens=40)
            for number in range(3):
                engine.add(prompt(f"flood{number}"))
            for _ in range(4):
                engine.step()
                time.sleep(0.05)
            eventually(lambda: host.status().tiers["ram"].held_bytes == 30 * 24576)
            assert session.pool.get_num_free_blocks() == 3
        engine.come_to_rest()
        assert session.stats.tiers["disk"].reused_tokens == 3 * HIT
