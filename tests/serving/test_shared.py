"""Two hosts, each with its own home, keeper and `vllm serve`, and one real store."""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from ..conftest import scratch_host
from ..deployment.test_events import Subscriber
from ..insight.test_console import console
from ..support.host import eventually
from ..support.models import model
from ..support.server import Server, prompt
from ..support.stores import Cluster, Mooncake, Valkey
from .test_canary import slots_of, traces
from .test_matrix import ROWS

PRIVATE = {"kv_transfer_params": {"pendra_private": True}}
NAME = "canary-model-name"
HIT = {"shared": 1024}


@contextlib.contextmanager
def two_hosts(folder, kind, serve):
    with contextlib.ExitStack() as stack:
        fleet = SimpleNamespace(store=stack.enter_context(kind(folder)), key=folder / "key")
        fleet.key.write_text("k" * 32), fleet.key.chmod(0o600)
        hosts = [stack.enter_context(scratch_host(folder / name)) for name in "ab"]
        for host in hosts:
            host.home.write_setting("key_file", str(fleet.key))
            host.env["PENDRA_KV_SHARED"] = fleet.store.url
            with fleet.store.network:
                host.start_keeper()
        with ThreadPoolExecutor() as threads:
            fleet.a, fleet.b = threads.map(serve, hosts)
        await_store(fleet)
        yield fleet


def await_store(fleet, is_up=True):
    for server in (fleet.a, fleet.b):
        eventually(lambda own=server: own.metrics().get("pendra_kv_tier_up:shared") == is_up, 30)


def serve_llama(host):
    flags = "--served-model-name", NAME, "model", *(router := Subscriber()).flags
    (server := Server(host, model("llama"), *flags)).router = router
    return server


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("fleet"), Valkey, serve_llama) as fleet:
        yield fleet
    fleet.a.router.closing.set(), fleet.b.router.closing.set()


def computed_on_a(fleet, name, **fields):
    """The prompt, its cold answer, and the objects that it added."""
    before = set(fleet.store.names())
    cold = fleet.a.complete(tokens := prompt(name), **fields)
    fleet.a.host.settle()
    assert cold.reused == 0
    return tokens, cold, sorted(set(fleet.store.names()) - before)


def tiers_on_b(fleet, tokens, cold, **fields):
    answer, tiers = fleet.b.complete_from(tokens, **fields)
    assert answer.agrees_with(cold) and answer.reused == sum(tiers.values())
    return tiers


def test_a_prompt_of_one_host_hits_on_another_with_exact_counters(fleet):
    tokens, cold, names = computed_on_a(fleet, "moves")
    assert (tiers_on_b(fleet, tokens, cold), len(names)) == (HIT, 32)
    fleet.b.reset_pool()
    assert tiers_on_b(fleet, tokens, cold) == {"ram": 1024}
    fleet.b.host.settle(), fleet.b.check_token_sum()
    sent = [x.host.status().shared_written_bytes for x in (fleet.a, fleet.b)]
    assert sent == [sum(map(len, fleet.store.objects().values())), 0]
    shared = eventually(lambda: (x := fleet.b.host.status().tiers["shared"]).hits and x)
    assert (shared.reused_tokens, shared.hits, shared.lookups) == (1024, 1, 1)
    for router in (fleet.a.router, fleet.b.router):
        router.hears(ram=32, disk=32)
        eventually(lambda own=router: own.listen() or len(own.tiers["REMOTE"]) == 32)
    longer = fleet.a.complete(more := tokens + prompt("next turn", 500))
    fleet.a.host.settle()
    assert tiers_on_b(fleet, more, longer) == {"gpu": 1024, "shared": 480}
    assert tiers_on_b(fleet, tokens, cold, cache_salt="another tenant") == {}


def test_nothing_private_and_nothing_of_mode_memory_is_sent_or_asked_for(fleet):
    def commands():
        stats = fleet.store.clients[0].info("commandstats")
        return [stats.get(f"cmdstat_{x}", {}).get("calls") for x in ("set", "getex")]

    tokens, cold, _ = computed_on_a(fleet, "public")
    fleet.b.host.settle()
    before = commands()
    assert tiers_on_b(fleet, tokens, cold, **PRIVATE) == {}
    assert not computed_on_a(fleet, "private", **PRIVATE)[2]
    assert not computed_on_a(fleet, "by its salt", cache_salt="pendra-private-1")[2]
    fleet.a.host.run("config", "set", "mode", "memory", "--yes")
    eventually(lambda: fleet.a.host.status().engines[0].mode == "memory")
    assert not computed_on_a(fleet, "in memory")[2]
    fleet.a.host.run("config", "unset", "mode")
    await_store(fleet)
    fleet.a.complete(prompt("pushes the pool", 20)), fleet.a.reset_pool()
    fleet.a.host.settle(), fleet.b.host.settle()
    assert commands() == before


def test_neither_the_store_nor_a_file_shows_kv_a_name_or_the_password(fleet):
    host = fleet.a.host
    computed_on_a(fleet, "canary", cache_salt="canary-salt")
    canary = traces(slots_of(host.keeper()))
    files = [path for path in host.home.path.rglob("*") if path.is_file()]
    stored = [name.encode() + value for name, value in fleet.store.objects().items()]
    assert len(canary) > 500_000 and any(path.suffix == ".kv" for path in files)
    with fleet.store.cut_off():
        await_store(fleet, is_up=False)
        commands = ("status", "status --json", "config", "config --json", "ls", "doctor --quick")
        shown = [host.run(*x.split(), check=False) for x in commands]
        with console(host) as url:
            page = httpx.get(url, trust_env=False).text
    await_store(fleet)
    texts = [page, *(done.stdout + done.stderr for done in shown)]
    texts += fleet.a.log(), fleet.a.http.get("/metrics").text, host.home.log_file.read_text()
    assert all("t be used" in texts[at] for at in (0, 1, 6)), "the console, status and doctor"
    assert not any(Valkey.PASSWORD in text for text in texts)
    for content in (*stored, *(path.read_bytes() for path in files)):
        assert not re.search(rb"canary|llama|s3cret", content)
    whole = b"".join(stored[::4])
    for at in range(4):  # A value may begin anywhere.
        assert not np.isin(traces(whole[at:][: len(whole) // 8 * 8 - 8]), canary).any()


def test_a_bad_object_gives_the_cold_answer_and_is_replaced(fleet, tmp_path):
    store, (_, _, others) = fleet.store, computed_on_a(fleet, "others")
    changes = {
        "flipped": lambda value: value[:999] + bytes([value[999] ^ 1]) + value[1000:],
        "cut short": lambda value: value[:-1],
        "swapped": lambda _: store.get(others[0]),
    }
    for failures, (how, change) in enumerate(changes.items(), 1):
        tokens, cold, names = computed_on_a(fleet, how)
        store.put(names[0], bad := change(store.get(names[0])))
        assert tiers_on_b(fleet, tokens, cold) == {}
        assert fleet.b.metrics()["pendra_kv_load_failures_total"] == failures
        fleet.b.host.settle()
        assert store.get(names[0]) not in (None, bad)
    tokens, cold, _ = computed_on_a(fleet, "under another key")
    (other := tmp_path / "key").write_text("o" * 32)
    for key, tiers in ((other, {}), (fleet.key, HIT)):
        fleet.b.host.run("config", "set", "key_file", key)
        eventually(lambda key=key: fleet.b.host.status().key.file == str(key))
        fleet.b.host.run("clear"), await_store(fleet)
        assert tiers_on_b(fleet, tokens, cold) == tiers


def test_clear_says_what_remains_and_with_shared_erases_it(fleet):
    tokens, cold, _ = computed_on_a(fleet, "erased", cache_salt="acme")
    _, _, kept = computed_on_a(fleet, "kept")
    assert "Copies remain in the shared store" in fleet.a.host.run("clear", "--salt", "acme").stdout
    assert "Shared" in fleet.a.host.run("ls").stdout
    with fleet.store.cut_off():
        assert (
            fleet.b.host.run("clear", "--shared", "--salt", "absent", check=False).returncode == 1
        )
    await_store(fleet)
    assert fleet.b.host.json("clear", "--shared", "--salt", "acme")["shared_blocks"] == 32
    assert tiers_on_b(fleet, tokens, cold, cache_salt="acme") == {}
    assert set(kept) <= set(fleet.store.names())
    fleet.b.host.settle(), fleet.a.host.run("clear", "--shared", "--model", NAME)
    assert not any(name.startswith(kept[0][:20]) for name in fleet.store.names()), "of this key"
    fleet.b.host.run("clear", "--shared")  # Which has also used another.
    assert fleet.store.names() == []


def ride_out(fleet, fault):
    """Under load. Returns what a prompt of A gave on B meanwhile."""

    def load():
        while not is_over:
            fleet.b.complete(prompt(time.time(), 70), max_tokens=1)

    local, moved = prompt(f"local {fault}"), computed_on_a(fleet, f"before {fault}")[:2]
    cold, is_over = fleet.b.complete(local), False
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(load)
        try:
            with getattr(fleet.store, fault)():
                meanwhile = tiers_on_b(fleet, *moved)
                time.sleep(0.5)
                is_over = not loading.done()
                loading.result()
                fleet.b.reset_pool()
                lookups = fleet.b.metrics()["pendra_kv_lookups_total:shared"]
                assert tiers_on_b(fleet, local, cold) == {"ram": 1024}
                if fault in ("killed", "frozen"):
                    assert fleet.b.complete(prompt(f"a miss {fault}")).reused == 0
                assert fleet.b.metrics()["pendra_kv_lookups_total:shared"] == lookups, "no wait"
        finally:
            is_over = True
    attempts = (f"after {fault} {number}" for number in range(100))
    eventually(lambda: tiers_on_b(fleet, *computed_on_a(fleet, next(attempts))[:2]) == HIT, 60)
    fleet.b.check_token_sum()
    return meanwhile


@pytest.mark.parametrize("fault", ["killed", "frozen", "full", "delayed"])
def test_a_faulty_store_fails_no_request_and_comes_back_by_itself(fleet, fault):
    allowed = {"full": [HIT], "delayed": [HIT, {}]}  # It may be quicker to compute.
    assert ride_out(fleet, fault) in allowed.get(fault, [{}])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "kind"),
    [("convolution hybrid", Cluster), ("sliding window", Valkey), ("tensor parallel", Mooncake)],
)
def test_other_models_and_stores(tmp_path, row, kind):
    with two_hosts(tmp_path, kind, ROWS[row].serve) as fleet:
        assert tiers_on_b(fleet, *computed_on_a(fleet, row)[:2]) == HIT
        assert not computed_on_a(fleet, "private", **PRIVATE)[2]
        for fault in ("killed", "frozen", "delayed"):
            ride_out(fleet, fault)
        if kind is Mooncake:  # It evicts when it is full, but not what has just been asked for.
            for number in range(20):
                tiers_on_b(fleet, *computed_on_a(fleet, number)[:2])
