"""RAM goes back under pressure, and the disk tier works without any."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest

from pendra_vllm.host import memory_cgroups, read_memory
from pendra_vllm.rules.budgets import NO_SPARE_MEMORY, ram_margin
from pendra_vllm.rules.units import GIB, MIB

from ..support.cgroups import limited
from ..support.host import eventually
from ..support.models import model
from ..support.server import Server, prompt

pytestmark = pytest.mark.alone

EATER = """
import mmap, sys
held = []
for line in sys.stdin:
    for _ in range(int(line) >> 24):
        held.append(mmap.mmap(-1, 1 << 24, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    print(flush=True)
"""


@pytest.fixture(scope="module")
def server(shared_host):
    return Server(shared_host, model("wide"), env={"PENDRA_KV_KEEPER": "external"}, engines=0)


@pytest.fixture
def keeper_with(server):
    def start(*prefix, **variables):
        host = server.host
        host.stop_keeper()
        keeper = host.start_keeper(*prefix, **variables)
        server.engines = 1
        host.await_engines()
        return keeper

    yield start
    server.host.stop_keeper()


@pytest.fixture
def limit(request):
    """The words that run a command under the limit, and the cgroups to read it from."""
    if getattr(request, "param", "cgroup") == "machine":
        yield [], memory_cgroups()
        return
    size = str(5 * GIB)
    with limited("memory", ("memory.limit_in_bytes", size), ("memory.max", size)) as (
        words,
        cgroup,
    ):
        yield words, [cgroup]


@contextlib.contextmanager
def eater(prefix):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*prefix, sys.executable, "-c", EATER], **pipes) as process:

        def eat(size):
            print(max(size, 0), file=process.stdin, flush=True)
            assert process.stdout.readline(), "it ran out of memory"

        yield eat


def shared_memory():
    return psutil.virtual_memory().shared


@pytest.mark.parametrize(
    "limit", ["cgroup", pytest.param("machine", marks=pytest.mark.slow)], indirect=True
)
def test_ram_goes_back_under_pressure_and_returns_afterwards(server, limit, keeper_with):
    host, (prefix, cgroups) = server.host, limit
    keeper_with(*prefix, PENDRA_KV_CACHE="memory")
    prompts = [prompt(("pressure", number), 2050) for number in range(17)]
    cold = [server.complete(tokens, max_tokens=1) for tokens in prompts]
    ram = host.settle().tiers["ram"]
    memory = read_memory(cgroups)
    assert ram.held_bytes >= 2 * GIB
    assert ram.limit_bytes == memory.total // 2
    server.reset_pool()

    def limit_shown():
        return server.metrics()["pendra_kv_limit_bytes:ram"]

    with eater(prefix) as eat:
        eat(memory.free - ram_margin(memory.total) - 256 * MIB)
        assert host.status().tiers["ram"].held_bytes == ram.held_bytes, "the margin is whole yet"
        before = shared_memory()
        eat(read_memory(cgroups).free - ram_margin(memory.total) + GIB)
        eaten_at = time.monotonic()
        eventually(lambda: before - shared_memory() >= GIB, 2)
        print(f"1 GiB was back {time.monotonic() - eaten_at:.2f} s after it was taken")
        eventually(lambda: limit_shown() < 1.25 * GIB)

        answer, tiers = server.complete_from(prompts[-1], max_tokens=1)
        assert tiers == {"ram": 2048}
        assert answer.agrees_with(cold[-1])
        assert server.complete(prompts[0], max_tokens=1).reused == 0
        if prefix:  # The whole machine's reading moves with all else that runs on it.
            limits = [limit_shown() for _ in range(24) if not time.sleep(0.25)]
            assert limits == sorted(limits), "it doesn't see-saw"
        assert server.metrics()["pendra_kv_evictions_total:pressure:ram"] >= 512

        eat(host.status().ram_mapped_bytes + 256 * MIB)
        eventually(lambda: NO_SPARE_MEMORY in host.run("status").stdout)
        assert server.complete(prompts[1], max_tokens=1).agrees_with(cold[1])
    eventually(lambda: limit_shown() == ram.limit_bytes, 30)


def test_with_ram_off_a_long_prompt_loads_whole_from_disk(server, keeper_with):
    host, tokens = server.host, prompt("long", 4006)
    keeper_with(PENDRA_KV_RAM="off")
    cold = server.complete(tokens)
    host.settle()
    for ram in ("off", "100MiB"):
        keeper_with(PENDRA_KV_RAM=ram)
        server.reset_pool()
        answer, tiers = server.complete_from(tokens)
        assert tiers == {"disk": 4000}
        assert answer.agrees_with(cold)
        status = host.settle()
        assert status.ram_mapped_bytes <= 128 * MIB
        assert status.tiers["ram"].held_bytes <= status.tiers["ram"].limit_bytes


def test_what_is_saved_after_a_disk_hit_hits_too(server, keeper_with):
    """That hit has measured the drive, which changes how files are written."""
    keeper_with(PENDRA_KV_RAM="off")
    for number in range(2):
        cold = server.complete(tokens := prompt(("measured", number), 330))
        server.host.settle()
        server.reset_pool()
        answer, tiers = server.complete_from(tokens)
        assert (tiers, answer.agrees_with(cold)) == ({"disk": 320}, True)
    assert not any(server.host.status().disk_errors.values())


def test_with_100_mib_to_spare_nothing_is_killed(host):
    with limited("memory", ("memory.limit_in_bytes", "16G"), ("memory.max", "16G")) as (_, cgroup):
        kind, folder = cgroup
        with host, Server(host, model("wide"), "--max-num-batched-tokens", "256") as server:
            cold = server.complete(prompt("tight", 2050), max_tokens=1)  # Its peak is behind it.
            host.run("clear")
            family = [host.keeper(), server.process, *server.process.children(recursive=True)]
            host.run("config", "set", "mode", "off")
            eventually(lambda: not host.status().ram_mapped_bytes)
            for process in family:  # What they have so far stays on the account outside.
                (folder / "cgroup.procs").write_text(str(process.pid))
            limit = "memory.limit_in_bytes" if kind == "cgroup" else "memory.max"
            (folder / limit).write_text(str(200 * MIB))
            with eater(["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"]) as eat:
                eat(64 * MIB)
                host.run("config", "unset", "mode")
                host.restart_keeper()
                for number in range(3):
                    server.complete(prompt(("tight", number), 2050), max_tokens=1)
                assert server.complete(prompt("tight", 2050), max_tokens=1).agrees_with(cold)
                assert host.status().ram_mapped_bytes < 40 * MIB
                assert host.json("config", "get", "ram")["bytes"] == 0


@pytest.mark.slow
def test_room_is_made_before_a_sleep_and_before_a_model_loads(server, limit, keeper_with):
    """On the CPU the model shares the host's memory, as on a GPU with unified memory."""
    host, (prefix, cgroups) = server.host, limit
    keeper_with(*prefix, PENDRA_KV_CACHE="memory")
    server.post("/sleep", params={"level": 1})
    server.post("/wake_up")
    weights = (model("wide") / "model.safetensors").stat().st_size
    assert f"Making room for {weights} bytes" in host.home.log_file.read_text()

    keeper_with(*prefix, PENDRA_KV_CACHE="memory")
    server.complete(prompt("in the way", 2050), max_tokens=1)
    host.settle()
    with eater(prefix) as eat:
        memory = read_memory(cgroups)
        eat(memory.free - ram_margin(memory.total) - 192 * MIB)
        assert host.status().tiers["ram"].held_bytes == 128 * MIB
        with Server(host, model("llama")):  # Its pool takes 384 MiB.
            assert host.status().tiers["ram"].held_bytes == 0
