"""A real `vllm serve`, and the requests that tests make of it."""

import atexit
import contextlib
import functools
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from .host import eventually, is_running
from .models import ROOT

BASE_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",
}
RIG_ENV = BASE_ENV | {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "2",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
BASE_FLAGS = "--host 127.0.0.1 --enable-prompt-tokens-details --served-model-name model".split()
FLAGS = [
    *BASE_FLAGS,
    *"--dtype float32 --enforce-eager --block-size 32 --max-model-len 4096".split(),
    *"--kv-cache-memory-bytes 402653184".split(),
]
PENDRA = ("--kv-connector", "pendra")
TOLERANCE = 1e-3
_ordering = threading.Lock()
# pytest-xdist's processes take ports in turn, so that no two pick the same.
_lane = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_lanes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
_ports = itertools.count(random.randrange(10_000, 28_000, _lanes) + _lane, _lanes)
_log_numbers = itertools.count(1)


def prompt(seed, length=1030):
    generator = random.Random(str(seed))
    return [generator.randrange(100, 49000) for _ in range(length)]


def free_port():
    """Never the same twice, and below those that Linux deals to clients, which could take it."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


@dataclass
class Answer:
    tokens: list
    logprobs: list
    reused: int

    def agrees_with(self, other):
        pairs = zip(self.logprobs, other.logprobs, strict=False)
        return self.tokens == other.tokens and all(abs(a - b) < TOLERANCE for a, b in pairs)


@functools.cache
def _preloaded():
    env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"} | RIG_ENV
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.support.preloaded"],
        cwd=ROOT,
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(process.kill)
    return process


class StartFailed(Exception):
    """Holds the server's log."""


class Server:
    def __init__(
        self,
        host,
        model,
        *flags,
        connector=PENDRA,
        env=None,
        plain=False,
        engines=1,
        programs=None,
        rig=True,
    ):
        """`plain` runs the `vllm` command itself, at thrice the time of a preloaded start.

        Without `rig` it runs plain, and with vLLM's defaults instead of what the CPU rig needs.
        """
        self.host = host
        self.engines = engines if connector else 0
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # vLLM closes a connection after 5 idle seconds, and a request sent just then is lost.
        limits = httpx.Limits(max_connections=100, keepalive_expiry=2)
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False, limits=limits)
        self.log_file = host.folder / f"server-{next(_log_numbers)}.log"
        words = [
            (programs or host.programs) / "vllm",
            "serve",
            model,
            "--port",
            self.port,
            *(FLAGS if rig else BASE_FLAGS),
            *flags,
            *connector,
        ]
        argv = list(map(str, words))
        env = host.env | (RIG_ENV if rig else BASE_ENV) | (env or {})
        env = {k: v for k, v in env.items() if v is not None}
        if plain or not rig:
            with self.log_file.open("wb") as log:
                self.process = psutil.Popen(
                    argv, env=env, stdout=log, stderr=log, start_new_session=True
                )
        else:
            order = {"argv": argv, "env": env, "log": str(self.log_file)}
            with _ordering:
                print(json.dumps(order), file=_preloaded().stdin, flush=True)
                self.process = psutil.Process(int(_preloaded().stdout.readline()))
        host.servers.append(self)
        eventually(self._is_up, 600, "the server's start")

    def _is_up(self):
        if not is_running(self.process):
            self.stop()
            raise StartFailed(self.log()[-6000:])
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self, how=signal.SIGTERM):
        if self not in self.host.servers:
            return
        self.host.servers.remove(self)
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            family = [self.process, *self.process.children(recursive=True)]
            if how == signal.SIGKILL:
                os.killpg(self.process.pid, how)
            self.process.send_signal(how)
            with contextlib.suppress(AssertionError):
                eventually(lambda: not any(map(is_running, family)), 15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.http.close()

    def log(self):
        return self.log_file.read_text(errors="replace")

    def post(self, path, body=None, **options):
        response = self.http.post(path, json=body, **options)
        assert response.status_code == 200, f"{path}: {response.status_code} {response.text[:500]}"
        return response

    def complete(self, tokens, headers=None, **fields):
        body = {"model": "model", "prompt": tokens, "max_tokens": 4, "temperature": 0}
        body |= {"logprobs": 0, "ignore_eos": True, "return_token_ids": True} | fields
        reply = self.post("/v1/completions", body, headers=headers).json()
        choice, details = reply["choices"][0], reply["usage"]["prompt_tokens_details"] or {}
        logprobs = choice["logprobs"]["token_logprobs"]
        return Answer(choice["token_ids"], logprobs, details.get("cached_tokens") or 0)

    def reset_pool(self, **query):
        """It is refused while a block is still held, so try until it isn't."""
        eventually(lambda: self.post("/reset_prefix_cache", params=query).json()["success"])

    def finish_stores(self):
        """A pause waits until the engine has no store in flight."""
        if self.engines and self.http.get("/is_sleeping").json() == {"is_sleeping": False}:
            self.http.post("/pause", params={"mode": "wait", "clear_cache": False})
            self.post("/resume")

    def metrics(self):
        """Each value, summed over engines, by its name and other labels."""
        values = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                labels = (v for k, v in sample.labels.items() if k not in ("engine", "model_name"))
                key = ":".join((sample.name, *labels))
                values[key] = values.get(key, 0) + sample.value
        return values

    def reused(self):
        metrics = self.metrics()
        names = (
            name.split(":") for name in metrics if name.startswith("pendra_kv_reused_tokens_t")
        )
        return {tier: metrics[f"{name}:{tier}"] for name, tier in names}

    def check_token_sum(self):
        """Each prompt token that vLLM has counted has one tier or one reason."""

        def surplus():
            ours = ("pendra_kv_reused_tokens_total:", "pendra_kv_missed_tokens_total:")
            metrics = self.metrics()
            counted = sum(count for name, count in metrics.items() if name.startswith(ours))
            return counted - metrics["vllm:prompt_tokens_total"]

        with contextlib.suppress(AssertionError):
            eventually(lambda: not surplus(), 3)
        assert surplus() == 0

    def complete_from(self, tokens, **fields):
        """The answer, and the tokens that each tier gave to it."""
        before, answer, after = self.reused(), self.complete(tokens, **fields), self.reused()
        return answer, {tier: after[tier] - n for tier, n in before.items() if after[tier] > n}
