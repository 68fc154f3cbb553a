"""The two-replica example, as it is shipped. Its ports are fixed, so it gets its own network."""

import contextlib
import os
import subprocess

import httpx
import pytest

from ..support.host import BIN, eventually
from ..support.models import ROOT, model
from ..support.network import Network
from ..support.server import FLAGS, RIG_ENV, prompt

pytestmark = pytest.mark.slow


def reused(port, tokens):
    """None until it serves."""
    with contextlib.suppress(httpx.TransportError):
        body = {"model": "model", "prompt": tokens, "max_tokens": 1}
        url = f"http://127.0.0.1:{port}/v1/completions"
        usage = httpx.post(url, json=body, trust_env=False, timeout=60).json()["usage"]
        return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)


@pytest.mark.parametrize("store", ["valkey", "mooncake"])
def test_a_prompt_of_one_replica_hits_on_the_other(store, tmp_path):
    def moves():
        assert script.poll() is None
        tokens = prompt(next(numbers))
        return reused(8001, tokens) == 0 and reused(8001, tokens) and reused(8002, tokens) == 1024

    env = os.environ | RIG_ENV | {"PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    command = [ROOT / "examples/shared/run.sh", store, model("llama"), *FLAGS]
    numbers = iter(range(10**6))
    with Network(), subprocess.Popen(command, env=env) as script:
        try:
            eventually(moves, 300)
        finally:
            script.terminate()
    assert not list(tmp_path.glob("*/key"))
