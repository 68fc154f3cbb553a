"""Several vLLM nodes. They listen on every interface, so each test gets a loopback of its own."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ..conftest import scratch_host
from ..support.host import BIN, eventually
from ..support.models import ROOT, model
from ..support.server import FLAGS, PENDRA, RIG_ENV, Server, free_port, prompt

pytestmark = pytest.mark.slow
INSIDE = "TEST_IN_OWN_NETWORK"


def ran_in_own_network(request):
    """False in the inner run, which does the work."""
    if INSIDE in os.environ:
        return False
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    command = [*alone, sys.executable, "-m", "pytest", "-q", "--tb=short", request.node.nodeid]
    subprocess.run(command, cwd=ROOT, env=os.environ | {INSIDE: "1"}, check=True)
    return True


def test_one_model_across_two_hosts(request, host, tmp_path):
    if ran_in_own_network(request):
        return
    flags = f"-tp 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}".split()
    flags += ["--distributed-executor-backend", "mp"]
    env = {"PENDRA_KV_KEEPER": "external", "OMP_NUM_THREADS": "1"}
    command = [BIN / "vllm", "serve", model("llama"), *FLAGS, *flags, *PENDRA, "--headless"]
    tokens = prompt("two hosts")

    def on_both(act):
        return [act(host), act(other)]

    def restart_keepers():
        on_both(lambda h: (h.settle(), h.stop_keeper(), h.start_keeper()))
        host.await_engines()
        eventually(lambda: other.status().ram_mapped_bytes)
        server.reset_pool()

    def answer_comes_from(tiers):
        answer, found = server.complete_from(tokens)
        assert (found, answer.agrees_with(cold)) == (tiers, True)

    with scratch_host(tmp_path / "other") as other:
        on_both(lambda h: h.start_keeper())
        with subprocess.Popen(
            [*command, "--node-rank", "1"], env=other.env | RIG_ENV | env
        ) as node:
            try:
                server = Server(host, model("llama"), *flags, env=env, plain=True)
                cold = server.complete(tokens)
                held = on_both(lambda h: h.settle().tiers["ram"].held_bytes)
                assert held == [1024 * 2048] * 2, "each holds its own shard"
                server.reset_pool()
                answer_comes_from({"ram": 1024})
                restart_keepers()
                answer_comes_from({"disk": 1024})

                server.reset_pool(reset_external=True)
                assert (
                    on_both(lambda h: (h.status().tiers["ram"].held_bytes, h.files()))
                    == [(0, {})] * 2
                )
                answer_comes_from({})

                for asked in (host, other):
                    on_both(lambda h: h.settle())
                    assert "the pool of model" in asked.run("clear", "--model", "model").stdout
                    left = on_both(lambda h: (h.status().tiers["ram"].held_bytes, h.files()))
                    assert left == [(0, {})] * 2
                    answer_comes_from({})

                host.settle()
                other.keeper().kill()
                server.reset_pool()
                answer_comes_from({})
                assert server.metrics()["pendra_kv_load_failures_total"] == 1
                done = host.run("clear", "--salt", "absent", check=False)
                assert (done.returncode, str(other.home.path) in done.stderr) == (1, True)
                shutil.rmtree(other.cache_dir)
                other.start_keeper()
                eventually(lambda: other.status().ram_mapped_bytes)
                server.reset_pool()
                answer_comes_from({})  # Which stores the lost shard again.
                host.settle()
                server.reset_pool()
                answer_comes_from({"ram": 1024})
            finally:
                host.shut_down()
                node.terminate()


def test_split_prefill_and_decode_beside_nixl(request, host, tmp_path):
    pytest.importorskip("nixl")
    if ran_in_own_network(request):
        return
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    saving = {"kv_connector": "pendra", "kv_connector_extra_config": {"save_split_requests": True}}
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    multi["kv_connector_extra_config"] = {"connectors": [nixl, saving]}

    def start(host, *connector):
        env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        return Server(host, model("llama"), connector=connector, env=env, plain=True)

    def split(tokens, **fields):
        """As a proxy does it, which overwrites the client's `kv_transfer_params`."""
        body = {"model": "model", "prompt": tokens, "max_tokens": 1} | fields
        body["kv_transfer_params"] = {"do_remote_decode": True, "do_remote_prefill": False}
        handover = prefill.post("/v1/completions", body).json()["kv_transfer_params"]
        return decode.complete(tokens, kv_transfer_params=handover, **fields)

    with scratch_host(tmp_path / "decode") as other:
        prefill = start(host, "--kv-transfer-config", json.dumps(multi))
        decode = start(other, "--kv-transfer-config", json.dumps(nixl), *PENDRA)
        tokens, private = prompt("split"), {"cache_salt": "pendra-private-a"}
        cold = decode.complete(tokens, cache_salt="pendra-private-cold")
        assert split(tokens, **private).agrees_with(cold)
        assert decode.metrics()["vllm:prompt_tokens_by_source_total:external_kv_transfer"] >= 1024
        assert set(decode.reused().values()) == {0}, "what NIXL brought is no tier's"
        assert host.settle() and not host.files()

        assert split(tokens).agrees_with(cold)
        assert host.settle() and host.files()
        assert other.settle() and not other.files(), "by default, a marker may have been lost"
        for tier in ("ram", "disk"):
            for server in (prefill, decode):
                server.reset_pool()
            assert split(tokens).agrees_with(cold)
            assert prefill.reused()[tier] == 1024
            host.restart_keeper()
