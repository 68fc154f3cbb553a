"""Writes a Llama with random weights and no tokenizer. Pendra's disk tier needs real files."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

HEAD = 128
Shapes = dict[str, tuple[int, ...]]


def _draw(shapes: Shapes) -> dict[str, torch.Tensor]:
    """At unit gain and with sharp attention, so that wrong KV changes the answer."""
    device, tensors = "cuda" if torch.cuda.is_available() else "cpu", {}
    for name, shape in shapes.items():
        tensor = torch.ones(shape, dtype=torch.bfloat16, device=device)
        if len(shape) > 1:
            tensor.normal_(std=(2 if "q_proj" in name else 1) / math.sqrt(shape[1]))
        tensors[f"{name}.weight"] = tensor.cpu()
    return tensors


@dataclass(frozen=True)
class Llama:
    hidden: int
    intermediate: int
    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 49152

    @property
    def kv_values(self) -> int:
        """For each token."""
        return 2 * self.layers * self.kv_heads * HEAD

    @property
    def weight_bytes(self) -> int:
        shapes = [*self._ends().values(), *list(self._layer().values()) * self.layers]
        return 2 * sum(map(math.prod, shapes))

    def _ends(self) -> Shapes:
        words = (self.vocabulary, self.hidden)
        return {"model.embed_tokens": words, "model.norm": (self.hidden,), "lm_head": words}

    def _layer(self) -> Shapes:
        return {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": (self.heads * HEAD, self.hidden),
            "self_attn.k_proj": (self.kv_heads * HEAD, self.hidden),
            "self_attn.v_proj": (self.kv_heads * HEAD, self.hidden),
            "self_attn.o_proj": (self.hidden, self.heads * HEAD),
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }

    def write(self, folder: Path) -> None:
        folder.mkdir()
        torch.manual_seed(0)
        files, layer = [_draw(self._ends())], _draw(self._layer())
        torch.cuda.empty_cache()
        # One draw serves every layer. Their KV still differs, since their inputs do.
        for number in range(self.layers):
            files.append({f"model.layers.{number}.{name}": t for name, t in layer.items()})
        paths = (folder / f"model-{number}.safetensors" for number in range(len(files)))
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(save_file, files, paths))
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": HEAD,
            "max_position_embeddings": 8192,
        }
        (folder / "config.json").write_text(json.dumps(config))
