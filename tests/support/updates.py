"""Other weights for the test Llama, and the call that loads them into a server."""

from .models import model


def updated_weights(tmp_path):
    from safetensors.torch import load_file, save_file

    (folder := tmp_path / "updated").mkdir()
    for path in model("llama").glob("*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    weights = load_file(model("llama") / "model.safetensors")
    changed = {k: v.flip(0).contiguous() if "v_proj" in k else v for k, v in weights.items()}
    save_file(changed, folder / "model.safetensors")
    return folder


def reload(server, folder):
    server.post(
        "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    )
