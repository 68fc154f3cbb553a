"""Chooses fp8 KV for `density = compact` where it can work, in the thread that starts an engine."""

import sys
from typing import Any, NamedTuple, cast

import torch
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.torch_utils import resolve_kv_cache_dtype_string
from vllm.v1.attention.selector import AttentionSelectorConfig

_FLAG = "--kv-cache-dtype"
# These refuse plain fp8 in their own code, which no backend check shows.
_NO_FP8_MODELS = ("kimi_k3", "unlimited_ocr", "unlimited-ocr")
_NO_FP8_DRAFTS = ("extract_hidden_states", "dspark")


class Choice(NamedTuple):
    asked: str | None  # None if a flag overrides the setting.
    use_fp8: bool
    note: str | None  # Why the setting doesn't apply.


def choose_density(asked: str, args: Any, model: ModelConfig) -> Choice:
    """`args` are vLLM's `EngineArgs`."""
    typed = any(word.replace("_", "-").split("=")[0] == _FLAG for word in sys.argv)
    if typed or args.kv_cache_dtype != "auto":
        return Choice(None, False, f"{_FLAG} {args.kv_cache_dtype} wins over the setting")
    if asked != "compact":
        return Choice(asked, False, None)
    obstacle = _obstacle(args, model)
    return Choice(asked, obstacle is None, obstacle and f"not compact, since {obstacle}")


def _obstacle(args: Any, model: ModelConfig) -> str | None:
    kind = model.hf_config.model_type
    if (stored := resolve_kv_cache_dtype_string("auto", model)) != "auto":
        return f"the checkpoint asks for {stored} KV"
    if model.is_attention_free:
        return "this model has no attention layers"
    if kind.startswith(_NO_FP8_MODELS):
        return f"{kind} models need more than a flag for fp8 KV"
    if (method := (args.speculative_config or {}).get("method")) in _NO_FP8_DRAFTS:
        return f"{method} speculation takes no fp8 KV"
    if current_platform.is_cpu():  # Its backend checks these only once the model has loaded.
        if not torch.cpu._is_avx512_supported():
            return "fp8 KV on a CPU needs AVX-512"
        if model.get_head_size() % 32:
            return "fp8 KV on a CPU needs a head size that 32 divides"
    wanted = AttentionSelectorConfig(
        head_size=model.get_head_size(),
        dtype=cast(torch.dtype, model.dtype),
        kv_cache_dtype="fp8",
        block_size=args.block_size,
        use_mla=model.use_mla,
        has_sink=kind == "gpt_oss" or any("sink" in key for key in model.hf_text_config.to_dict()),
        use_sparse=hasattr(model.hf_text_config, "index_topk"),
        use_mm_prefix=model.is_mm_prefix_lm,
        has_sliding_window=model.get_sliding_window() is not None,
        use_kv_connector=True,
    )
    backend = args.attention_backend or args.attention_config.backend
    if isinstance(backend, str):
        backend = type(args.attention_config)(backend=backend).backend
    try:
        with set_current_vllm_config(VllmConfig()):
            current_platform.get_attn_backend_cls(backend, wanted)
    except (ValueError, NotImplementedError) as error:
        return f"no attention backend here takes fp8 KV for this model ({str(error)[:200]})"
    return None
