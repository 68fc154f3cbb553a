"""The router example, with two real workers and the OpenAI client."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from openai import OpenAI

from ..conftest import scratch_host
from ..serving.test_private_routes import MARKERS, ROUTES
from ..support.host import BIN, eventually
from ..support.models import ROOT, model
from ..support.server import Server, free_port

pytestmark = pytest.mark.skipif(
    not (
        shutil.which("nginx", path=f"{os.defpath}:/usr/sbin")
        and Path("/usr/lib/nginx/modules/ngx_http_js_module.so").exists()
    ),
    reason="needs nginx with its JavaScript module",
)
SECRET = "zebra"


def words(seed, count):
    return " ".join(random.Random(str(seed)).choices("red blue cat dog tree sun".split(), k=count))


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(scratch_host(tmp_path_factory.mktemp("w"))) for _ in "ab"]
        start = lambda host: Server(host, model("qwen3"), "--enable-scale-out")  # noqa: E731
        with ThreadPoolExecutor() as threads:
            workers = list(threads.map(start, hosts))
        yield workers


@pytest.fixture(scope="module")
def router(workers, tmp_path_factory):
    log, address = tmp_path_factory.mktemp("router") / "log", f"127.0.0.1:{free_port()}"
    env = {"LISTEN": address, "ROUTER_PORT": str(free_port()), "METRICS_PORT": str(free_port())}
    env["PATH"] = f"{BIN}:{os.environ['PATH']}"
    command = [ROOT / "examples/router/run.sh", *(worker.url for worker in workers)]
    with (
        log.open("wb") as out,
        subprocess.Popen(command, env=env, stdout=out, stderr=out, start_new_session=True) as run,
        httpx.Client(base_url=f"http://{address}", timeout=300, trust_env=False) as http,
    ):

        def is_up():
            assert run.poll() is None, log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return http.get("/v1/models").is_success

        try:
            eventually(is_up, 90)
            http.log = log
            yield http
        finally:
            os.killpg(run.pid, signal.SIGTERM)


def opening(seed, shape):
    system, first = words("system", 200), words(seed, 70)
    user = {"role": "user", "content": first}
    return [
        [{"role": "system", "content": system}, user],
        [{"role": "user", "content": f"{system} {first}"}],
        [
            {"role": "system", "content": system},
            user | {"content": [{"type": "text", "text": first}]},
        ],
        [{"role": "system", "content": system}, {"role": "assistant", "content": "Hi!"}, user],
        [{"role": "system", "content": f"{system} {first}"}, {"role": "user", "content": "Hi"}],
    ][shape]


class Chats:
    def __init__(self, router, seed):
        self._client = OpenAI(base_url=f"{router.base_url}/v1", api_key="none", max_retries=0)
        self._chats = [opening((seed, number), number % 5) for number in range(20)]
        self._lengths = [0] * 20
        self._random = random.Random(seed)

    def _turn(self, number):
        chat = self._chats[number]
        reply = self._client.chat.completions.create(model="model", messages=chat, max_tokens=2)
        chat += [{"role": "assistant", "content": "Yes."}]
        chat += [{"role": "user", "content": words((id(self), number, len(chat)), 40)}]
        before, self._lengths[number] = self._lengths[number], reply.usage.prompt_tokens
        return reply.usage.prompt_tokens_details.cached_tokens >= before // 32 * 32

    def round(self, in_flight):
        """How many found their last prompt cached."""
        with ThreadPoolExecutor(in_flight) as threads:
            return sum(threads.map(self._turn, self._random.sample(range(20), 20)))


def served(workers):
    return [worker.metrics()["pendra_kv_lookups_total:gpu"] for worker in workers]


@pytest.mark.parametrize("in_flight", [1, pytest.param(4, marks=pytest.mark.slow), 20])
def test_follow_ups_reach_their_warm_worker_and_both_get_work(router, workers, in_flight):
    chats, before = Chats(router, in_flight), served(workers)
    chats.round(in_flight)
    warm = sum(chats.round(in_flight) for _ in range(3))
    split = [now - then for now, then in zip(served(workers), before, strict=True)]
    print(f"{in_flight} in flight: {warm} of 60 warm, split {split}")
    assert warm >= 57
    assert sum(split) == 80 and min(split) >= 24


def test_a_responses_chat_that_begins_as_a_string_stays_on_its_worker(router):
    def ask(turns):
        body = {"model": "model", "input": turns, "max_output_tokens": 2}
        return router.post("/v1/responses", json=body).json()["usage"]["input_tokens_details"]

    for number in range(4):
        ask(first := words(("responses", number), 100))
        roles = {"user": first, "assistant": "Yes."}
        turns = [{"role": role, "content": text} for role, text in roles.items()]
        assert ask([*turns, {"role": "user", "content": "Why?"}])["cached_tokens"] >= 96


def test_a_private_request_reaches_no_disk_and_no_log_on_any_route(router, workers):
    def files():
        return [worker.host.settle() and worker.host.files() for worker in workers]

    def text(*seed):
        return f"{SECRET} {words(seed, 80)}"

    others = {
        "embeddings": ("/v1/embeddings", lambda w: {"input": w}),
        "rerank": ("/v1/rerank", lambda w: {"query": w, "documents": [w]}),
        "its own generate": ("/generate", lambda w: {"text": w, "prompt": w}),
        "malformed": ("/v1/chat/completions", lambda w: {"messages": w, "max_tokens": w}),
    }
    before, answered = files(), set()
    for route, (path, body) in (ROUTES | others).items():
        for name in ("params", "salt", "top level", "xargs"):
            request = {"model": "model"} | body(text(route, name)) | MARKERS[name]
            if router.post(path, json=request).is_success:
                answered.add(route)
        assert files() == before, route
    assert answered >= {"chat", "chat, streamed", "completion", "responses", "messages", "batch"}
    example = [sys.executable, ROOT / "examples/private_chat.py", f"{router.base_url}/v1"]
    lines = f"{text('example')}\nAnd then?\n"
    chat = subprocess.run(example, input=lines, capture_output=True, text=True, check=True)
    assert int(chat.stderr.splitlines()[-1].strip("[").split()[0]) >= 64
    assert files() == before
    assert SECRET not in router.log.read_text()
    router.post("/v1/completions", json={"model": "model", "prompt": words("public", 80)})
    assert files() != before


def test_stopping_a_worker_loses_only_its_own_cache(router, workers):
    chats, before = Chats(router, "stop"), served(workers)
    chats.round(4)
    kept = served(workers)[0] - before[0]
    workers[1].stop()
    assert 0 < chats.round(1) == kept < 20  # One request alone has to find out.
    assert chats.round(4) == 20
