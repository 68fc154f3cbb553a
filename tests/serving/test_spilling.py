"""RAM no larger than the pool, on real servers: the two hold their sum, and read ahead."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from pendra_vllm.rules.units import MIB

from ..support.host import eventually
from ..support.models import model
from ..support.server import Server, prompt
from .test_private_offline import run

LENGTH, HIT = 514, 512  # Of `wide`, 32 MiB.
PROMPTS = [prompt(("twenty", number), LENGTH) for number in range(20)]


def test_twenty_prompts_fit_in_the_pool_and_ram_together_and_the_newest_outlive_the_engine(host):
    host.run("config", "set", "mode", "memory", "--yes")
    host.run("config", "set", "ram", "384MiB")
    order = list(range(20))
    with Server(host, model("wide")) as server:
        cold = [server.complete(tokens) for tokens in PROMPTS]
        for seed in range(2):
            random.Random(seed).shuffle(order)
            answers = {number: server.complete(PROMPTS[number]) for number in order}
            assert [answer.reused for answer in answers.values()] == [HIT] * 20
            assert all(answer.agrees_with(cold[number]) for number, answer in answers.items())
        newest = prompt("only in the pool", LENGTH)
        newest_cold = server.complete(newest)
    assert "force killing" not in server.log()
    with Server(host, model("wide")) as server:
        for tokens, expected in (
            (newest, newest_cold),
            *((PROMPTS[n], cold[n]) for n in order[-8:]),
        ):
            answer, tiers = server.complete_from(tokens)
            assert (tiers, answer.agrees_with(expected)) == ({"ram": HIT}, True)
        before_sleep = server.complete(sleeper := prompt("before a sleep", LENGTH))
        server.post("/sleep", params={"level": 1})
        server.post("/wake_up")
        answer, tiers = server.complete_from(sleeper)
        assert (tiers, answer.agrees_with(before_sleep)) == ({"ram": HIT}, True)
    assert not host.files()


def test_a_system_prompt_in_steady_use_stays_on_disk_and_is_read_ahead(host):
    def held():
        return host.status().tiers["ram"].held_bytes

    host.run("config", "set", "ram", "96MiB")
    host.run("config", "set", "ttl", "3s", "--yes")
    system, others = prompt("system", HIT), [prompt(("other", n), LENGTH) for n in range(3)]
    with Server(host, model("wide")) as server:
        for tokens in others:  # RAM is full from here on.
            server.complete(tokens)
        began = time.monotonic()
        while time.monotonic() - began < 7 or not host.status().tiers["disk"].held_bytes:
            server.complete(others[0])
            server.complete(system + prompt(time.monotonic(), 5), max_tokens=1)
        host.run("config", "set", "ttl", "1h")
        server.complete(others[0])  # Its files may have expired just before.
        cold = server.complete(question := system + prompt("question", 5))
        assert host.settle().evictions["disk"]["expired"] >= 2 * HIT // 32
    host.stop_keeper()

    small_pool = "--num-gpu-blocks-override", "32", "--max-model-len", "960"
    with Server(host, model("wide"), *small_pool) as server:
        eventually(lambda: held() == 32 * MIB, what="reading the last used prompt ahead")
        private = {"kv_transfer_params": {"pendra_private": True}}
        assert server.complete([*system[:100], 7], **private).reused == 0
        server.reset_pool()
        answer, tiers = server.complete_from(question)
        assert (tiers, answer.agrees_with(cold)) == ({"ram": 96, "disk": HIT - 96}, True)

        # One that finds no room in the pool is read while it waits.
        host.run("config", "set", "ram", "off")
        eventually(lambda: not held())
        host.run("config", "set", "ram", "256MiB")
        with ThreadPoolExecutor() as threads:
            ahead = threads.submit(server.complete, prompt("ahead", 600), max_tokens=300)
            eventually(lambda: server.metrics()["vllm:num_requests_running"])
            waiting = threads.submit(server.complete_from, others[0])
            eventually(lambda: held() >= (600 // 32 * 2 + 32) * MIB)
            has_no_blocks_yet = "vllm:num_requests_kv_fetch_by_stage:waiting_to_start"
            eventually(lambda: server.metrics()[has_no_blocks_yet])
            assert not ahead.done()
            assert waiting.result()[1] == {"disk": HIT}


OFFLINE = """
import contextlib, sys
from unittest.mock import patch
from vllm import LLM, SamplingParams
from tests.support.server import prompt

def start():
    return LLM(
        sys.argv[1], dtype="float32", enforce_eager=True, block_size=32, max_model_len=512,
        kv_cache_memory_bytes=2**25,
        kv_transfer_config={"kv_connector": "pendra", "kv_role": "kv_both"},
    )

def reused(llm, seed):
    request = {"prompt_token_ids": prompt(seed, 300)}
    return llm.generate(request, SamplingParams(max_tokens=2))[0].num_cached_tokens

llm = start()
print("reused", [reused(llm, seed) for seed in sys.argv[2].split()])
if sys.argv[3:]:
    executor = llm.llm_engine.engine_core.engine_core.model_executor
    with contextlib.suppress(KeyboardInterrupt):
        with patch.object(executor, "execute_model", side_effect=KeyboardInterrupt):
            reused(llm, sys.argv[3])
"""


def test_a_script_saves_its_pool_at_exit_but_never_a_step_that_was_interrupted(host):
    host.run("config", "set", "mode", "memory", "--yes")
    host.run("config", "set", "ram", "4MiB")  # Three prompts.
    script = host, sys.executable, "-c", OFFLINE, model("llama")
    assert "Traceback" not in run(*script, "a b c d e")
    assert "reused [288]" in run(*script, "e", "interrupted")
    assert "reused [0]" in run(*script, "interrupted")
