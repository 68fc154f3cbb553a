"""Under gVisor, containers of one host have different boot ids. So do hosts that share a home."""

import socket
import subprocess
import sys

import pytest

from ..support.borrower import Borrower, keys_of
from ..support.host import eventually

SIDECAR = """
from pendra_vllm.ipc import home
home.host_id = lambda: "sidecar"
from pendra_vllm.keeper import server
server.run(home.Home.from_environ(), {})
"""


@pytest.fixture
def far_socket(host):
    """As another host's looks over NFS: it is there, and nobody here listens on it."""
    file = host.home.state / "keeper-0.sock"
    with socket.socket(socket.AF_UNIX) as far, host.home.socket_address(file) as address:
        far.bind(address)
    return file


def test_a_sidecar_with_another_boot_id_is_the_hosts_one_keeper(host, far_socket):
    sidecar = subprocess.Popen([sys.executable, "-c", SIDECAR], env=host.env)
    try:
        assert eventually(host.status).keeper_pid == sidecar.pid
        with Borrower(host) as engine:
            engine.store(keys := keys_of("found", 4))
            assert engine.loads_right(keys)
        command = [host.programs / "pendra-vllm", "keeper"]
        second = subprocess.run(command, env=host.env, capture_output=True, timeout=20)
        assert b"already running" in second.stderr
        host.run("stop")
        assert sidecar.wait(10) == 0
    finally:
        sidecar.kill()


def test_another_hosts_keeper_is_left_alone(host, far_socket):
    assert "No keeper" in host.run("stop").stdout
    host.start_keeper()
    with open("/proc/sys/kernel/random/boot_id") as boot_id:
        own = f"keeper-{boot_id.read(8)}.sock"  # Where every release looks first.
    assert {file.name for file in host.home.state.glob("*.sock")} == {far_socket.name, own}
