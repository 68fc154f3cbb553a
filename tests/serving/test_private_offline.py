"""Markers hold without an HTTP server: in `LLM`'s calls, and in `vllm run-batch`'s lines."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from ..support.host import eventually, is_running
from ..support.models import ROOT, model
from ..support.server import FLAGS, PENDRA, RIG_ENV, _preloaded, prompt

CALLS = """
import itertools, json, sys
from vllm import LLM, SamplingParams
from vllm.sampling_params import BeamSearchParams
from pendra_vllm.admin.control import fetch_status
from pendra_vllm.ipc.home import Home
from tests.support.host import eventually

llm = LLM(
    sys.argv[1], dtype="float32", enforce_eager=True, block_size=32, max_model_len=512,
    kv_cache_memory_bytes=2**25,
    kv_transfer_config={"kv_connector": "pendra", "kv_role": "kv_both"},
)
engine, short, numbers = llm.llm_engine, SamplingParams(max_tokens=2), itertools.count()

def say(words, fields={}):
    return [{"role": "user", "content": words} | fields]

def add(prompt, **options):
    engine.add_request(str(next(numbers)), prompt, short, **options)

calls = {
    "prompt": lambda w, m: llm.generate({"prompt": w} | m, short),
    "extra_args": lambda w, m: llm.generate(w, SamplingParams(max_tokens=2, extra_args=m)),
    "tokenization": lambda w, m: llm.generate(w, short, tokenization_kwargs=m),
    "processor": lambda w, m: llm.generate(w, short, mm_processor_kwargs=m),
    "enqueue": lambda w, m: llm.enqueue([{"prompt": w, "extra_body": json.dumps(m)}], short),
    "message": lambda w, m: llm.chat(say(w, m), short),
    "template": lambda w, m: llm.chat(say(w), short, chat_template_kwargs=m),
    "enqueue_chat": lambda w, m: llm.enqueue_chat([say(w, m)], short),
    "beams": lambda w, m: llm.beam_search([{"prompt": w} | m], BeamSearchParams(2, 2)),
    "add_request": lambda w, m: add({"prompt": w} | m),
    "rendered": lambda w, m: add(llm.renderer.render_cmpl([{"prompt": w} | m])[0]),
    "beside a marked one": lambda w, m: llm.generate(
        [{"prompt": "So " + w, "pendra_private": True}, {"prompt": w} | m], short
    ),
}

def on_disk():
    llm.wait_for_completion()
    llm.sleep(0)  # It waits for the stores in flight.
    llm.wake_up()
    status = eventually(lambda: not (s := fetch_status(Home.from_environ())).pending_writes and s)
    return status.tiers["disk"].held_bytes

saved = {}
for name, call in calls.items():
    for value in (True, False):
        call(f"{next(numbers)}" + " red" * 35, {"pendra_private": value})
        saved[f"{name}: {value}"] = on_disk() - sum(saved.values())
print("saved", json.dumps(saved))
"""
BLOCK = 32 * 4096


def run(host, *command):
    done = subprocess.run(
        list(map(str, command)), cwd=ROOT, env=host.env | RIG_ENV, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def run_preloaded(host, *command):
    log = host.folder / "command.log"
    order = {"argv": list(map(str, command)), "env": host.env | RIG_ENV, "log": str(log)}
    print(json.dumps(order), file=_preloaded().stdin, flush=True)
    process = psutil.Process(int(_preloaded().stdout.readline()))
    try:
        eventually(lambda: not is_running(process), 600, "the command's end")
    finally:
        print(log.read_text()[-3000:])
        if is_running(process):
            os.killpg(process.pid, signal.SIGKILL)


def test_a_marker_holds_anywhere_in_an_offline_call(host):
    output = run(host, sys.executable, "-c", CALLS, model("llama"))
    saved = json.loads(output.split("\nsaved ")[1].splitlines()[0])
    blocks = {name: size // BLOCK for name, size in saved.items()}
    assert {size for name, size in saved.items() if name.endswith("True")} == {0}, saved
    assert min(n for name, n in blocks.items() if name.endswith("False")) >= 1, blocks
    assert blocks["beside a marked one: False"] == blocks["prompt: False"] == 1


@pytest.mark.parametrize("as_module", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_run_batch_saves_unmarked_lines_and_no_others(host, tmp_path, as_module):
    def line(number, blocks, inside, outside):
        body = {"model": "model", "prompt": prompt(number, blocks * 32 + 5), "max_tokens": 2}
        request = {"custom_id": str(number), "method": "POST", "url": "/v1/completions"}
        return json.dumps(request | {"body": body | inside} | outside)

    marker = {"pendra_private": True}
    lines = [
        line(0, 8, {"kv_transfer_params": marker}, {}),
        line(1, 1, {}, {}),
        line(2, 8, {"extra_body": json.dumps(marker)}, {}),
        line(3, 8, {}, marker),
        line(4, 2, {"pendra_private": False}, {}),
        line(5, 8, {"prompt_cache_retention": "in_memory", "n": 2}, {}),
        line(6, 8, marker, {})[:-2] + ', "pendra_private": false}}',
    ]
    requests, answers = tmp_path / "requests.jsonl", tmp_path / "answers.jsonl"
    requests.write_text("\n".join(lines))
    flags = [flag for flag in FLAGS if flag != "--enable-prompt-tokens-details"]
    flags = ["-i", requests, "-o", answers, "--model", model("llama"), *flags, *PENDRA]
    if as_module:
        run(host, sys.executable, "-m", "vllm.entrypoints.launchers.run_batch", *flags)
    else:
        run_preloaded(host, "vllm", "run-batch", *flags)
    statuses = [json.loads(a)["response"]["status_code"] for a in answers.read_text().splitlines()]
    assert statuses == [200] * len(lines)
    host.stop_keeper()
    assert sum(size for size, _ in host.files().values()) // BLOCK == 3
