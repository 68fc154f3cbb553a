"""The real stores that the shared tier can use. Each is reached through a `Link`."""

import contextlib
import importlib.util
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from pendra_vllm.rules.addresses import Address
from pendra_vllm.tiers.shared.link import open_backend

from .host import eventually
from .network import Link, Network
from .server import free_port


class Store:
    network = contextlib.nullcontext()  # Its clients must be inside.

    def __init__(self, folder, ports=1):
        self.folder, self.processes = folder, []
        self.ports = {free_port(): free_port() for _ in range(ports)}  # The links' by its own.
        with self.network:
            self.links = [Link(near, own) for own, near in self.ports.items()]
        self.port = next(iter(self.ports))
        self.url, self.direct_url = (
            f"{self.origin}:{x}" for x in (self.ports[self.port], self.port)
        )
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        for link in self.links:
            link.close()

    def _run(self, port, *command):
        def listens():
            assert process.poll() is None, (self.folder / "store.log").read_text()[-2000:]
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", port))

        with (self.folder / "store.log").open("ab") as log, self.network:
            options = {"cwd": self.folder, "stdout": log, "stderr": log}
            self.processes.append(process := subprocess.Popen(map(str, command), **options))
            eventually(listens, what="the store's start")

    def kill(self):
        while self.processes:
            self.processes[-1].kill()
            self.processes.pop().wait()

    @contextlib.contextmanager
    def killed(self):
        """It comes back empty."""
        self.kill()
        yield
        self.start()

    @contextlib.contextmanager
    def frozen(self):
        for process in self.processes:
            process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for process in self.processes:
                process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def cut_off(self):
        with contextlib.ExitStack() as stack:
            for link in self.links:
                stack.enter_context(link.cut())
            yield

    @contextlib.contextmanager
    def delayed(self, seconds=0.05):
        for link in self.links:
            link.delay = seconds
        yield
        for link in self.links:
            link.delay = 0

    def objects(self):
        return {name: value for name in self.names() if (value := self.get(name))}


class Valkey(Store):
    PASSWORD = "s3cret-word"
    origin, nodes = f"valkey://:{PASSWORD}@127.0.0.1", 1

    def __init__(self, folder):
        self._program = shutil.which("valkey-server") or shutil.which("redis-server")
        if not self._program:
            pytest.skip("needs valkey-server or redis-server")
        self._buses = [free_port() for _ in range(self.nodes)]
        super().__init__(folder, self.nodes)

    def _flags(self, port):
        return []

    def start(self):
        import valkey

        for port in self.ports:
            flags = f"--bind 127.0.0.1 --port {port} --requirepass {self.PASSWORD}".split()
            self._run(port, self._program, *flags, "--save", "", *self._flags(port))
        self.clients = [valkey.Valkey("127.0.0.1", x, password=self.PASSWORD) for x in self.ports]

    def names(self):
        return sorted(name.decode() for client in self.clients for name in client.scan_iter())

    def holder(self, name):
        return next(client for client in self.clients if client.keys(name))

    def get(self, name):
        with contextlib.suppress(StopIteration):
            return self.holder(name).get(name)

    def put(self, name, value):
        self.holder(name).set(name, value)

    def remove(self, name):
        self.holder(name).delete(name)

    def empty(self):
        for client in self.clients:
            client.flushall()

    @contextlib.contextmanager
    def full(self):
        """Under the server's default policy, which evicts nothing."""
        for client in self.clients:
            client.config_set("maxmemory", 1)
        yield
        for client in self.clients:
            client.config_set("maxmemory", 0)


class Cluster(Valkey):
    nodes = 3

    def _flags(self, port):
        (self.folder / f"{port}.conf").unlink(missing_ok=True)
        bus = self._buses[list(self.ports).index(port)]
        return (
            f"--cluster-enabled yes --cluster-config-file {port}.conf --cluster-port {bus} "
            f"--cluster-announce-ip 127.0.0.1 --cluster-announce-port {self.ports[port]}"
        ).split()

    def start(self):
        super().start()
        for number, client in enumerate(self.clients):
            slots = 16384 * number // 3, 16384 * (number + 1) // 3 - 1
            client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            client.execute_command("CLUSTER", "MEET", "127.0.0.1", self.port, self._buses[0])
        for client in self.clients:
            eventually(lambda own=client: b"state:ok" in own.execute_command("CLUSTER", "INFO"))


class Mooncake(Store):
    """A master, and a client that holds the memory. Only the way to the master is a `Link`."""

    origin, _client = "mooncake://127.0.0.1", None

    def __init__(self, folder, size="64MB"):
        if not (spec := importlib.util.find_spec("mooncake")):
            pytest.skip("needs Mooncake")
        try:
            self.network = Network()
        except OSError:
            pytest.skip("needs iproute2, and the right to make a network namespace")
        self._programs, self._size = Path(spec.submodule_search_locations[0]), size
        super().__init__(folder)

    def start(self):
        self._run(self.port, self._programs / "mooncake_master", f"--rpc_port={self.port}")
        flags = f"--master_server_address=127.0.0.1:{self.port} --global_segment_size={self._size}"
        flags += " --host=127.0.0.1 --port=50052 --metadata_server=P2PHANDSHAKE"
        self._run(50052, self._programs / "mooncake_client", *flags.split())

    def kill(self):
        if self._client:
            self._client.close()
        self._client = None
        super().kill()

    def _call(self, *message):
        if self._client is None:
            self._client = open_backend(Address(self.direct_url))
            with self.network:
                self._client.connect()
        return self._client._call(5, *message)

    def names(self):
        with self.network:
            return sorted(
                httpx.get("http://127.0.0.1:9003/get_all_keys", trust_env=False).text.split()
            )

    def get(self, name):
        values = []
        self._call("is_exist", name)
        self._client.get([name], 2**24, lambda _, value: values.append(bytes(value or b"")), 60)
        return values[0]

    def put(self, name, value):
        self.remove(name)
        with self._client._channel() as (process, channel, room):
            room[: len(value)] = value
            assert process.call(channel, 5, "batch_put_from", [name], 0, [len(value)]) == [0]

    def remove(self, name):
        assert self._call("remove", name, True) == 0

    def empty(self):
        self._call("remove_all", True)


STORES = [Valkey, Cluster, Mooncake]
