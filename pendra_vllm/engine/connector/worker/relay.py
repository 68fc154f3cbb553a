"""Carries an erasure between the hosts of one model. One worker on each host runs it, in threads.

It goes through torch's store, which every rank reaches even while the engine is idle.
"""

import itertools
import socket
import threading
import time

import msgspec
from torch.distributed import distributed_c10d as c10d

from ....faults import Contained
from ....ipc import protocol as p
from ....ipc.connection import Connection, call_keeper
from ....ipc.home import Home
from ...identity.namespace import RankAssignment

POLL_SECONDS = 0.2
HOST_SECONDS = 120.0


class Relay:
    def __init__(self, assignment: RankAssignment, home: Home) -> None:
        self._assignment, self._home = assignment, home
        default = c10d._get_default_store()
        self._store = c10d.PrefixStore(f"pendra-{assignment.engine_id}", default)
        self._closing = threading.Event()
        threading.Thread(target=self._serve, name="pendra-relay", daemon=True).start()

    def receive(self, connection: Connection, order: p.Erase) -> None:
        """From this host's keeper."""

        def pass_on() -> None:
            result = p.Cleared(0, 0, tags=order.request.tags)
            with Contained("reach its other hosts", lambda e: result.problems.append(repr(e))):
                # Twice: only the scheduler's host knows which requests are in flight.
                for _ in range(2):
                    if not result.problems:
                        self._ask_others(order.request.salt, result)
            if self._assignment.engine_id not in result.engines + order.reached:
                result.problems.append("the model's scheduler didn't answer, on any of its hosts")
            connection.notify(p.Erased(order.order, result))

        threading.Thread(target=pass_on, name="pendra-relay", daemon=True).start()

    def _ask_others(self, salt: bytes | None, result: p.Cleared) -> None:
        store, assignment, deadline = self._store, self._assignment, time.monotonic() + HOST_SECONDS
        number = store.add("orders", 1)
        order = msgspec.json.encode((assignment.host, salt, result.tags))
        store.set(f"order-{number}", order.decode())
        for host in set(range(assignment.hosts)) - {assignment.host}:
            key = f"result-{number}-{host}"
            while not store.check([key]) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            if store.check([key]):
                result.add(msgspec.json.decode(store.get(key), type=p.Cleared))
                store.delete_key(key)
            else:
                result.problems.append(f"host {host + 1} of {assignment.hosts} didn't answer")

    def _serve(self) -> None:
        with Contained("listen to its other hosts"):
            for number in itertools.count(1):
                while not self._store.check([f"order-{number}"]):
                    if self._closing.wait(POLL_SECONDS):
                        return
                order = self._store.get(f"order-{number}")
                host, *rest = msgspec.json.decode(order, type=tuple[int, bytes | None, list[int]])
                if host != self._assignment.host:
                    result = msgspec.json.encode(self._erase_here(*rest)).decode()  # type: ignore[arg-type]
                    self._store.set(f"result-{number}-{self._assignment.host}", result)

    def _erase_here(self, salt: bytes | None, tags: list[int]) -> p.Cleared:
        names = self._assignment.layout.model.split("\n")
        request = p.Clear(None, names, salt, thorough=True, relayed=True, tags=tags)
        try:
            result = call_keeper(self._home, request, p.Cleared, HOST_SECONDS)
        except OSError as error:
            result = p.Cleared(0, 0, [f"the keeper of {self._home.path} can't be reached: {error}"])
        for notes in (result.problems, result.folders, result.pools):
            notes[:] = [f"{note}, on {socket.gethostname()}" for note in notes]
        return result

    def close(self) -> None:
        self._closing.set()
