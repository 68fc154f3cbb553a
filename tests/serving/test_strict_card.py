"""A real model through the strict stand-in for CUDA: pinned, by the ring, and with faults."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from pendra_vllm.rules.units import MIB

from ..support import strict_worker
from ..support.host import eventually
from ..support.models import model
from ..support.server import Server, prompt
from ..support.storm import SMALL_POOL
from ..support.strict_worker import RemoteCard
from .test_matrix import GPU_RUNNER

RING_BYTES = 128 * MIB
COLD = {"cache_salt": "pendra-private-cold", "kv_transfer_params": {"max_offload_tokens": 0}}


def serve(host, name="llama", *flags, env=None, **attributes):
    card = RemoteCard(host.folder, **attributes)
    flags = (*SMALL_POOL, *strict_worker.FLAGS, "--async-scheduling", *flags)
    server = Server(host, model(name), *flags, env=card.variables | (env or {}), plain=bool(env))
    server.card = card
    return server


@pytest.fixture(scope="module")
def server(shared_host):
    """Its weights are known only once it is idle, as when they are first hashed."""
    (hashing := shared_host.folder / "still hashing").touch()
    server = serve(shared_host, store_delay=0.5)
    assert server.card.state()["pinned"] == RING_BYTES
    hashing.unlink()
    return server


def ask_all(server, prompts, **fields):
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda tokens: server.complete(tokens, **fields), prompts))


def agree(answers, cold):
    return all(a.agrees_with(b) for a, b in zip(answers, cold, strict=True))


def test_the_start_logs_its_speeds_and_pins_before_any_request(server):
    speeds = r"[\d.]+ GB/s to RAM and [\d.]+ GB/s back"
    assert re.search(f"passed. Pinned: {speeds}. Through the ring: {speeds}", server.log())
    mapped = eventually(lambda: server.host.status().ram_mapped_bytes)
    eventually(lambda: server.card.state()["pinned"] == RING_BYTES + mapped)


@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "by the ring"])
def test_ram_and_disk_hits_give_the_cold_answer(server, pinned):
    host, card = server.host, server.card
    card.allow_pinning(pinned)
    host.restart_keeper()
    prompts = [prompt(("strict", pinned, number), 200 + number) for number in range(12)]
    cold = ask_all(server, prompts, max_tokens=30, **COLD)
    assert agree(ask_all(server, prompts, max_tokens=30), cold)
    for tier in ("ram", "disk"):
        host.settle()
        server.reset_pool()
        before = server.reused()[tier]
        assert agree(ask_all(server, prompts, max_tokens=30), cold)
        assert server.reused()[tier] - before == 12 * 192
        eventually(lambda: (card.state()["pinned"] > RING_BYTES) == pinned)
        card.allow_pinning(pinned or tier == "disk")
        host.restart_keeper()
    assert card.state()["violations"] == []
    assert card.state()["counts"]["make_compute_wait"] > 0
    assert "Traceback" not in server.log()


def test_ram_goes_back_under_copies_and_is_unpinned_first(server):
    host, prompts = server.host, [prompt(("back", number), 500) for number in range(24)]
    cold = ask_all(server, prompts)
    host.settle()
    unpinned = server.card.state()["counts"].get("unregister_host", 0)
    with ThreadPoolExecutor() as threads:
        answers = threads.submit(ask_all, server, prompts)
        host.run("config", "set", "mode", "memory")
        host.run("config", "set", "ram", "8MiB")
        assert agree(answers.result(), cold)
    eventually(lambda: server.card.state()["pinned"] <= RING_BYTES + 8 * MIB)
    state = server.card.state()
    assert (state["counts"]["unregister_host"] > unpinned, state["violations"]) == (True, [])
    for key in ("mode", "ram"):
        host.run("config", "unset", key)


def test_an_exception_at_each_call_into_the_runtime_fails_no_request(server):
    host, card = server.host, server.card
    calls = "wait_for_compute wait_for submit done synchronize make_compute_wait".split()
    for call in (*calls, "submit, once queued", "register_host", "unregister_host"):
        card.fail_next(call)
        for attempt in range(8):
            prompts = [prompt((call, attempt, number), 330) for number in range(6)]
            cold = ask_all(server, prompts)
            if "register" in call:
                host.restart_keeper()
            server.finish_stores()
            server.reset_pool()
            assert agree(ask_all(server, prompts), cold), call
            if card.has_failed(call):
                break
        assert card.has_failed(call)
    host.settle()
    server.reset_pool()
    answer, tiers = server.complete_from(prompts[0])
    assert (sum(tiers.values()), answer.agrees_with(cold[0])) == (320, True)


def test_after_a_failed_self_check_the_engine_serves_uncached_and_says_why(host):
    why = "the self-check failed on rank 0: blocks changed on their way to RAM, directly"
    with serve(host, corrupts=True) as server:
        cold = server.complete(prompt("unchecked", 330))
        server.reset_pool()
        answer = server.complete(prompt("unchecked", 330))
        assert (answer.reused, answer.agrees_with(cold)) == (0, True)
        assert f"Pendra serves uncached: {why}" in server.log()
        eventually(lambda: server.metrics().get(f"pendra_kv_uncached:{why}") == 1)
        assert server.metrics()["pendra_kv_tier_up:ram"] == 0
        assert why in host.run("status").stdout
        assert why in host.run("doctor", "--quick").stdout
        assert host.status().ram_mapped_bytes == server.card.state()["pinned"] == 0


HYBRIDS = [pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3", "granite")]


@pytest.mark.parametrize("name", ["lfm2", *HYBRIDS])
def test_a_hybrid_keeps_its_stores_in_a_crowded_pool(host, name):
    blocks = 80 if name == "gemma3" else 40
    with serve(host, name, "--num-gpu-blocks-override", blocks, store_delay=1) as server:
        prompts = [prompt((name, number), 700) for number in range(8)]
        cold = ask_all(server, prompts)
        host.settle()
        for tokens, expected in zip(prompts, cold, strict=True):
            server.reset_pool()
            answer = server.complete(tokens)
            assert (answer.reused >= 640, answer.agrees_with(expected)) == (True, True)
        state = server.card.state()
        assert (state["violations"], state["counts"]["make_compute_wait"] > 0) == ([], True)


@pytest.mark.slow
def test_the_gpu_runner_zeroes_no_block_before_its_store_is_fenced(host):
    flags = "--num-gpu-blocks-override", 12, "--max-model-len", 256
    with serve(host, "lfm2", *flags, env=GPU_RUNNER, store_delay=1) as server:
        prompts = [prompt(("zeroed", number), 200) for number in range(4)]
        cold = ask_all(server, prompts, max_tokens=1)
        host.settle()
        for tokens, expected in zip(prompts, cold, strict=True):
            server.reset_pool()
            answer = server.complete(tokens, max_tokens=1)
            assert (answer.reused, answer.agrees_with(expected)) == (192, True)
