"""Weights that come by other loaders than the default one hit after a restart, and only they do."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import xxhash
from safetensors.torch import load_file, save_file

from ..support.models import model
from ..support.server import Server, prompt

pytestmark = pytest.mark.slow
TOKENS, COMMIT = prompt("loaders"), "1" * 40
# A plugin whose loader, like one for a bucket, reads from where Pendra can't see.
BUCKET = """
import os

def register():
    from safetensors.torch import load_file
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    @register_model_loader("bucket")
    class Loader(BaseModelLoader):
        def download_model(self, model_config):
            pass

        def load_weights(self, model, model_config):
            model.load_weights(load_file(os.environ["BUCKET"]).items())
"""


def ask(host, *arguments, env):
    with Server(host, *arguments, env=env, plain=True) as server:  # Imports read these variables.
        answer = server.complete(TOKENS)
        host.settle()
        assert "can't be identified" not in server.log()
    host.stop_keeper()
    return answer


def swap_two_rows(source, target):
    """The last two of a matrix: with two ranks, only the second has them."""
    tensors = load_file(source)
    weight = tensors[max(name for name in tensors if "up_proj" in name)]
    weight[[-1, -2]] = weight[[-2, -1]]
    save_file(tensors, target)


@pytest.mark.parametrize("ranks", [1, 2])
def test_weights_without_files_are_named_by_their_checksum(host, tmp_path, ranks):
    (plugin := tmp_path / "plugin" / "bucket-1.dist-info").mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: bucket\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[vllm.general_plugins]\nbucket = bucket:register\n")
    (plugin.parent / "bucket.py").write_text(BUCKET)
    bucket = shutil.copy(model("llama") / "model.safetensors", tmp_path)
    path = ":".join(filter(None, [str(plugin.parent), host.env.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "BUCKET": bucket}
    if ranks > 1:
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = None
    arguments = model("llama"), "--load-format", "bucket", "-tp", ranks

    cold, warm = (ask(host, *arguments, env=env) for _ in "ab")
    assert (cold.reused, warm.reused, warm.agrees_with(cold)) == (0, 1024, True)
    swap_two_rows(model("llama") / "model.safetensors", bucket)
    assert ask(host, *arguments, env=env).reused == 0


@pytest.fixture
def hub(tmp_path):
    """A Hub with one model, all of it downloaded. Offline, vLLM would swap its id for a folder."""
    repo = tmp_path / "hf/hub/models--test--llama"
    snapshot = shutil.copytree(model("llama"), repo / "snapshots" / COMMIT)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            files = [
                {"type": "file", "path": f.name, "rfilename": f.name, "size": 1, "oid": COMMIT}
                for f in snapshot.iterdir()
            ]
            about = {"id": "test/llama", "sha": COMMIT, "siblings": files}
            self.do_HEAD()
            self.wfile.write(json.dumps(files if "/tree/" in self.path else about).encode())

        def do_HEAD(self):
            found = "/api/" in self.path or (snapshot / self.path.rpartition("/")[2]).exists()
            self.send_response(200 if found else 404)
            self.send_header("X-Error-Code", "" if found else "EntryNotFound")
            for header, value in (("X-Repo-Commit", COMMIT), ("ETag", "1"), ("X-Linked-Size", 1)):
                self.send_header(header, value)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_HUB_CACHE": str(repo.parent), "HF_HUB_OFFLINE": None, "NO_PROXY": "127.0.0.1"}
        yield snapshot, env | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


@pytest.mark.parametrize("loader", ["sharded_state", "runai_streamer"])
def test_a_hub_ids_weights_are_named_by_its_files(host, tmp_path, hub, loader):
    snapshot, env = hub
    file = snapshot / "model.safetensors"
    if loader == "sharded_state":
        with Server(host, model("llama"), connector=()) as server:
            call = {"method": "save_sharded_state", "args": [str(snapshot)]}
            server.post("/collective_rpc", call)
        file.unlink()
        (file,) = snapshot.glob("*.safetensors")
    else:
        pytest.importorskip("runai_model_streamer")
    arguments = "test/llama", "--load-format", loader

    cold, warm = (ask(host, *arguments, env=env) for _ in "ab")
    assert (cold.reused, warm.reused, warm.agrees_with(cold)) == (0, 1024, True)
    remembered = [record.read_text() for record in (host.home.state / "weights").iterdir()]
    assert xxhash.xxh3_128_hexdigest(file.read_bytes()) in remembered
    swap_two_rows(shutil.copy(file, tmp_path), file)
    assert ask(host, *arguments, env=env).reused == 0
