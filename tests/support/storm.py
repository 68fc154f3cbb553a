"""Many clients at once, each checking every answer against the cold one."""

import contextlib
import json
import random
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from .server import prompt

SMALL_POOL = ("--num-gpu-blocks-override", "40", "--max-model-len", "1024")
NEW_TOKENS = 40  # So that running requests outgrow the pool, and are preempted.
ODD_PARAMS = [
    {"max_offload_tokens": 1},
    {"max_offload_tokens": "many"},
    {"max_load_tokens": 33},
    {"max_load_tokens": -1},
    {"kv_load_tiers": [{"medium": "cpu"}, 7, {"medium": None}]},
    {"kv_load_tiers": "disk"},
    {"kv_load_tiers": []},
    {"do_remote_prefill": True, "do_remote_decode": [1]},
    {"pendra_private": {"nested": []}},
    {"": None},
]


class Storm:
    def __init__(self, server, clients, prompts=12):
        self.server, self.clients = server, clients
        self.prompts = [
            prompt(("opening", number % 4), 130) + prompt(("ending", number), 20 + 14 * number)
            for number in range(prompts)
        ]
        cold = {"cache_salt": "pendra-private-cold", "max_tokens": NEW_TOKENS}
        self.cold = [server.complete(tokens, **cold) for tokens in self.prompts]
        self.counts = Counter()
        self._done = threading.Event()

    def _disconnect(self, tokens, generator):
        """While it is queued, loading, running or storing, as the timing falls."""
        body = json.dumps({"model": "model", "prompt": tokens, "max_tokens": 200, "stream": True})
        head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        with socket.create_connection(("127.0.0.1", self.server.port)) as connection:
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            time.sleep(generator.choice((0.002, 0.02, 0.2, 1, 3)))

    def _client(self, seed):
        generator = random.Random(seed)
        while not self._done.is_set():
            number, roll = generator.randrange(len(self.prompts)), generator.random()
            tokens, fields = self.prompts[number], {}
            if roll < 0.15:
                self._disconnect(tokens[:130] + prompt(generator.random(), 100), generator)
                self.counts["disconnects"] += 1
                continue
            if roll < 0.25:
                junk = {"kv_transfer_params": generator.choice(("x", "", 0, 1.5, [1]))}
                body = {"model": "model", "prompt": tokens}
                body |= generator.choice((junk, {"vllm_xargs": junk}))
                assert self.server.http.post("/v1/completions", json=body).status_code == 400
                self.counts["refused"] += 1
                continue
            if roll < 0.45:
                fields = {"kv_transfer_params": generator.choice(ODD_PARAMS)}
            answer = self.server.complete(tokens, max_tokens=NEW_TOKENS, **fields)
            assert answer.agrees_with(self.cold[number]), (number, fields)
            self.counts["answers"] += 1

    @contextlib.contextmanager
    def blowing(self):
        with ThreadPoolExecutor(self.clients) as threads:
            self._running = [threads.submit(self._client, seed) for seed in range(self.clients)]
            try:
                yield self
            finally:
                self._done.set()
        for client in self._running:
            client.result()

    def check(self):
        for client in self._running:
            if client.done():
                client.result()
        return True
