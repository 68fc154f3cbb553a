"""A storm, kills, stalls and deadlocks: each is a miss, and hits come back by themselves."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from pendra_vllm.rules.units import MIB

from ..support.cgroups import slow_reads
from ..support.hangs import hang_writes, hung_writes
from ..support.host import eventually, is_running
from ..support.models import model
from ..support.server import Server, prompt
from ..support.storm import SMALL_POOL, Storm


@pytest.fixture(scope="module")
def server(shared_host):
    return Server(shared_host, model("llama"), *SMALL_POOL)


def test_the_counters_follow_a_script_worked_by_hand(server):
    def step(lookups, hits=(0, 0, 0), reused=(0, 0, 0), failures=0):
        """What the last requests added, for the pool, RAM and disk."""
        nonlocal before
        now = server.metrics()
        added = {name: now[name] - before.get(name, 0) for name in now if "_total" in name}
        assert min(added.values()) >= 0, "a counter fell"
        for name, wanted in (("lookups", lookups), ("hits", hits), ("reused_tokens", reused)):
            found = tuple(added[f"pendra_kv_{name}_total:{t}"] for t in ("gpu", "ram", "disk"))
            assert found == wanted, name
        assert added["pendra_kv_load_failures_total"] == failures
        before = now
        return added

    host, before, tokens = server.host, server.metrics(), prompt("script", 330)
    server.complete(tokens)
    step(lookups=(1, 1, 1))
    server.complete(tokens)
    step(lookups=(1, 0, 0), hits=(1, 0, 0), reused=(320, 0, 0))
    server.complete(tokens, prompt_logprobs=0)
    step(lookups=(0, 0, 0))
    host.settle()
    server.reset_pool()
    server.complete(tokens + prompt("more", 100))
    step(lookups=(1, 1, 1), hits=(0, 1, 0), reused=(0, 320, 0))

    # Two that outgrow the pool. One is preempted and loads its own blocks back, which is no reuse.
    pair = [prompt(("script", number), 590) for number in range(2)]
    server.complete(pair, max_tokens=80)
    added = step(lookups=(2, 2, 2))
    assert added["vllm:num_preemptions_total"] > 0

    host.restart_keeper()
    server.reset_pool()
    server.complete(tokens, kv_transfer_params={"pendra_private": True})
    step(lookups=(1, 1, 0))
    server.complete(pair[0])
    step(lookups=(1, 1, 1), hits=(0, 0, 1), reused=(0, 0, 576))
    for path, (size, _) in host.files().items():
        os.truncate(path, size // 2)
    server.complete(pair[1])
    step(lookups=(1, 1, 1), failures=1)
    host.run("clear")


def test_a_storm_with_the_keeper_killed_and_frozen(server):
    host = server.host

    def hits_come():
        before = sum(server.reused()[tier] for tier in ("ram", "disk"))
        now = lambda: sum(server.reused()[tier] for tier in ("ram", "disk"))  # noqa: E731
        eventually(lambda: storm.check() and not time.sleep(0.2) and now() > before + 500, 120)

    def answers_come(count):
        wanted = storm.counts["answers"] + count
        eventually(lambda: storm.check() and storm.counts["answers"] >= wanted, 120)

    with Storm(server, clients=32).blowing() as storm:
        answers_come(16)
        hits_come()
        killed = host.keeper()
        killed.kill()
        answers_come(8)
        hits_come()
        frozen = host.keeper()
        assert frozen.pid != killed.pid
        frozen.suspend()
        try:
            answers_come(8)
            eventually(lambda: server.metrics()["pendra_kv_keeper_up"] == 0)
        finally:
            frozen.resume()
        hits_come()
    metrics = server.metrics()
    print(dict(storm.counts), metrics["vllm:num_preemptions_total"], server.reused())
    assert min(metrics["vllm:num_preemptions_total"], *storm.counts.values()) > 0
    assert metrics["pendra_kv_reused_tokens_total:disk"] > 0
    for tier in ("gpu", "ram", "disk"):
        assert metrics[f"pendra_kv_hits_total:{tier}"] <= metrics[f"pendra_kv_lookups_total:{tier}"]
    host.settle()
    eventually(lambda: server.metrics()["vllm:kv_cache_usage_perc"] == 0, what="blocks freed")
    assert "Traceback" not in server.log()


@pytest.mark.parametrize("ram", ["auto", "1MiB"])
def test_replays_that_each_need_most_of_the_pool_all_finish(server, ram):
    """With 1 MiB, the RAM tier is also smaller than any one of them."""
    host = server.host
    host.run("config", "set", "ram", ram)
    prompts = [prompt(("large", ram, number), 800) for number in range(6)]
    cold = [server.complete(tokens) for tokens in prompts]
    host.restart_keeper() if ram != "auto" else host.settle()
    server.reset_pool()
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(server.complete, prompts))
    assert [answer.reused for answer in answers] == [800] * 6
    assert all(a.agrees_with(b) for a, b in zip(answers, cold, strict=True))
    status = host.settle()
    assert status.tiers["ram"].held_bytes <= status.tiers["ram"].limit_bytes
    host.run("config", "unset", "ram")


def test_a_read_that_never_returns_holds_up_only_its_own_request(server):
    host, stuck, other = server.host, prompt("stuck", 330), prompt("unrelated", 330)
    cold_other = server.complete(other)
    host.settle()
    earlier = host.files()
    cold = server.complete(stuck)
    host.restart_keeper()
    server.reset_pool()
    (path,) = host.files().keys() - earlier.keys()
    path.unlink()
    os.mkfifo(path)  # Opening it blocks, like a drive that has hung.
    pipe = path.with_name("pipe")
    os.link(path, pipe)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.complete, stuck)
        time.sleep(0.5)
        answer, tiers = server.complete_from(other)
        assert (tiers, answer.agrees_with(cold_other), waiting.done()) == (
            {"disk": 320},
            True,
            False,
        )
        assert (waiting.result().reused, waiting.result().agrees_with(cold)) == (0, True)
    os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))  # The read ends, long after.
    pipe.unlink()
    host.settle()
    server.reset_pool()
    answer, tiers = server.complete_from(stuck)
    assert (tiers, answer.agrees_with(cold)) == ({"ram": 320}, True)
    eventually(lambda: server.metrics().get("pendra_kv_disk_errors_total:stalled") == 1)


def test_when_every_write_fails_serving_goes_on_and_the_tier_shows_it(server):
    host = server.host
    host.settle()
    keeper = host.keeper()
    usual = keeper.rlimit(psutil.RLIMIT_FSIZE)
    keeper.rlimit(psutil.RLIMIT_FSIZE, (8192, usual[1]))  # Writes fail after their first part.
    files = host.files()
    cold = server.complete(prompt("unwritable", 330))
    eventually(lambda: server.metrics()["pendra_kv_tier_up:disk"] == 0)
    assert server.metrics()["pendra_kv_disk_errors_total:write"] > 0
    assert "Can't write to the cache folder" in host.run("status").stdout
    assert host.files() == files
    server.reset_pool()
    answer, tiers = server.complete_from(prompt("unwritable", 330))
    assert (tiers, answer.agrees_with(cold)) == ({"ram": 320}, True)
    keeper.rlimit(psutil.RLIMIT_FSIZE, usual)
    recovered = lambda: server.metrics()["pendra_kv_tier_up:disk"] == 1  # noqa: E731
    eventually(lambda: server.complete(prompt(time.time(), 100)) and recovered())


def test_an_external_reset_under_a_hung_write_costs_no_ram_hit(server):
    host = server.host
    host.restart_keeper()
    with hung_writes(host, lambda: server.complete(prompt("opens a bin", 100))):
        server.complete(prompt("hangs", 100))
        server.finish_stores()  # The write then begins.
        eventually(lambda: host.status().pending_writes)
        server.reset_pool(reset_external=True)
        assert host.status().pending_writes, "the write still hangs"
        assert server.complete(prompt("hangs", 100)).reused == 0
        server.finish_stores()
        server.reset_pool()
        assert server.complete_from(prompt("hangs", 100))[1] == {"ram": 96}
    host.await_engines()


@pytest.mark.slow
def test_writes_that_never_return_cost_only_stores_and_the_tier_shows_it(server):
    host = server.host
    host.restart_keeper()
    pipes = hang_writes(host, lambda: server.complete(prompt("opens a bin", 100)))
    host.run("config", "set", "ram", "1MiB")  # Which bounds the backlog at the buffer's size.
    for number in range(36):
        cold = server.complete(prompt(("flood", number), 1000), max_tokens=1)
        assert host.status().ram_mapped_bytes <= 128 * MIB
    assert server.complete(prompt(("flood", 35), 1000), max_tokens=1).agrees_with(cold)
    assert len(server.complete(prompt("decoding", 40), max_tokens=50).tokens) == 50
    eventually(lambda: "hangs" in (host.status().tiers["disk"].problem or ""))
    eventually(lambda: sum(sum(c.values()) for c in host.status().skipped_stores.values()))
    host.keeper().kill()
    host.run("config", "unset", "ram", check=False)
    host.await_engines()
    assert not any(pipe.exists() for pipe in pipes)


@pytest.mark.slow
def test_a_drive_that_would_clearly_lose_is_left_out(host):
    prompts = [prompt(("slow drive", number), 800) for number in range(3)]
    with slow_reads(host.folder, MIB) as words, host:
        host.start_keeper()
        server = Server(host, model("llama"), env={"PENDRA_KV_KEEPER": "external"})
        cold = [server.complete(tokens) for tokens in prompts]
        host.settle()
        host.stop_keeper()
        host.start_keeper(*words)
        host.await_engines()
        server.reset_pool()
        answers = [server.complete(tokens) for tokens in prompts]
        assert [answer.reused for answer in answers] == [800, 0, 0], "unmeasured, it loads"
        assert all(a.agrees_with(b) for a, b in zip(answers, cold, strict=True))
        assert server.metrics()["pendra_kv_loads_declined_total"] == 2


def segments_mapped_by(process):
    return Path(f"/proc/{process.pid}/maps").read_text().count("memfd:pendra-kv")


@pytest.mark.alone
@pytest.mark.parametrize("rounds", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_kill_9_leaves_nothing_behind_and_what_was_saved_is_found(host, rounds):
    host.run("config", "set", "ram", "256MiB")
    shared_before, in_dev_shm = psutil.virtual_memory().shared, set(os.listdir("/dev/shm"))
    saved, cold = prompt("saved", 530), None
    for number in range(rounds + 1):
        server = Server(host, model("wide"))
        answer = server.complete(saved)
        cold = cold or answer
        assert (answer.reused, answer.agrees_with(cold)) == (512 * bool(number), True)
        host.settle()
        if number == rounds:
            break
        with ThreadPoolExecutor() as threads:
            threads.submit(server.complete, prompt(("mid-write", number), 3000))
            keeper = host.keeper()
            while not any(path.suffix == ".new" for path in host.files()):
                assert is_running(server.process)
            keeper.kill()
            host.await_engines()
            (core,) = [p for p in server.process.children() if segments_mapped_by(p)]
            eventually(lambda: segments_mapped_by(core) <= 256 // 32)  # noqa: B023
            threads.submit(server.complete, prompt(("mid-store", number), 3000))
            time.sleep(0.7 + 0.6 * number)
            server.stop(signal.SIGKILL)
        host.settle()  # The dead engine's leases end by themselves.
        assert host.status().ram_mapped_bytes <= 256 * MIB
    host.keeper().kill()
    server.stop(signal.SIGKILL)
    host.start_keeper()
    assert {path.suffix for path in host.files()} == {".kv"}
    host.shut_down()
    eventually(lambda: psutil.virtual_memory().shared < shared_before + 16 * MIB)
    assert not [name for name in set(os.listdir("/dev/shm")) - in_dev_shm if "pendra" in name]


# The keeper's records of the latest requests and keys are bounded, but take up to hours to fill.
FULL_RECORDS = """
from pendra_vllm.ipc import protocol
from pendra_vllm.keeper.cache import admission
from pendra_vllm.tiers import history
from pendra_vllm.tiers.seen import KEYS, SERIALS, Seen
protocol.REMEMBERED_REQUESTS = admission.REMEMBERED_SPANS = 256
history.USES = 1024
def touch(self, init=Seen.__init__):
    init(self)
    self.used(range(0, KEYS, 512), SERIALS)
Seen.__init__ = touch
"""


@pytest.mark.slow
def test_memory_and_descriptors_stay_flat_for_ten_minutes(host):
    host.run("config", "set", "ram", "16MiB")
    host.run("config", "set", "disk_cap", "48MiB")
    host.start_keeper(before=FULL_RECORDS)
    with Server(host, model("llama"), *SMALL_POOL) as server:
        processes = {"keeper": host.keeper(), "api server": server.process}
        (processes["engine"],) = [p for p in server.process.children() if segments_mapped_by(p)]
        samples = []
        with Storm(server, clients=4).blowing() as storm:
            began = time.monotonic()
            while (elapsed := time.monotonic() - began) < 600:
                server.complete(prompt(elapsed, 330), max_tokens=1)  # Keeps both tiers evicting.
                usage = {n: (p.memory_info(), p.num_fds()) for n, p in processes.items()}
                samples.append((elapsed, {n: (m.rss - m.shared, f) for n, (m, f) in usage.items()}))
                storm.check()
        evictions = host.status().evictions
        print(dict(storm.counts), len(samples), evictions)
        assert min(evictions["ram"]["full"], evictions["disk"]["full"]) > 1000
        assert not any(host.status().disk_errors.values())
    grown = []
    for name in processes:
        early = [usage[name] for elapsed, usage in samples if 120 < elapsed < 240]
        late = [usage[name] for elapsed, usage in samples if elapsed > 480]
        (memory, fds), (late_memory, late_fds) = (
            map(min, zip(*s, strict=True)) for s in (early, late)
        )
        print(f"{name}: {memory / MIB:.1f} to {late_memory / MIB:.1f} MiB, {fds} to {late_fds} fds")
        if late_memory >= memory * 1.03 + 2 * MIB or late_fds > fds + 2:
            grown.append(name)
    assert not grown
