"""On a vLLM with every patch, the hooks do the work of the wraps that they replace."""

import shutil
import subprocess
from collections import Counter
from importlib import metadata

import pytest

from ..support.models import model
from ..support.patches import PATCHES, apply_patches
from ..support.server import Server, prompt
from .test_events import PRIVATE, Subscriber

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("patched", [False, True], ids=["stock", "patched"])
def test_the_wraps_step_aside_and_nothing_else_changes(host, tmp_path, patched):
    env = {"VLLM_LOGGING_LEVEL": "DEBUG", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    if patched:
        subprocess.run(
            ["cp", "-rs", metadata.distribution("vllm").locate_file("vllm"), tmp_path], check=True
        )
        apply_patches(PATCHES, tmp_path)
        env["PYTHONPATH"] = ":".join([str(tmp_path), *filter(None, [host.env.get("PYTHONPATH")])])
    subscriber, tokens, adapter = Subscriber(), prompt("patched"), tmp_path / "adapter"
    flags = ("--enable-lora", *subscriber.flags)
    with Server(host, model("llama"), *flags, env=env, plain=True) as server:
        server.complete(prompt("beams", 100), **PRIVATE)
        beams = {"model": "model", "prompt": tokens, "use_beam_search": True, "max_tokens": 2}
        server.post("/v1/completions", beams | PRIVATE | {"prompt": prompt("beams")})
        assert host.settle() and not host.files()
        junk = {"model": "model", "prompt": "Hi", "kv_transfer_params": "x"}
        assert server.http.post("/v1/completions", json=junk).status_code == 400

        cold = server.complete(tokens)
        subscriber.hears(ram=32, disk=32)
        assert subscriber.tokens("GPU") == Counter(tokens[:1024])
        server.post("/sleep", params={"level": 1})
        server.post("/wake_up")
        for tier in ("ram", "disk"):
            answer, tiers = server.complete_from(tokens)
            assert (tiers, answer.agrees_with(cold)) == ({tier: 1024}, True)
            host.restart_keeper()
            server.reset_pool()
        for path in host.files():
            path.unlink()
        assert server.complete(tokens).agrees_with(cold)
        by_source = {k: v for k, v in server.metrics().items() if "cached_by_source_total" in k}
        assert [v for k, v in by_source.items() if k.endswith(("host", "disk"))] == [1024, 1024]

        for name in ("lora1", "lora2"):
            shutil.copytree(model(name), adapter, dirs_exist_ok=True)
            server.post("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(adapter)})
            assert [server.complete(tokens, model="a").reused for _ in "ab"] == [0, 1024]
            server.post("/v1/unload_lora_adapter", {"lora_name": "a"})
        server.post("/collective_rpc", {"method": "reload_weights"})
        assert server.complete(tokens).reused == 1024, "they are the same weights"
        assert ("Pendra wraps add_lora" in server.log()) != patched
    subscriber.closing.set()
