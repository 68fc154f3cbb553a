"""Prompts that differ in what vLLM's block hash lacks share nothing, in any tier or run."""

import base64
import io
import json
import subprocess
import sys

import pytest
from PIL import Image

from ..support.models import ROOT, model
from ..support.server import RIG_ENV, Answer
from .test_matrix import GPU_RUNNER, ROWS

# Only an offline caller can choose the mask.
ENGINE = """
import json, sys, torch
from vllm import LLM, SamplingParams
from pendra_vllm.admin.control import fetch_status
from tests.support.host import eventually
from tests.support.server import prompt

llm = LLM(
    sys.argv[1], dtype="float32", enforce_eager=True, block_size=32, max_model_len=512,
    kv_cache_memory_bytes=2**25, enable_prompt_embeds=True,
    kv_transfer_config={"kv_connector": "pendra", "kv_role": "kv_both"},
)
session = llm.llm_engine.engine_core.engine_core.scheduler.connector.side.session
eventually(lambda: session.client.connection, 60)  # Until then it serves uncached.
width = llm.model_config.get_hidden_size()
rows = torch.randn(100, width, generator=torch.Generator().manual_seed(0))
tokens = [0 if at in (5, 6) else token for at, token in enumerate(prompt("mask", 100))]
answers = []
for order in json.loads(sys.argv[2]):
    if order == "reset":
        while not llm.reset_prefix_cache():
            llm.llm_engine.step()
        eventually(lambda: fetch_status(session.home).tiers["disk"].held_bytes)
        continue
    length, embedded = order
    mask = [at not in embedded for at in range(length)]
    asked = {"prompt_token_ids": tokens[:length], "prompt_embeds": rows[:length]}
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True)
    (done,) = llm.generate(asked | {"prompt_is_token_ids": mask}, params, use_tqdm=False)
    out = done.outputs[0]
    logprobs = [step[token].logprob for token, step in zip(out.token_ids, out.logprobs)]
    answers.append([list(out.token_ids), logprobs, done.num_cached_tokens])
print("answers:", json.dumps(answers))
"""


def run_engine(host, *orders):
    command = [sys.executable, "-c", ENGINE, model("llama"), json.dumps(orders)]
    env = host.env | RIG_ENV | GPU_RUNNER  # The other runner takes no embeddings.
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    line = done.stdout.partition("answers:")[2].splitlines()[0]
    return [Answer(*answer) for answer in json.loads(line)]


# A length, and the places that take a row in place of their token.
A, B, C = (70, []), (70, [5]), (70, [6])


def test_prompts_that_differ_only_in_their_mask_share_nothing(host):
    next_turn = (100, [5, 80])
    answers = run_engine(host, A, B, A, "reset", C, B, next_turn)
    assert [answer.reused for answer in answers] == [0, 0, 64, 0, 64, 64]
    assert not answers[1].agrees_with(answers[0])
    assert answers[2].agrees_with(answers[0]) and answers[4].agrees_with(answers[1])


@pytest.mark.slow
def test_masks_are_told_apart_after_a_restart(host):
    (first,) = run_engine(host, A, "reset")
    host.settle()
    host.stop_keeper()
    other, same = run_engine(host, B, A)
    assert (other.reused, same.reused) == (0, 64)
    assert same.agrees_with(first) and not other.agrees_with(first)


def rendered(server, colour):
    Image.new("RGB", (112, 112), colour).save(picture := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "So? " * 99},
    ]
    body = {"model": "model", "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    body = server.post("/v1/chat/completions/render", body).json()
    body["features"]["mm_hashes"] = {"image": ["avatar"]}
    return body


@pytest.mark.slow
def test_ready_processed_pictures_are_told_apart_under_one_hash(host):
    def reused(server, colour):
        before = sum(server.reused().values())
        server.post("/inference/v1/generate", rendered(server, colour))
        return sum(server.reused().values()) - before

    with ROWS["multimodal"].serve(host, "--enable-scale-out") as server:
        assert reused(server, "red") == 0
        assert reused(server, "green") <= 32, "only the text before the picture"
        host.settle()
    with ROWS["multimodal"].serve(host, "--enable-scale-out") as server:
        assert reused(server, "blue") <= 32
        assert reused(server, "red") > 190
