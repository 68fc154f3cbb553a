"""Hits from each tier, what the counters say of them, and damaged files."""

import contextlib
import os
import re
import stat

import pytest

from ..support.host import eventually
from ..support.models import model
from ..support.releases import needs
from ..support.server import Server, prompt

BLOCK_BYTES = 32 * 4096


@pytest.fixture(scope="module")
def server(shared_host):
    return Server(shared_host, model("llama"))


def counters(server, name):
    return {k.split(":")[-1]: v for k, v in server.metrics().items() if k.startswith(f"{name}:")}


def test_pool_then_ram_then_disk_after_a_restart(host):
    tokens = prompt("main")
    with Server(host, model("llama"), plain=True) as server:
        assert re.search(
            r"RAM tier: up to .* Disk tier: up to 3.7 GiB.*pendra-vllm stop", server.log()
        )
        assert server.reused() == {"gpu": 0, "ram": 0, "disk": 0}
        cold, from_pool = server.complete(tokens), server.complete(tokens)
        server.reset_pool()
        from_ram = server.complete(tokens)
        assert [a.reused for a in (cold, from_pool, from_ram)] == [0, 1024, 1024]
        assert server.reused() == {"gpu": 1024, "ram": 1024, "disk": 0}
        assert counters(server, "pendra_kv_lookups_total") == {"gpu": 3, "ram": 2, "disk": 1}
        assert counters(server, "pendra_kv_hits_total") == {"gpu": 1, "ram": 1, "disk": 0}
        sources = counters(server, "vllm:prompt_tokens_cached_by_source_total")
        assert {s: n for s, n in sources.items() if n} == {"device": 1024, "host": 1024}

        host.settle()
        status = host.json("status")
        assert (status["mode"], status["pending_writes"]) == ("memory+nvme", 0)
        assert status["keeper_pid"] not in [p.pid for p in server.process.children(recursive=True)]
        gpu, ram, disk = (status["tiers"][tier] for tier in ("gpu", "ram", "disk"))
        assert gpu["held_bytes"] == ram["held_bytes"] == 32 * BLOCK_BYTES
        assert (ram["reused_tokens"], ram["lookups"], ram["hits"]) == (1024, 2, 1)
        held = {"gpu": gpu["held_bytes"], "ram": ram["held_bytes"], "disk": disk["held_bytes"]}
        eventually(lambda: counters(server, "pendra_kv_held_bytes") == held)
        assert counters(server, "pendra_kv_limit_bytes")["disk"] == 4 * 10**9
        written = sum(size for size, _ in host.files().values())
        assert server.metrics()["pendra_kv_disk_written_bytes_total"] == written > 32 * BLOCK_BYTES
        assert "1,024" in host.run("status").stdout
    assert host.status().keeper_pid == status["keeper_pid"], "the keeper outlives its engine"
    host.stop_keeper()
    assert host.json("status")["tiers"]["ram"]["held_bytes"] is None
    files = host.files()

    json_route = ("--kv-transfer-config", '{"kv_connector":"pendra","kv_role":"kv_both"}')
    with Server(host, model("llama"), connector=json_route) as server:
        from_disk = server.complete(tokens)
        assert from_disk.reused == 1024
        assert server.reused() == {"gpu": 0, "ram": 0, "disk": 1024}
        assert counters(server, "pendra_kv_lookups_total") == {"gpu": 1, "ram": 1, "disk": 1}
        assert counters(server, "pendra_kv_hits_total") == {"gpu": 0, "ram": 0, "disk": 1}
        sources = counters(server, "vllm:prompt_tokens_cached_by_source_total")
        assert {s: n for s, n in sources.items() if n} == {"disk": 1024}
        assert counters(server, "pendra_kv_load_seconds_count") == {"disk": 1}
        server.reset_pool()
        assert server.complete_from(tokens)[1] == {"ram": 1024}, "a disk hit stays in RAM"
        host.settle()
    assert host.files() == files, "nothing is written twice"
    assert all(answer.agrees_with(cold) for answer in (from_pool, from_ram, from_disk))


def test_generated_tokens_are_saved_for_the_next_turn(server):
    opening = prompt("chat", 100)
    reply = server.complete(opening, max_tokens=100)
    next_turn = opening + reply.tokens + prompt("question", 20)
    cold = server.complete(next_turn, cache_salt="cold")
    server.host.restart_keeper()
    server.reset_pool()
    answer, tiers = server.complete_from(next_turn)
    assert tiers == {"disk": 192}
    assert answer.agrees_with(cold)


def test_planted_wrong_kv_fails_the_comparison(server):
    """Writes into the keeper's segments, behind its back, as a faulty cache would."""
    host, tokens = server.host, prompt("planted")
    host.restart_keeper()
    cold = server.complete(tokens, kv_transfer_params={"pendra_private": True})
    host.settle()
    descriptors = f"/proc/{host.keeper().pid}/fd"
    paths = [f"{descriptors}/{name}" for name in os.listdir(descriptors)]
    segment = next(path for path in paths if "memfd:" in os.readlink(path))
    with open(segment, "r+b") as memory:
        first_half = memory.read(16 * BLOCK_BYTES)
        memory.write(first_half)
    server.reset_pool()
    wrong = server.complete(tokens, kv_transfer_params={"pendra_private": True})
    assert wrong.reused == 1024
    assert not wrong.agrees_with(cold)
    server.reset_pool()


def overwrite_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\xff" * 64)  # NaNs.


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("indexed", [True, False], ids=["under a keeper", "between keepers"])
@pytest.mark.parametrize("damage", [overwrite_middle, truncate, os.unlink])
def test_damaged_files_give_the_cold_answer_and_are_saved_afresh(server, damage, indexed):
    host, tokens = server.host, prompt((damage.__name__, indexed))
    host.settle()
    earlier = host.files()
    for turn in (330, 660):  # So that the prompt lies in several files.
        server.complete(tokens[:turn])
        host.settle()
    cold = server.complete(tokens, cache_salt="pendra-private")
    server.complete(tokens)
    host.restart_keeper()
    saved = host.files().keys() - earlier.keys()
    assert len(saved) == 3
    for path in saved:
        damage(path)
    if not indexed:
        host.restart_keeper()
    server.reset_pool()
    failures = server.metrics()["pendra_kv_load_failures_total"]
    missed = counters(server, "pendra_kv_missed_tokens_total")["load_failed"]
    answer, tiers = server.complete_from(tokens)
    assert (answer.reused, tiers) == (0, {})
    assert answer.agrees_with(cold)
    seen_at_load = indexed or damage is overwrite_middle
    assert server.metrics()["pendra_kv_load_failures_total"] == failures + seen_at_load
    server.check_token_sum()
    missed += 1024 * seen_at_load
    assert counters(server, "pendra_kv_missed_tokens_total")["load_failed"] == missed

    host.restart_keeper()
    server.reset_pool()
    answer, tiers = server.complete_from(tokens)
    assert tiers == {"disk": 1024}
    assert answer.agrees_with(cold)


def test_folders_and_files_are_the_owners_alone(server):
    server.complete(prompt("rights"))
    server.host.settle()
    home = server.host.home.path
    modes = set()
    for path in (home, *home.rglob("*")):
        with contextlib.suppress(FileNotFoundError):  # A temporary file, since renamed.
            modes.add((stat.S_ISDIR(mode := path.stat().st_mode), stat.S_IMODE(mode)))
    assert modes == {(True, 0o700), (False, 0o600)}


@needs("0.36", "a client's token ids are taken with no connector too")
def test_a_client_cannot_replace_the_rendered_chat(server):
    body = {"model": "model", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    honest = server.post("/v1/chat/completions", body).json()["usage"]["prompt_tokens"]
    body["kv_transfer_params"] = {"prompt_token_ids": [5, 6, 7]}
    assert server.post("/v1/chat/completions", body).json()["usage"]["prompt_tokens"] == honest
