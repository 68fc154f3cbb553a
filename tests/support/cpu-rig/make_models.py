"""Write tiny seeded random-weight models: make_models.py OUT TOKENIZER [name ...]"""

import argparse
import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    CLIPImageProcessor,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

COMMON: dict[str, Any] = dict(
    vocab_size=49152,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
)
MODELS: dict[str, dict[str, Any]] = {
    "llama": dict(model_type="llama", head_dim=64),
    "qwen3": dict(model_type="qwen3", head_dim=64),
    "wide": dict(
        model_type="llama",
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=16,
        num_key_value_heads=16,
        head_dim=128,
    ),
    "gemma3": dict(
        model_type="gemma3_text",
        head_dim=64,
        query_pre_attn_scalar=64,
        sliding_window=128,
        layer_types=["sliding_attention", "full_attention"] * 2,
    ),
    "lfm2": dict(
        model_type="lfm2",
        conv_dim=256,
        block_dim=256,
        block_auto_adjust_ff_dim=False,
        layer_types=["conv", "full_attention"] * 2,
    ),
    "granite": dict(
        model_type="granitemoehybrid",
        layer_types=["mamba", "attention"] * 2,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=512,
        attention_multiplier=0.125,
        position_embedding_type="rope",
        mamba_n_heads=8,
        mamba_d_head=64,
        mamba_d_state=16,
        mamba_chunk_size=32,
    ),
}
ADAPTERS = ["lora1", "lora2"]
RANK = 8


def random_matrix(rows: int, columns: int) -> torch.Tensor:
    """Unit gain, unlike the usual 0.02 init, under which attention hardly matters."""
    return torch.randn(rows, columns) * columns**-0.5


def write_model(name: str, folder: Path, tokenizer_name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    ids = {f"{t}_token_id": getattr(tokenizer, f"{t}_token_id") for t in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**(COMMON | ids | MODELS[name]))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for key, weight in model.named_parameters():
        if weight.ndim > 1:
            gain = 2 if "q_proj" in key else 1  # Sharper attention.
            if name == "gemma3" and "embed" in key:
                gain = 0.25  # Gemma scales embeddings up; keep it from echoing its input.
            weight.data = gain * random_matrix(len(weight), weight[0].numel()).view_as(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_llava(folder: Path, tokenizer_name: str) -> None:
    """`llama` behind a two-layer CLIP. An image takes 64 tokens."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    image = "<filename>"  # One of the tokenizer's spare special tokens.
    tokenizer.image_token = image
    vision = dict(model_type="clip_vision_model", hidden_size=128, intermediate_size=256)
    vision |= dict(num_hidden_layers=2, num_attention_heads=2, image_size=112, patch_size=14)
    config = LlavaConfig(
        text_config=COMMON | MODELS["llama"] | dict(architectures=["LlamaForCausalLM"]),
        vision_config=vision,
        image_token_index=tokenizer.convert_tokens_to_ids(image),
        image_seq_length=64,
        tie_word_embeddings=True,
    )
    model = LlavaForConditionalGeneration(config)
    weights = {}
    for key, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data = random_matrix(len(weight), weight[0].numel()).view_as(weight)
        key = key.removeprefix("model.").replace("language_model.", "language_model.model.")
        if "vision_model." not in key:  # The names that vLLM's loader expects.
            key = key.replace("vision_tower.", "vision_tower.vision_model.")
        weights[key] = weight.data
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    pictures = CLIPImageProcessor(size={"shortest_edge": 112}, crop_size=112)
    LlavaProcessor(
        pictures,
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        image_token=image,
        num_additional_image_tokens=1,
        chat_template="{% for m in messages %}{% for c in m.content %}"
        f"{{{{ c.text if c.type == 'text' else '{image}' }}}}"
        "{% endfor %}{% endfor %}",
    ).save_pretrained(folder)


def write_adapter(folder: Path) -> None:
    """A PEFT LoRA adapter for `llama` that changes keys and values."""
    base, targets = COMMON | MODELS["llama"], ["k_proj", "v_proj"]
    weights = {}
    for layer in range(base["num_hidden_layers"]):
        for target in targets:
            key = f"base_model.model.model.layers.{layer}.self_attn.{target}"
            kv_size = base["num_key_value_heads"] * base["head_dim"]
            weights[f"{key}.lora_A.weight"] = random_matrix(RANK, base["hidden_size"])
            weights[f"{key}.lora_B.weight"] = random_matrix(kv_size, RANK)
    config = dict(
        peft_type="LORA",
        task_type="CAUSAL_LM",
        base_model_name_or_path="llama",
        r=RANK,
        lora_alpha=RANK,
        target_modules=targets,
        bias="none",
    )
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    known = [*MODELS, "llava", *ADAPTERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(known)}")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"unknown: {' '.join(sorted(unknown))}; known: {' '.join(known)}")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names or known:
        target = args.out / name
        if not target.exists():
            torch.manual_seed(zlib.crc32(name.encode()))
            # Renamed into place, so a folder that exists is complete.
            with tempfile.TemporaryDirectory(dir=args.out) as scratch:
                folder = Path(scratch, name)
                folder.mkdir()
                if name in ADAPTERS:
                    write_adapter(folder)
                elif name == "llava":
                    write_llava(folder, args.tokenizer)
                else:
                    write_model(name, folder, args.tokenizer)
                folder.rename(target)
        print(target)


if __name__ == "__main__":
    main()
