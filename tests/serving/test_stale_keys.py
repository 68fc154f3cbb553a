"""What changes a block's bytes must miss. What doesn't must hit."""

import os
import shutil

import pytest

from ..support.models import model
from ..support.server import Server, prompt

TOKENS = prompt("stale")


def reused_by(host, folder, *flags):
    with Server(host, folder, *flags) as server:
        answer = server.complete(TOKENS)
        host.settle()
        return answer.reused


def flip_a_byte(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size - 4000)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    after = path.stat()
    assert (after.st_size, after.st_mtime_ns) == (before.st_size, before.st_mtime_ns)


def test_weights_rope_and_dtype_each_change_the_namespace(host, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "llama")
    assert reused_by(host, folder) == 0

    rope = '{"rope_parameters": {"rope_theta": 20000.0, "rope_type": "default"}}'
    assert reused_by(host, folder, "--hf-overrides", rope) == 0
    assert reused_by(host, folder, "--dtype", "bfloat16") == 0
    flip_a_byte(folder / "model.safetensors")
    assert reused_by(host, folder) == 0

    # The same content elsewhere, under another name, port, pool and length, from the disk.
    host.stop_keeper()
    flags = "--kv-cache-memory-bytes 100000000 --max-model-len 2048 --max-num-seqs 8".split()
    assert reused_by(host, model("llama"), *flags, "--served-model-name", "model", "alias") == 1024


@pytest.mark.slow
def test_weights_that_cannot_be_identified_never_hit_again(host):
    with Server(host, model("llama"), "--load-format", "dummy") as server:
        server.complete(TOKENS)
        server.reset_pool()
        assert server.complete_from(TOKENS)[1] == {"ram": 1024}
        assert "the weights can't be identified" in server.log()
    assert reused_by(host, model("llama"), "--load-format", "dummy") == 0
    assert not host.files()


@pytest.mark.slow
def test_an_adapters_content_is_part_of_its_keys(host, tmp_path):
    folder = tmp_path / "adapter"
    flags = ["--enable-lora", "--max-loras", "2", "--lora-modules", f"tuned={folder}"]
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}

    def put(name):
        shutil.copytree(model(name), folder, dirs_exist_ok=True)

    def ask(server, **fields):
        return server.complete(TOKENS, model="tuned", **fields)

    put("lora1")
    with Server(host, model("llama"), *flags, env=env) as server:
        first = ask(server)
        assert server.complete(TOKENS).reused == 0, "the base model shares nothing with it"
        host.settle()
    host.stop_keeper()

    put("lora2")
    with Server(host, model("llama"), *flags, env=env) as server:
        second = ask(server)
        assert second.reused == 0
        assert not second.agrees_with(first)

        # The old content returns under the same name and path, while the pool holds the new.
        adapter = {"lora_name": "tuned", "lora_path": str(folder)}
        server.post("/v1/unload_lora_adapter", {"lora_name": "tuned"})
        put("lora1")
        server.post("/v1/load_lora_adapter", adapter)
        answer, tiers = server.complete_from(TOKENS, model="tuned")
        assert tiers == {"disk": 1024}
        assert answer.agrees_with(first)

        put("lora2")
        assert ask(server).reused == 0, "changed under a running engine, it could be either"
        server.post("/v1/load_lora_adapter", adapter | {"load_inplace": True})
        server.reset_pool()
        answer, tiers = server.complete_from(TOKENS, model="tuned")
        assert tiers == {"ram": 1024}
        assert answer.agrees_with(second)


@pytest.mark.slow
def test_another_parallel_layout_or_block_size_misses(host):
    assert reused_by(host, model("llama")) == 0
    assert reused_by(host, model("llama"), "--block-size", "64") == 0
    with Server(
        host, model("llama"), "-tp", "2", env={"VLLM_ENABLE_V1_MULTIPROCESSING": None}
    ) as s:
        assert s.complete(TOKENS).reused == 0
    assert reused_by(host, model("llama")) == 1024


@pytest.mark.slow
def test_block_hashes_that_change_at_each_start_are_named_and_not_saved(host):
    flags = ("--prefix-caching-hash-algo", "xxhash")
    with Server(host, model("llama"), *flags, env={"PYTHONHASHSEED": None}) as server:
        server.complete(TOKENS)
        server.reset_pool()
        assert server.complete_from(TOKENS)[1] == {"ram": 1024}
        assert "differ at each start unless PYTHONHASHSEED is set" in server.log()
    host.shut_down()
    assert not host.files()
