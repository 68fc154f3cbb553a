"""Private KV fills the pool and the slots. None of it may reach a file with a public prompt."""

import os

import numpy as np
import pytest

from pendra_vllm.rules.keys import salt_digest
from pendra_vllm.rules.units import MIB
from pendra_vllm.tiers.disk.folder import runs_in
from pendra_vllm.tiers.keyring import read_key

from ..support.host import eventually
from ..support.models import model
from ..support.server import Server, prompt


def traces(data):
    """Every aligned 8 bytes that look like two real numbers, not zeros or a constant."""
    halves = np.frombuffer(data, np.uint32)[: len(data) // 8 * 2].reshape(-1, 2)
    telling = ((halves & 0xFFF) != 0).all(axis=1) & (halves[:, 0] != halves[:, 1])
    return np.unique(halves[telling].copy().view(np.uint64))


def slots_of(keeper):
    folder = f"/proc/{keeper.pid}/fd"
    paths = [f"{folder}/{name}" for name in os.listdir(folder)]
    segments = {os.stat(p).st_ino: p for p in paths if "memfd:" in os.path.realpath(p)}
    with_content = []
    for path in segments.values():
        with open(path, "rb") as segment:
            with_content.append(segment.read())
    return b"".join(with_content)


def test_with_a_key_the_disk_hits_and_no_file_holds_kv_hashes_or_names(host):
    (key := host.folder / "key").write_text(os.urandom(32).hex())
    host.home.write_setting("key_file", str(key))
    host.home.write_setting("ram", "64MiB")
    with Server(host, model("llama")) as server:
        cold = server.complete(tokens := prompt("canary"), cache_salt="acme")
        host.settle()
        canary = traces(slots_of(host.keeper()))
        host.restart_keeper()
        server.reset_pool()
        answer, tiers = server.complete_from(tokens, cache_salt="acme")
        assert tiers == {"disk": 1024} and answer.agrees_with(cold)
        eventually(lambda: server.metrics()["pendra_kv_key_up"] == 1)
    runs = list(runs_in(host.cache_dir, read_key(key)))
    hashes = [block for run in runs for block in run.keys]
    assert len(canary) > 200_000 and len(hashes) == 32 and runs[0].salt == salt_digest("acme")
    assert str(model("llama")) in runs[0].layout.model
    secrets = [*hashes, runs[0].salt]
    secrets += [secret.hex().encode() for secret in secrets]
    secrets += [str(model("llama")).encode(), b"LlamaForCausalLM"]
    for path in filter(os.path.isfile, host.home.path.rglob("*")):
        content = path.read_bytes()
        assert not [x for x in secrets if x in content], path
        assert not np.isin(traces(content[: len(content) // 8 * 8]), canary).any(), path


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", []),
        ("gemma3", []),
        ("lfm2", []),
        ("granite", []),
        ("granite", ["--prefix-match-unit", "16"]),
    ],
)
@pytest.mark.slow
def test_no_private_byte_reaches_a_file(host, name, flags):
    host.run("config", "set", "ram", "8MiB")
    small_pool = ["--num-gpu-blocks-override", "64", "--max-model-len", "512"]
    private = {"kv_transfer_params": {"pendra_private": True}, "allowed_token_ids": [100]}
    public = {"max_tokens": 40, "allowed_token_ids": list(range(25000, 25500))}
    with Server(host, model(name), *small_pool, *flags) as server:
        canary = []
        for number in range(16):
            # No token, generated ones included, is shared with a public request, so
            # no value can be by chance.
            server.complete([t % 20000 + 100 for t in prompt(number, 300 + number)], **private)
            host.settle()
            canary.append(traces(slots_of(host.keeper())[: 32 * MIB]))
        canary = np.unique(np.concatenate(canary))
        assert len(canary) > 500_000
        host.run("clear")  # The slots keep their bytes, and the next copies take them.
        for length in (33, 64, 100, 120, 200, 250, 400):
            server.complete([t % 20000 + 25000 for t in prompt(length, length)], **public)
        host.settle()
        saved = traces(b"".join(path.read_bytes() for path in host.files()))
        assert np.isin(saved, traces(slots_of(host.keeper()))).mean() > 0.5, "it would be found"
        for number in range(16):  # With RAM full, they leave the pool by spills, and at the stop.
            server.complete([t % 20000 + 100 for t in prompt(number, 300 + number)], **private)
            server.complete([t % 20000 + 25000 for t in prompt(("more", number), 70)], **public)
        assert host.status().evictions["ram"]["full"] > 50
    host.settle()
    saved = traces(b"".join(path.read_bytes() for path in host.files()))
    assert len(saved) > 50_000
    assert not np.isin(saved, canary).any()
