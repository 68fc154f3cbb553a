"""Copies that land late, or fail halfway, while the pool's blocks pass from request to request."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pendra_vllm.rules.units import PAGE

from ..support import slow_copies
from ..support.host import eventually
from ..support.models import model
from ..support.server import Server, prompt
from ..support.storm import NEW_TOKENS, SMALL_POOL

COLD = {"cache_salt": "pendra-private-cold"}


def test_slow_copies_among_64_clients_harm_no_request_and_no_saved_block(host):
    flags = (*SMALL_POOL, *slow_copies.FLAGS, "--async-scheduling")
    with Server(host, model("llama"), *flags, env=slow_copies.variables(0.06)) as server:

        def ask_all(prompts, **fields):
            with ThreadPoolExecutor(len(prompts)) as threads:
                return list(threads.map(lambda p: server.complete(p, **fields), prompts))

        prompts = [prompt(("race", number), 90 + number) for number in range(32)]
        alone = {"max_load_tokens": 0, "max_offload_tokens": 0}
        cold = ask_all(prompts, max_tokens=NEW_TOKENS, kv_transfer_params=alone, **COLD)
        assert host.settle().tiers["ram"].held_bytes == 0
        preempted = server.metrics()["vllm:num_preemptions_total"]

        answers = ask_all(prompts * 2, max_tokens=NEW_TOKENS)
        assert all(a.agrees_with(b) for a, b in zip(answers, cold * 2, strict=True))
        assert server.metrics()["vllm:num_preemptions_total"] > preempted
        assert server.reused()["ram"] > 0
        server.check_token_sum()

        # Every block that was saved meanwhile, generated ones too, must lead to the same answer.
        host.restart_keeper()
        server.reset_pool()
        longer = [tokens + whole.tokens[:-4] for tokens, whole in zip(prompts, cold, strict=True)]
        for tokens, answer, whole in zip(longer, ask_all(longer), cold, strict=True):
            assert answer.reused == len(tokens) // 32 * 32
            assert answer.tokens == whole.tokens[-4:]
            assert answer.logprobs == pytest.approx(whole.logprobs[-4:], abs=1e-3)


@pytest.mark.slow
def test_a_delayed_rank_holds_the_other_back_and_both_reuse_the_same(host):
    env = slow_copies.variables(1.5, rank=1) | {"VLLM_ENABLE_V1_MULTIPROCESSING": None}
    tokens = prompt("delayed rank")
    with Server(host, model("llama"), "-tp", "2", *slow_copies.FLAGS, env=env) as server:
        cold = server.complete(tokens)
        server.reset_pool()
        answer, tiers = server.complete_from(tokens)  # While one shard is still on its way.
        assert (tiers in ({}, {"ram": 1024}), answer.agrees_with(cold)) == (True, True)
        host.settle()
        server.reset_pool()
        server.complete(prompt("fills the same blocks"), **COLD)
        server.reset_pool()
        answer, tiers = server.complete_from(tokens)
        assert (tiers, answer.agrees_with(cold)) == ({"ram": 1024}, True)
        assert server.metrics()["pendra_kv_load_seconds_sum:ram"] > 0.75, "the delay applied"


@pytest.mark.slow
def test_a_disconnect_during_a_load_or_a_store_frees_its_blocks_and_spoils_nothing(host):
    tokens, env = prompt("left", 600), slow_copies.variables(2)
    with Server(host, model("llama"), *SMALL_POOL, *slow_copies.FLAGS, env=env) as server:

        def leave_when(check):
            body = {"model": "model", "prompt": tokens, "max_tokens": 400, "ignore_eos": True}
            with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}):
                eventually(check)

        nothing_stored = {"kv_transfer_params": {"max_offload_tokens": 0}} | COLD
        other = prompt("takes the same blocks", 900)
        cold, cold_other = (server.complete(t, **nothing_stored) for t in (tokens, other))
        for phase, is_under_way in (
            ("store", lambda: host.status().pending_writes >= 18 and not host.files()),
            ("load", lambda: server.metrics()["vllm:kv_cache_usage_perc"] > 0.4),
        ):
            server.reset_pool()
            leave_when(is_under_way)
            assert server.complete(other, **nothing_stored).agrees_with(cold_other), phase
            host.settle()
            eventually(lambda: server.metrics()["vllm:kv_cache_usage_perc"] == 0)
        assert server.reused()["ram"] == 0, "it left before its load had ended"
        server.reset_pool()
        answer, tiers = server.complete_from(tokens)
        assert (tiers, answer.agrees_with(cold)) == ({"ram": 576}, True)


@pytest.mark.slow
def test_a_load_that_fails_after_its_head_landed_leaves_no_nan_behind(host):
    """Gemma 3's CPU kernel reads slots that it hasn't written, so a NaN there would spoil it."""
    head = prompt("lands", 530)
    whole = head + prompt("never lands", 500)
    with Server(host, model("gemma3")) as server:
        server.complete(head)
        cold = server.complete(whole)
        host.restart_keeper()
        server.reset_pool()
        assert server.complete_from(head)[1] == {"disk": 512}
        server.reset_pool()
        for path, (size, _) in host.files().items():
            with path.open("r+b") as file:
                file.seek(2 * PAGE)
                file.write(b"\xff" * (size - 2 * PAGE))  # NaN, in every width of float.
        for _ in range(2):
            assert server.complete(whole).agrees_with(cold)
            eventually(lambda: server.metrics()["pendra_kv_load_failures_total"] == 1, 5)
