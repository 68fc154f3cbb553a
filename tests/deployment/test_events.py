"""KV events, as a real ZeroMQ subscriber hears them."""

import contextlib
import json
import threading
import time
from collections import Counter, deque
from unittest.mock import Mock

import msgspec
import pytest
import zmq

from pendra_vllm.rules.privacy import Reach

from ..support.host import eventually
from ..support.models import model
from ..support.server import Server, prompt
from ..support.updates import reload, updated_weights

PRIVATE = {"kv_transfer_params": {"pendra_private": True}}


class Subscriber:
    """Keeps a router's picture of each tier. It binds, so that it misses no engine's start."""

    def __init__(self):
        socket = zmq.Context.instance().socket(zmq.SUB)
        socket.subscribe(b"")
        endpoint = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
        self.flags = "--kv-events-config", json.dumps(config)
        self.heard, self.tiers = [], {"GPU": {}, "CPU": {}, "STORAGE": {}, "REMOTE": {}}
        self._batches, self.closing = deque(), threading.Event()
        threading.Thread(target=self._receive, args=(socket,), daemon=True).start()

    def _receive(self, socket):
        """All the time, since ZeroMQ subscribes to a new publisher only within a call."""
        with socket:
            while not self.closing.is_set():
                if socket.poll(50):
                    self._batches.append(socket.recv_multipart()[-1])

    def forget(self):
        for blocks in self.tiers.values():
            blocks.clear()

    def listen(self, seconds=0):
        time.sleep(seconds)
        while self._batches:
            for event in msgspec.msgpack.decode(self._batches.popleft())[1]:
                self.heard.append(event)
                self._apply(event)

    def _apply(self, event):
        if event["type"] == "AllBlocksCleared":
            return self.forget()
        place = "REMOTE" if event.get("locality") == "REMOTE" else event["medium"]
        blocks, size = self.tiers[place], event.get("block_size", 0)
        for at, name in enumerate(event["block_hashes"]):
            if event["type"] == "BlockRemoved":
                known = blocks.pop(name, None) is not None
                assert known or event["medium"] != "GPU", "a hidden block's hash is told"
            else:
                assert event["medium"] == "GPU" or name not in blocks, "stored twice"
                blocks[name] = event["token_ids"][at * size : (at + 1) * size]
        return None

    def hears(self, ram, disk):
        def counts():
            self.listen()
            return len(self.tiers["CPU"]), len(self.tiers["STORAGE"])

        try:
            eventually(lambda: counts() == (ram, disk))
        except AssertionError as error:
            error.add_note(f"It holds {counts()}, not {ram, disk}.")
            raise

    def tokens(self, medium):
        return Counter(token for block in self.tiers[medium].values() for token in block)


@pytest.fixture(scope="module")
def subscriber():
    yield (subscriber := Subscriber())
    subscriber.closing.set()


@pytest.fixture(scope="module")
def server(shared_host, subscriber):
    return Server(shared_host, model("llama"), "--num-gpu-blocks-override", 130, *subscriber.flags)


def test_no_event_tells_of_a_private_request(server, subscriber):
    host, public = server.host, [t % 20000 + 25000 for t in prompt("public", 330)]
    secrets = [[t % 20000 + 100 for t in prompt(number, 1500)] for number in range(3)]
    server.complete(public + secrets[0], **PRIVATE)
    server.complete(secrets[1], cache_salt="pendra-private-tenant")
    server.complete(public + secrets[0], **PRIVATE, vllm_xargs={"kv_cache_report_mode": "full"})
    host.run("config", "set", "private", "all")
    subscriber.listen(0.6)
    server.complete(secrets[2])  # Which also pushes the first blocks out of the pool.
    host.run("config", "unset", "private")
    host.settle()
    subscriber.listen(0.6)
    with contextlib.ExitStack() as stack:  # Without the keeper, the setting can't be known.
        (keeper := host.keeper()).suspend()
        stack.callback(keeper.resume)
        server.complete(prompt("unknown", 100), max_tokens=1)
    subscriber.listen(0.6)
    assert subscriber.heard == []
    host.await_engines()

    server.complete(public, **PRIVATE)
    assert server.complete_from(public)[1] == {"gpu": 320}
    subscriber.hears(ram=10, disk=10)
    assert list(map(subscriber.tokens, subscriber.tiers)) == [*[Counter(public[:320])] * 3, {}]
    server.complete(public, **PRIVATE, vllm_xargs={"kv_cache_report_mode": "full"})
    for tokens in secrets:
        server.complete(tokens, **PRIVATE)
    eventually(lambda: subscriber.listen() or not subscriber.tiers["GPU"], what="their removal")
    host.run("clear")
    subscriber.hears(ram=0, disk=0)


def test_a_private_requests_session_is_not_told_with_blocks_that_a_public_one_shares():
    from vllm.distributed.kv_events import BlockStored

    from pendra_vllm.engine.telemetry.pool_events import PrivacyFilter

    request = Mock(block_hashes=[bytes(32)], session_id="public", is_finished=lambda: False)
    (events := PrivacyFilter()).admit(Mock(request=request, reach=Reach.ANY))
    block = [0], None, [1], 1, None, None, None
    stored = [BlockStored(*block, session_id=name) for name in ("private", "public")]
    assert [event.session_id for event in events.apply(stored)] == [None, "public"]


def test_events_follow_both_tiers_while_the_engine_is_idle(server, subscriber):
    host, tokens = server.host, prompt("events")
    server.complete(tokens)
    subscriber.hears(ram=32, disk=32)
    assert subscriber.tokens("CPU") == subscriber.tokens("STORAGE") == Counter(tokens[:1024])
    assert subscriber.tiers["CPU"].keys() <= subscriber.tiers["GPU"].keys(), "the pool's hashes"

    host.run("config", "set", "ram", "1MiB")  # Gives RAM back, as pressure does.
    subscriber.hears(ram=8, disk=32)
    assert subscriber.tokens("CPU") == Counter(tokens[:256])
    server.complete(prompt("evicts", 100))
    subscriber.hears(ram=8, disk=35)
    assert subscriber.tokens("CPU") != Counter(tokens[:256])
    host.run("config", "unset", "ram")

    server.reset_pool()  # vLLM then says that all is cleared, which isn't so of our tiers.
    server.complete(prompt("a step", 10))
    eventually(lambda: subscriber.listen() or not subscriber.tiers["GPU"])
    subscriber.hears(ram=8, disk=35)

    host.keeper().kill()
    subscriber.hears(ram=0, disk=35)
    host.await_engines()
    server.complete(prompt("expires", 100))
    subscriber.hears(ram=3, disk=38)
    host.run("config", "set", "ttl", "1s")
    subscriber.hears(ram=0, disk=0)
    host.run("config", "unset", "ttl")

    host.run("config", "set", "mode", "memory")
    server.complete(prompt("memory alone", 100))
    subscriber.hears(ram=3, disk=0)
    host.run("config", "set", "mode", "off")
    subscriber.hears(ram=0, disk=0)
    host.run("config", "unset", "mode")


def test_saved_copies_are_announced_again_after_a_restart(server, subscriber, tmp_path):
    host, tokens = server.host, prompt("restart")
    server.complete(tokens)
    subscriber.hears(ram=32, disk=32)
    hashes = set(subscriber.tiers["STORAGE"])
    host.shut_down()
    subscriber.listen()
    subscriber.forget()
    with Server(host, model("llama"), *subscriber.flags) as again:
        subscriber.hears(ram=32, disk=32)  # They are read ahead.
        subscriber.forget()  # As one that came late.
        again.complete(prompt("the first request", 10))
        subscriber.hears(ram=32, disk=32)
        assert (set(subscriber.tiers["STORAGE"]), subscriber.tokens("STORAGE")) == (hashes, {})
        assert again.complete_from(tokens)[1] == {"disk": 1024}
        subscriber.hears(ram=32, disk=32)
        wanted = [Counter(tokens[:1024])] * 2
        eventually(
            lambda: (
                subscriber.listen() or list(map(subscriber.tokens, ("CPU", "STORAGE"))) == wanted
            )
        )
        reload(again, updated_weights(tmp_path))
        again.reset_pool()
        subscriber.hears(ram=0, disk=0)
        again.complete(tokens[:100])
        subscriber.hears(ram=3, disk=0)
