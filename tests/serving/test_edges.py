"""Block edges, odd requests, resets and erasure."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pendra_vllm.admin.clear import clear
from pendra_vllm.ipc import protocol as p
from pendra_vllm.rules.keys import salt_digest

from ..support.host import eventually
from ..support.models import model
from ..support.releases import needs
from ..support.server import Server, prompt

COLD = {"cache_salt": "pendra-private-cold"}


@pytest.fixture(scope="module")
def server(shared_host):
    return Server(shared_host, model("llama"))


def test_workers_attach_before_any_traffic(server):
    eventually(lambda: server.host.status().ram_mapped_bytes)


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_lengths_on_both_sides_of_each_block_edge(server, tier):
    cases = [
        (prompt((tier, length, in_pool), length), in_pool)
        for edge in (32, 64, 96, 128, 160)
        for length in (edge - 1, edge, edge + 1)
        for in_pool in (0, 32, 64)
        if in_pool < length - 1
    ]
    cold = [server.complete(tokens, max_tokens=1) for tokens, _ in cases]
    server.host.restart_keeper() if tier == "disk" else server.host.settle()
    server.reset_pool()
    for (tokens, in_pool), expected in zip(cases, cold, strict=True):
        if in_pool:
            server.complete(tokens[: in_pool + 1], max_tokens=1)
        answer, tiers = server.complete_from(tokens, max_tokens=1)
        reused = min(len(tokens) // 32 * 32, len(tokens) - 1)  # One token is always computed.
        shares = {"gpu": in_pool, tier: reused - in_pool}
        assert answer.reused == len(tokens) // 32 * 32
        assert tiers == {name: count for name, count in shares.items() if count}
        assert answer.agrees_with(expected)


def test_prompt_logprobs_cover_every_position_and_count_no_lookup(server):
    def positions(**fields):
        body = {"model": "model", "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
        found = server.post("/v1/completions", body | fields).json()["choices"][0]
        return [next(iter(entry.values()))["logprob"] for entry in found["prompt_logprobs"][1:]]

    tokens = prompt("logprobs", 256)
    server.complete(tokens)
    server.reset_pool()
    before = {k: v for k, v in server.metrics().items() if k.startswith("pendra_kv_lookups_total")}
    replayed = positions()
    assert before.items() <= server.metrics().items()
    assert len(replayed) == 255
    assert replayed == pytest.approx(positions(**COLD), abs=1e-3)


def test_two_salts_share_nothing_and_each_hits_its_own(server):
    tokens = prompt("salted")
    assert [server.complete(tokens, cache_salt=salt).reused for salt in "ab"] == [0, 0]
    server.host.restart_keeper()
    server.reset_pool()
    server.host.run("clear", "--salt", "a")
    assert [server.complete(tokens, cache_salt=salt).reused for salt in "abc"] == [0, 1024, 0]


def test_clear_takes_a_tenant_from_the_pool_too_and_leaves_the_others(server):
    host, tokens = server.host, prompt("tenants", 330)
    host.run("clear")
    cold = [server.complete(tokens, cache_salt=salt) for salt in ("acme", "other")]
    held = host.settle().tiers["gpu"].held_bytes
    assert "the pool of model" in host.run("clear", "--salt", "acme").stdout
    eventually(lambda: host.status().tiers["gpu"].held_bytes < held, what="an idle engine's pool")
    assert len(host.files()) == 1
    assert server.complete_from(tokens, cache_salt="other")[1] == {"gpu": 320}
    again = server.complete(tokens, cache_salt="acme")
    assert (again.reused, again.agrees_with(cold[0])) == (0, True)
    host.run("clear", "--model", "model")
    assert server.complete(tokens, cache_salt="other").reused == 0


def test_a_request_in_flight_at_a_clear_finishes_and_leaves_nothing(server):
    host, tokens = server.host, prompt("in flight", 3300)
    host.run("clear")
    with ThreadPoolExecutor() as threads:
        running = threads.submit(server.complete, tokens, cache_salt="acme", max_tokens=400)
        eventually(lambda: host.status().tiers["ram"].held_bytes)
        assert not clear(host.home, p.Clear(salt=salt_digest("acme"), thorough=True)).problems
        assert not running.done()
        reply = running.result().tokens
    assert (host.settle().tiers["ram"].held_bytes, host.files()) == (0, {})
    answer = server.complete(tokens + reply[:-4], cache_salt="acme")
    assert (answer.reused, answer.tokens) == (0, reply[-4:])


def test_a_beam_search_in_flight_at_a_clear_saves_its_prompt_no_more(server):
    """Each of its steps is a new request to the engine."""
    host, body = server.host, {"model": "model", "prompt": prompt("beams", 200), "max_tokens": 40}
    host.run("clear")
    with ThreadPoolExecutor() as threads:
        running = threads.submit(server.post, "/v1/completions", body | {"use_beam_search": True})
        eventually(lambda: host.status().tiers["ram"].held_bytes)
        assert not clear(host.home, p.Clear(thorough=True)).problems
        assert not running.done()
        running.result()
    assert (host.settle().tiers["ram"].held_bytes, host.files()) == (0, {})


def test_clear_names_a_frozen_engine_and_exits_1(server):
    host, tokens = server.host, prompt("frozen engine", 100)
    server.complete(tokens)
    engine = psutil.Process(host.settle().engines[0].pid)
    engine.suspend()
    try:
        done = host.run("clear", check=False)
    finally:
        engine.resume()
    assert (done.returncode, f"pid {engine.pid} didn't answer" in done.stderr) == (1, True)
    assert f"pid {engine.pid}" in host.run("stop").stdout
    host.await_engines()
    assert server.complete(tokens).reused == 0


@pytest.mark.slow
def test_a_working_set_far_over_both_tiers(server):
    host = server.host
    for key, size in (("ram", "3MiB"), ("disk_cap", "6MiB")):
        host.run("config", "set", key, size)
    prompts = [prompt(("set", number), 330) for number in range(30)]  # 38 MiB.
    cold = [server.complete(tokens) for tokens in prompts]
    host.settle()
    server.reset_pool()
    answers = [server.complete(tokens) for tokens in reversed(prompts)]
    assert all(a.agrees_with(b) for a, b in zip(answers, reversed(cold), strict=True))
    assert answers[0].reused == answers[2].reused == 320
    assert answers[-1].reused == 0
    tiers = host.settle().tiers
    assert tiers["ram"].held_bytes <= 3 * 2**20 and tiers["disk"].held_bytes <= 6 * 2**20
    host.run("config", "unset", "ram")
    host.run("config", "set", "disk_cap", "4GB")


def test_after_an_external_reset_old_copies_never_return(server):
    host, tokens = server.host, prompt("reset")
    server.complete(tokens)
    server.reset_pool(reset_external=True)  # At once, with its stores still in flight.
    status = host.settle()
    assert (status.tiers["ram"].held_bytes, host.files()) == (0, {})
    assert server.complete(tokens, kv_transfer_params={"pendra_private": True}).reused == 0
    server.complete(prompt("after the reset"))
    host.restart_keeper()
    server.reset_pool()
    assert server.complete(tokens).reused == 0
    assert server.complete_from(prompt("after the reset"))[1] == {"disk": 1024}


def test_a_pause_succeeds_with_a_frozen_keeper_and_its_copies_are_not_served(server):
    tokens, keeper = prompt("paused"), server.host.keeper()
    server.complete(tokens)
    server.host.settle()
    keeper.suspend()
    try:
        server.complete(prompt("finds it frozen"))
        assert not server.post("/reset_prefix_cache?reset_external=true").json()["success"]
        server.post("/pause")
        server.post("/resume")
    finally:
        keeper.resume()
    server.host.await_engines()
    assert server.complete(tokens).reused == 0


@pytest.mark.slow
@needs("0.35", "only whole blocks are stored")
def test_a_hybrids_partial_blocks_hit_ram_stay_off_disk_and_survive_any_offload_limit(host):
    tokens = prompt("partial", 120)  # One block of 64, and a partial one up to 112.
    with Server(host, model("granite"), "--prefix-match-unit", "16") as server:
        for limit in (1, 0, 70):
            server.complete(prompt(limit, 120), kv_transfer_params={"max_offload_tokens": limit})
        host.settle()
        host.run("clear")
        cold = server.complete(tokens)
        host.settle()
        server.reset_pool()
        answer, tiers = server.complete_from(tokens)
        assert (tiers, answer.agrees_with(cold)) == ({"ram": 112}, True)
        host.restart_keeper()
        server.reset_pool()
        answer = server.complete(tokens)
        assert answer.reused in (0, 64)
        assert answer.agrees_with(cold)
