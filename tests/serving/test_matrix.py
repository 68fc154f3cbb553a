"""Each model family and way of running: a RAM hit, a disk hit, a failed load, the cold answer."""

import base64
import io
import random
from dataclasses import dataclass, field
from functools import partial

import pytest
from PIL import Image

from ..support.host import eventually
from ..support.models import MODELS, model
from ..support.server import Answer, Server, prompt

TOKENS = prompt("matrix")
GPU_RUNNER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
OWN_PROCESSES = {"VLLM_ENABLE_V1_MULTIPROCESSING": None}
NGRAM = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}'
ADAPTERS = f"--enable-lora --max-loras 2 --lora-modules one={MODELS}/lora1 two={MODELS}/lora2"


def ask_text(server, tokens=TOKENS, **fields):
    return server.complete(tokens, **fields)


def ask_about_picture(server, seed=0, uuid=None, **fields):
    picture = io.BytesIO()
    Image.frombytes("RGB", (112, 112), random.Random(seed).randbytes(37632)).save(picture, "PNG")
    url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    content = [
        {"type": "text", "text": "Before the picture. " * 20},
        {"type": "image_url", "image_url": {"url": url}} | ({"uuid": uuid} if uuid else {}),
        {"type": "text", "text": "After the picture. " * 220},
    ]
    body = {"model": "model", "messages": [{"role": "user", "content": content}], "max_tokens": 4}
    body |= {"temperature": 0, "logprobs": True, "return_token_ids": True, "ignore_eos": True}
    reply = server.post("/v1/chat/completions", body | fields).json()
    choice, details = reply["choices"][0], reply["usage"]["prompt_tokens_details"] or {}
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    return Answer(choice["token_ids"], logprobs, details.get("cached_tokens") or 0)


@dataclass
class Row:
    model: str = "llama"
    flags: str = ""
    env: dict = field(default_factory=dict)
    plain: bool = False
    engines: int = 1
    ask: object = ask_text
    quick: bool = False

    def serve(self, host, *more):
        flags = self.flags.replace(": ", ":").replace(", ", ",").split()
        options = {"env": self.env, "plain": self.plain, "engines": self.engines}
        return Server(host, model(self.model), *flags, *more, **options)


ROWS = {
    "sliding window": Row("gemma3", quick=True),
    "mamba2 hybrid": Row("granite"),
    "convolution hybrid": Row("lfm2", quick=True),
    "lora": Row(flags=ADAPTERS, ask=partial(ask_text, model="two"), quick=True),
    "multimodal": Row("llava", "--skip-mm-profiling", plain=True, ask=ask_about_picture),
    "tensor parallel": Row(flags="-tp 2", env=OWN_PROCESSES, quick=True),
    "pipeline parallel": Row(flags="-pp 2", env=OWN_PROCESSES),
    "data parallel, two api servers": Row(
        flags="-dp 2 --api-server-count 2",
        env=OWN_PROCESSES | {"VLLM_CPU_SIM_MULTI_NUMA": "0"},
        plain=True,
        engines=2,
    ),
    "async scheduling": Row(flags="--async-scheduling"),
    "sync scheduling": Row(flags="--no-async-scheduling"),
    "no prefix caching": Row(flags="--no-enable-prefix-caching"),
    "worker in its own process": Row(env=OWN_PROCESSES),
    "gpu model runner": Row(env=GPU_RUNNER, plain=True),
    # Past the first token, two cold runs of this set-up can differ, with no connector too.
    "speculative hybrid": Row(
        "granite",
        f"--speculative-config {NGRAM}",
        GPU_RUNNER,
        plain=True,
        ask=partial(ask_text, max_tokens=1),
    ),
    "speculative decoding": Row(flags=f"--speculative-config {NGRAM}", env=GPU_RUNNER, plain=True),
}


def from_tier(server, ask, tier):
    before = server.reused()[tier]
    answer = ask(server)
    assert answer.reused >= 1000
    eventually(lambda: server.reused()[tier] == before + answer.reused, 5, f"a {tier} hit")
    return answer


@pytest.mark.parametrize(
    "row",
    [pytest.param(r, id=n, marks=() if r.quick else pytest.mark.slow) for n, r in ROWS.items()],
)
def test_row(host, row):
    with row.serve(host) as server:
        cold = row.ask(server)
        assert cold.reused == 0
        host.settle()
        server.reset_pool()
        assert from_tier(server, row.ask, "ram").agrees_with(cold)
        if row.ask is not ask_about_picture:  # A repeat alone can hide an error.
            longer = TOKENS + prompt("more", 50)
            server.reset_pool()
            answer = from_tier(server, partial(row.ask, tokens=longer), "ram")
            assert answer.agrees_with(row.ask(server, longer, cache_salt="pendra-private"))
        host.settle()
    host.stop_keeper()

    with row.serve(host) as server:
        assert from_tier(server, row.ask, "disk").agrees_with(cold)
        host.restart_keeper()
        server.reset_pool()
        for path in host.files():  # With several ranks, only the last one's shard.
            with path.open("r+b") as file:
                file.seek(-4096, 2)
                file.write(b"\xff" * 4096)
        counted = {k: v for k, v in server.metrics().items() if "cached_by_source_total" in k}
        answer = row.ask(server)
        assert (answer.reused, answer.agrees_with(cold)) == (0, True)
        eventually(lambda: server.metrics()["pendra_kv_load_failures_total"] == 1, 5)
        assert counted.items() <= server.metrics().items(), "vLLM's counter leaves it out too"
        host.settle()
        server.reset_pool()
        assert from_tier(server, row.ask, "ram").agrees_with(cold)
        server.check_token_sum()

        # With RAM full, a private prompt gets there only from the pool, with no request.
        for number in range(4):
            row.ask(server, cache_salt=f"filling {number}")
        host.run("config", "set", "ram", f"{host.settle().tiers['ram'].held_bytes}B", "--yes")
        spilt = partial(row.ask, cache_salt="pendra-private")
        assert spilt(server).reused == 0
        server.finish_stores()
        server.reset_pool()
        assert from_tier(server, spilt, "ram").agrees_with(cold)


@pytest.mark.slow
def test_two_adapters_share_nothing(host):
    with ROWS["lora"].serve(host) as server:
        cold = {name: ask_text(server, model=name) for name in ("one", "two", "model")}
        assert [answer.reused for answer in cold.values()] == [0, 0, 0]
        server.reset_pool()
        for name, answer in cold.items():
            assert from_tier(server, partial(ask_text, model=name), "ram").agrees_with(answer)


@pytest.mark.slow
def test_pictures_are_told_apart_even_under_one_uuid(host):
    with ROWS["multimodal"].serve(host) as server:
        part = {"type": "image_embeds", "image_embeds": "AAAA"}
        body = {"model": "model", "messages": [{"role": "user", "content": [part]}]}
        assert "--enable-mm-embeds" in server.http.post("/v1/chat/completions", json=body).text
        first = ask_about_picture(server, seed=1)
        server.reset_pool()
        second = ask_about_picture(server, seed=2)
        assert 0 < second.reused <= 96, "only the text before the picture"
        assert not second.agrees_with(first)
        assert ask_about_picture(server, seed=1, uuid="avatar").agrees_with(first)
        host.settle()
    with ROWS["multimodal"].serve(host) as server:
        assert ask_about_picture(server, seed=2, uuid="avatar").agrees_with(second)
        server.reset_pool()
        assert from_tier(server, partial(ask_about_picture, seed=1), "ram").agrees_with(first)


@pytest.mark.slow
def test_a_model_whose_prefixes_cannot_be_reused_is_left_alone(host):
    pooling = ["--runner", "pooling", "--convert", "embed"]
    pooling += ["--pooler-config", '{"pooling_type": "MEAN"}']
    for flags in ([], ["--no-enable-prefix-caching"]):
        with Server(host, model("llama"), *pooling, *flags, engines=0) as server:
            for _ in range(2):
                server.post("/v1/embeddings", {"model": "model", "input": TOKENS})
            assert "vLLM reuses no prefixes for this model" in server.log()
