"""An engine's variables reach its Ray actors, and beat those of the node."""

import json
import os
import secrets
import subprocess
import sys
import tempfile

import psutil
import pytest

from ..support.host import eventually, is_running
from ..support.models import model
from ..support.server import RIG_ENV, Server, free_port, prompt

# Ray's own dashboard process would ask the clouds' metadata addresses where it runs.
HEAD = """
from ray._private.node import Node
from ray.scripts.scripts import main
Node.start_api_server = Node.start_ray_client_server = lambda *args, **kwargs: None
main()
"""
# vLLM has no Ray resource for a CPU, so its workers take Ray's imaginary GPUs.
AS_GPU = """
def register():
    from vllm.platforms.interface import Platform
    Platform.ray_device_key = "GPU"
    Platform.device_control_id_to_physical_device_id = staticmethod(int)
"""


@pytest.fixture
def cluster(host, tmp_path):
    """The variables with which to join a node whose own settings would write to disk."""
    pytest.importorskip("ray")
    (plugin := tmp_path / "plugin" / "as_gpu-1.dist-info").mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: as_gpu\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[vllm.platform_plugins]\nas_gpu = as_gpu:register\n")
    (plugin.parent / "as_gpu.py").write_text(AS_GPU)
    port = free_port()
    shared = {
        "PYTHONPATH": str(plugin.parent),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only.
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_CPU_SIM_MULTI_NUMA": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
    }
    node = {"PENDRA_VLLM_HOME": str(tmp_path / "node"), "PENDRA_KV_PRIVATE": "marked"}
    with tempfile.TemporaryDirectory() as folder:  # Short enough for its sockets.
        flags = f"start --head --block --port {port} --num-cpus 4 --num-gpus 2 --temp-dir {folder}"
        flags += " --node-ip-address 127.0.0.1 --object-store-memory 100000000 --no-monitor"
        flags += " --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0"
        with (log := tmp_path / "ray.log").open("w") as file:
            head = psutil.Popen(
                [sys.executable, "-c", HEAD, *flags.split()],
                env=host.env | RIG_ENV | shared | node | {"PYTHONUNBUFFERED": "1"},
                cwd=folder,
                stdout=file,
                stderr=file,
            )
        try:
            eventually(lambda: "runtime started" in log.read_text() or not is_running(head), 120)
            assert is_running(head), log.read_text()
            yield shared | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        finally:
            host.shut_down()
            family = head.children(recursive=True) if is_running(head) else []
            head.terminate()
            for process in psutil.wait_procs([head, *family], 15)[1]:
                process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "engines"),
    [("-dp 2 --data-parallel-backend ray", 2), ("--distributed-executor-backend ray", 1)],
)
def test_an_engines_variables_hold_under_ray(host, tmp_path, cluster, flags, engines):
    env = cluster | {
        "PENDRA_KV_PRIVATE": "all",
        "PENDRA_VLLM_HOME": os.path.relpath(host.home.path),
    }
    with Server(
        host, model("llama"), *flags.split(), env=env, plain=True, engines=engines
    ) as server:
        for rank in range(engines):
            tokens, headers = prompt(rank), {"X-data-parallel-rank": str(rank)}
            server.complete(tokens, headers)
            host.settle()
            server.reset_pool()
            assert server.complete(tokens, headers).reused == 1024
        server.post("/sleep")  # Unless our wraps reach the actors, this erases the copies.
        server.post("/wake_up")
        assert server.complete(tokens, headers).reused == 1024
        status = host.settle()
        assert len(status.engines) == engines
        assert status.tiers["ram"].held_bytes >= engines * 1024 * 4096
    assert not host.files()
    assert not (tmp_path / "node").exists()


ASK_VLLM = """
import json, os, sys
from vllm.config import ParallelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.v1.executor import ray_utils

ray_utils.assert_ray_available = lambda: None
pendra = {"kv_connector": "pendra", "kv_role": "kv_both"}
EngineArgs(model=sys.argv[1], kv_transfer_config=pendra).create_model_config()
own = {"env_vars": {"OWN": "1"}, "pip": ["own"]}
config = ParallelConfig(distributed_executor_backend="ray", ray_runtime_env=own)
copied = {name: os.environ.get(name) for name in get_env_vars_to_copy()}
print(json.dumps([copied, config.ray_runtime_env]))
"""


def test_ray_is_told_of_an_engines_variables_beside_the_users_own(host):
    users = {"VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY": "MY_", "MY_SETTING": "1"}
    job = {"PENDRA_KV_TTL": "1h"}
    ours = {"PENDRA_KV_PRIVATE": "all", "PENDRA_VLLM_HOME": str(host.home.path)}
    env = host.env | RIG_ENV | users | job | ours | {"PENDRA_VLLM_HOME": "home"}
    env["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps({"runtime_env": {"env_vars": job}})
    command = [sys.executable, "-c", ASK_VLLM, model("llama")]
    output = subprocess.check_output(command, env=env, cwd=host.folder, text=True)
    for_engines, for_workers = json.loads(output.splitlines()[-1])
    assert for_engines.items() >= (users | job | ours).items()
    assert for_workers == {"env_vars": {"OWN": "1"} | ours, "pip": ["own"]}
