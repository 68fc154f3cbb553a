"""The keeper's start, exit and hand-over, and one RAM budget for several models."""

import socket
import stat
import time

import pytest

from pendra_vllm.ipc import protocol as p
from pendra_vllm.ipc.client import KeeperClient
from pendra_vllm.ipc.connection import start_keeper
from pendra_vllm.keeper.service import LINGER_SECONDS
from pendra_vllm.rules.units import MIB

from ..support.borrower import BLOCK, Borrower, keys_of
from ..support.host import Host, eventually, is_running


def test_a_self_started_keeper_exits_with_no_engine_and_no_copies(host):
    start_keeper(host.home)
    keeper = host.keeper()
    with Borrower(host) as engine:
        engine.store(keys_of("kept", 4))
    time.sleep(LINGER_SECONDS + 1)
    assert is_running(keeper)
    host.run("config", "set", "ttl", "1s")
    eventually(lambda: not is_running(keeper))
    assert not host.files()


def test_a_lone_engine_brings_its_own_environment(host):
    start_keeper(host.home)
    host.keeper()
    with Borrower(host, "a", {"PENDRA_KV_RAM": "64MiB"}) as first:
        first.store(keys := keys_of("kept", 4))
        with Borrower(host, "b", {"PENDRA_KV_RAM": "1GiB"}):
            assert host.status().tiers["ram"].limit_bytes == 64 * MIB
    time.sleep(0.2)
    with Borrower(host, "a", {"PENDRA_KV_RAM": "32MiB"}) as third:
        assert host.status().tiers["ram"].limit_bytes == 32 * MIB
        assert third.tiers(keys) == "rrrr"


def test_with_an_external_keeper_engines_start_none(host):
    client = KeeperClient(host.home, {"PENDRA_KV_KEEPER": "external"}, "scheduler", "engine")
    try:
        assert not client.wait_until_connected(2)
        host.start_keeper()
        assert client.wait_until_connected(20)
        assert "already running" in host.run("keeper", check=False).stderr
    finally:
        client.close()


def test_segments_pass_from_one_model_to_another(host):
    host.start_keeper(PENDRA_KV_RAM="128MiB", PENDRA_KV_CACHE="memory")
    with Borrower(host, "a") as a, Borrower(host, "b") as b:
        prompts = [keys_of(number, 32) for number in range(16)]
        for keys in prompts:
            a.store(keys)
        for keys in prompts[::4]:  # The survivors lie scattered over all of its segments.
            a.use(keys)
        for number in range(8):
            b.store(keys_of(number, 32))
            assert host.status().ram_mapped_bytes <= 128 * MIB
        assert all(b.loads_right(keys_of(number, 32)) for number in range(8))
        assert all(a.loads_right(keys) for keys in prompts[::4])
        assert a.tiers(prompts[1]) == "." * 32


def test_a_smaller_share_applies_live_and_drops_tails_before_heads(host):
    keeper = host.start_keeper(PENDRA_KV_CACHE="memory")
    with Borrower(host) as engine:
        engine.store(keys := keys_of("long", 512))
        host.run("config", "set", "ram", "64 MiB")
        assert engine.tiers(keys) == "r" * 256 + "." * 256
        assert engine.loads_right(keys[:256])
        eventually(lambda: keeper.memory_info().shared < 256 * BLOCK + 32 * MIB)


def test_the_socket_is_private_and_works_from_a_long_home(tmp_path):
    with Host(tmp_path / ("long" * 40)) as host:
        host.start_keeper()
        assert stat.S_IMODE(host.home.socket_file.stat().st_mode) == 0o600
        assert host.json("status")["keeper_pid"]


@pytest.mark.parametrize(
    "junk", [b"\xff\xff\xff\xff", b"GET / HTTP/1.1\r\n", p.encode_frame(1, p.GetStatus())]
)
def test_a_client_that_talks_nonsense_is_hung_up_on(host, junk):
    host.start_keeper()
    with socket.socket(socket.AF_UNIX) as client, host.home.socket_address() as address:
        client.settimeout(10)
        client.connect(address)
        client.sendall(junk)
        assert client.recv(1) == b""
    assert host.status()


def test_a_share_just_over_a_power_of_two_takes_no_more_than_it_says(host):
    keeper = host.start_keeper(PENDRA_KV_RAM="130MiB", PENDRA_KV_CACHE="memory")
    with Borrower(host) as engine:
        for number in range(20):
            engine.store(keys_of(number, 64))
        status = host.status()
        assert status.tiers["ram"].held_bytes == status.ram_mapped_bytes == 130 * MIB
        assert keeper.memory_info().rss < 130 * MIB + 100 * 10**6


def test_short_of_memory_the_kernel_picks_the_keeper_before_an_engine(host):
    with open(f"/proc/{host.start_keeper().pid}/oom_score_adj") as file:
        assert file.read() == "1000\n"
