"""Ways to ask for the connector, and starts that are refused."""

import json
import subprocess
import sys

import pytest

from ..support.models import ROOT, model
from ..support.server import RIG_ENV, Server, StartFailed, prompt


def transfer(**fields):
    config = {"kv_connector": "pendra", "kv_role": "kv_both"} | fields
    return "--kv-transfer-config", json.dumps(config)


def extra(**fields):
    return transfer(kv_connector_extra_config=fields)


FLAG = ("--kv-connector", "pendra")
OTHER = transfer(kv_connector="OffloadingConnector")


def beside(*siblings):
    children = [{"kv_connector": "pendra"}, *({"kv_role": "kv_both"} | s for s in siblings)]
    return transfer(
        kv_connector="MultiConnector", kv_connector_extra_config={"connectors": children}
    )


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        ((*FLAG, "--kv-offloading-size", "4"), {}, "--kv-offloading-size would replace"),
        ((*transfer(), "--kv-offloading-size", "4"), {}, "--kv-offloading-size would replace"),
        ((*FLAG, *OTHER), {}, "conflicts with --kv-transfer-config"),
        ((*OTHER, *FLAG), {}, "conflicts with --kv-transfer-config"),
        (beside({"kv_connector": "LMCacheConnectorV1"}), {}, "beside LMCacheConnectorV1, which"),
        (beside({"kv_connector": "pendra"}), {}, "can't run beside pendra"),
        (extra(save_split_requests="false"), {}, "takes true or false"),
        (transfer(kv_role="kv_producer"), {}, "needs kv_role kv_both"),
        (extra(sync_load_budget_bytes=1), {}, "takes no sync_load_budget_bytes"),
        (extra(cpu_bytes_to_use=1), {}, "takes no cpu_bytes_to_use"),
        (FLAG, {"PENDRA_KV_RAM": "50"}, "ram takes auto, off, a share"),
        (FLAG, {"PENDRA_OWNERSHIP": "pendar"}, "ownership takes self, rented or pendra"),
        (FLAG, {"PENDRA_KV_PRIVAT": "all"}, "Did you mean PENDRA_KV_PRIVATE"),
    ],
)
def test_a_conflict_stops_the_start_and_is_named(host, flags, env, named):
    with pytest.raises(StartFailed, match=named):
        Server(host, model("llama"), connector=flags, env=env)
    assert host.status() is None


def test_installed_but_not_asked_for_it_changes_nothing(host):
    with Server(host, model("llama"), connector=(), env={"PENDRA_KV_RAM": "junk"}) as server:
        server.complete(prompt("plain"), vllm_xargs={"kv_transfer_params": 0})
        server.reset_pool()
        assert server.complete(prompt("plain")).reused == 0
        assert not [name for name in server.metrics() if "pendra" in name]
    assert not host.home.log_file.exists()


@pytest.mark.slow
def test_vllms_own_offloading_still_runs(host):
    own = {"kv_connector_extra_config": {"cpu_bytes_to_use": 2**28}}
    flags = transfer(kv_connector="OffloadingConnector", **own)
    with Server(host, model("llama"), connector=flags, engines=0) as server:
        server.complete(prompt("peer"))
        server.post("/pause", params={"mode": "wait", "clear_cache": False})
        server.post("/resume")
        server.reset_pool()
        assert server.complete(prompt("peer")).reused == 1024


def test_an_encoder_serves_as_usual(host):
    # A head size that the rig's kernels have.
    flags = ("--max-model-len", "256", "--hf-overrides", '{"num_attention_heads": 6}')
    with Server(host, "sentence-transformers/all-MiniLM-L6-v2", *flags, engines=0) as server:
        reply = server.post("/v1/embeddings", {"model": "model", "input": "Hello"}).json()
        assert len(reply["data"][0]["embedding"]) == 384
        assert "Pendra has nothing to offload" in server.log()


@pytest.mark.slow
def test_another_vllm_version_is_refused_only_when_asked_for(host):
    script = f"""
import vllm
vllm.__version__ = "0.37.0"
from vllm.engine.arg_utils import EngineArgs
from vllm.config import KVTransferConfig
EngineArgs(model={str(model("llama"))!r}).create_model_config()
print("plain works")
asked = KVTransferConfig(kv_connector="pendra", kv_role="kv_both")
EngineArgs(model={str(model("llama"))!r}, kv_transfer_config=asked).create_model_config()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "plain works" in done.stdout
    assert "supports vLLM 0.34, 0.35 and 0.36, and this is vLLM 0.37.0" in done.stderr
    assert "Upgrade pendra-vllm, or go back with `pip install 'vllm==0.36.*'`" in done.stderr


@pytest.mark.slow
def test_another_version_that_cannot_even_take_the_flag_says_what_to_install():
    script = """
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins
vllm.__version__ = "0.37.0"
EngineArgs.add_cli_args = staticmethod(lambda parser, more: parser)
load_general_plugins()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Upgrade pendra-vllm, or go back with" in done.stdout + done.stderr


@pytest.mark.slow
def test_the_offline_example_hits_ram_and_keeps_its_private_prompt_off_the_disk(host):
    command = [sys.executable, ROOT / "examples" / "offline.py", model("llama")]
    options = {"dtype": "float32", "block_size": 32, "kv_cache_memory_bytes": 10**8}
    command.append(json.dumps(options | {"enforce_eager": True}))
    done = subprocess.run(command, env=host.env | RIG_ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    lines = [line.split(": ") for line in done.stdout.splitlines() if "tokens reused" in line]
    reused = {name: int(count.split()[0]) for name, count in lines}
    assert reused["public, cold"] == reused["private, cold"] == 0
    assert min(reused["public, from RAM"], reused["private, from RAM"]) > 900
    host.stop_keeper()
    saved_blocks = sum(size for size, _ in host.files().values()) // (32 * 4096)
    assert saved_blocks == reused["public, from RAM"] // 32
