"""Caps, expiry, live switches and swaps, under a running server."""

import itertools
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pendra_vllm.rules.units import MIB

from ..support.host import eventually
from ..support.models import model
from ..support.server import Server, prompt


@pytest.fixture(scope="module")
def shared_server(shared_host):
    return Server(shared_host, model("llama"))


@pytest.fixture
def server(shared_server):
    host = shared_server.host
    settings = host.home.settings_file.read_text()
    host.settle()
    host.run("clear")
    yield shared_server
    host.home.settings_file.write_text(settings)
    host.run("config", "unset", "ttl")


def du(folder):
    """A file that vanishes under it makes it complain, but it still gives the total."""
    return int(subprocess.run(["du", "-sB1", folder], capture_output=True).stdout.split()[0])


def test_five_times_the_cap_never_passes_it_and_a_prefix_in_use_stays(server):
    host, cap, hot = server.host, 24 * MIB, prompt("hot")
    host.run("config", "set", "disk_cap", "24MiB")
    cold = server.complete(hot)
    written, sizes, done = host.settle().disk_written_bytes, [], threading.Event()

    def watch():
        while not done.wait(0.005):
            # Frozen, or `du` could count a file and then the one that replaces it.
            keeper.suspend()
            sizes.append(du(host.cache_dir))
            keeper.resume()

    keeper, watcher = host.keeper(), threading.Thread(target=watch)
    watcher.start()
    try:
        for number in range(30):
            server.complete(prompt(("traffic", number)), max_tokens=1)
            if number % 2:
                assert server.complete_from(hot, max_tokens=1)[1] == {"gpu": 1024}
        status = host.settle()
    finally:
        done.set()
        watcher.join()
    assert status.disk_written_bytes - written >= 5 * cap
    assert 0.7 * cap < max(sizes) <= cap
    host.restart_keeper()
    server.reset_pool()
    answer, tiers = server.complete_from(hot)
    assert tiers == {"disk": 1024}
    assert answer.agrees_with(cold)
    assert server.complete(prompt(("traffic", 0))).reused == 0


def held(server):
    metrics = server.metrics()
    return [metrics[f"pendra_kv_held_bytes:{tier}"] for tier in ("ram", "disk")]


def test_both_tiers_expire_with_no_traffic(server):
    host = server.host
    host.run("config", "set", "ttl", "8s")
    server.complete(prompt("expiring"))
    stored_at = time.monotonic()
    eventually(lambda: all(held(server)) and host.files())
    eventually(lambda: held(server) == [0, 0] and not host.files())
    assert time.monotonic() - stored_at > 7
    assert server.metrics()["pendra_kv_evictions_total:expired:ram"] == 32
    server.reset_pool()
    assert server.complete(prompt("expiring")).reused == 0


def test_modes_switch_under_load(server):
    host = server.host
    stranger = host.cache_dir / "another program's.kv"
    stranger.write_text("not ours")
    prompts = [prompt(("load", number), 400) for number in range(6)]
    cold = [server.complete(tokens, cache_salt="pendra-private") for tokens in prompts]
    done = threading.Event()

    def client(offset):
        for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count(offset)):
            # Fresh prompts keep writes in flight, and an emptied pool keeps loads in flight.
            server.complete(prompt(("fresh", offset, turn), 200), max_tokens=1)
            server.post("/reset_prefix_cache")
            assert server.complete(prompts[turn % 6]).agrees_with(cold[turn % 6])

    def saved():
        return host.files().keys() - {stranger}

    def hits_ram():
        before = server.reused()["ram"]
        return eventually(lambda: server.reused()["ram"] > before, 60)

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client, offset) for offset in (0, 3)]
        try:
            assert hits_ram() and eventually(saved)
            host.run("config", "set", "mode", "memory")
            eventually(lambda: not saved() and held(server)[1] == 0, 5)
            assert hits_ram() and not saved()

            host.run("config", "set", "mode", "off")
            eventually(lambda: host.status().ram_mapped_bytes == 0 and held(server) == [0, 0], 5)
            server.complete(prompt("after those that had loaded", 10))  # They count as they run.
            before = server.reused()["ram"]
            time.sleep(2)
            assert (server.reused()["ram"], host.status().tiers["ram"].held_bytes) == (before, 0)
            assert not saved()

            host.run("config", "set", "mode", "memory+nvme")
            assert hits_ram() and eventually(saved)
        finally:
            done.set()
        for finished in clients:
            finished.result()
    assert stranger.read_text() == "not ours"
    stranger.unlink()


def test_off_leaves_vllms_own_prefix_cache_alone(server):
    server.host.run("config", "set", "mode", "off")
    server.complete(prompt("pool only"))
    assert server.complete_from(prompt("pool only"))[1] == {"gpu": 1024}


def test_private_copies_are_not_written_on_a_switch(server):
    host = server.host
    for key, strict, usual in (("mode", "memory", "memory+nvme"), ("private", "all", "marked")):
        host.run("config", "set", key, strict)
        server.complete(prompt(key))
        host.settle()
        host.run("config", "set", key, usual)
    host.restart_keeper()
    assert not host.files()


def test_a_request_that_began_private_stays_so_through_a_switch(server):
    host = server.host
    host.run("config", "set", "private", "all")
    with ThreadPoolExecutor() as threads:
        running = threads.submit(server.complete, prompt("spans it", 200), max_tokens=300)
        eventually(lambda: host.status().tiers["ram"].held_bytes)
        host.run("config", "set", "private", "marked")
        assert not running.done()
    host.settle()
    assert not host.files()


def test_copies_survive_sleep_and_wake(server):
    cold = server.complete(prompt("sleep"))
    server.post("/sleep", params={"level": 1})
    server.post("/wake_up")
    answer, tiers = server.complete_from(prompt("sleep"))
    assert tiers == {"ram": 1024}
    assert answer.agrees_with(cold)


def test_status_says_when_a_density_change_is_due(server):
    assert "due" not in server.host.run("status").stdout
    server.host.run("config", "set", "density", "compact")
    assert "a restart of this engine is due" in server.host.run("status").stdout


@pytest.mark.slow
def test_a_then_b_then_a_hits_ram_even_after_a_crash(host):
    host.run("config", "set", "mode", "memory")
    tokens = prompt("swap")
    first = Server(host, model("llama"))
    cold = first.complete(tokens)
    host.settle()
    first.stop(signal.SIGKILL)
    with Server(host, model("qwen3")) as other:
        assert other.complete(tokens).reused == 0
    with Server(host, model("llama")) as again:
        answer, tiers = again.complete_from(tokens)
    assert tiers == {"ram": 1024}
    assert answer.agrees_with(cold)
    assert not os.path.exists(host.cache_dir)


@pytest.mark.slow
def test_compact_is_fp8_and_shares_no_copies_with_standard(host):
    tokens = prompt("density")
    compact = {"PENDRA_KV_DENSITY": "compact", "RIG_AVX512": "1"}

    def engine_status():
        return eventually(lambda: host.json("status")["engines"])[0]

    with Server(host, model("llama"), env=compact | {"RIG_AVX512": "0"}) as server:
        standard = server.complete(tokens)
        assert engine_status()["density"] == "standard"
        assert "needs AVX-512" in host.run("status").stdout
        held_standard = host.settle().tiers["ram"].held_bytes
    with Server(host, model("llama"), env=compact) as server:
        cold = server.complete(tokens)
        assert cold.reused == 0
        assert engine_status()["density"] == "compact"
        assert host.settle().tiers["ram"].held_bytes == held_standard * 1.25  # A float32's quarter.
        server.reset_pool()
        answer, tiers = server.complete_from(tokens)
        assert tiers == {"ram": 1024}
        assert answer.agrees_with(cold)
    with Server(host, model("llama"), "--kv-cache-dtype", "auto", env=compact) as server:
        answer, tiers = server.complete_from(tokens)
        assert tiers == {"ram": 1024}
        assert answer.agrees_with(standard)
        assert "--kv-cache-dtype auto wins" in engine_status()["density_note"]
