"""Everything but the tokens that changes a block's bytes. When in doubt, it is included."""

import dataclasses
import enum
import json
import os
import re
from collections.abc import Collection
from typing import Any

import torch
import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

_MODEL = (
    "dtype quantization quantization_config disable_sliding_window model_impl "
    "model_class_overrides runner_type convert_type word_embeddings_untied_by_checkpoint"
)
_MULTIMODAL = (
    "language_model_only media_io_kwargs mm_processor_kwargs mm_device_do_normalize "
    "mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path "
    "video_pruning_rate video_pruning_method"
)
_CACHE = (
    "block_size cache_dtype sliding_window kv_cache_dtype_skip_layers sliding_window_cache_dtype "
    "mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype replayssm_buffer_len use_replayssm "
    "use_kda_recoverssm kv_sharing_fast_prefill swa_bounded_replay prefix_caching_hash_algo"
)
_PARALLEL = (
    "tensor_parallel_size pipeline_parallel_size prefill_context_parallel_size "
    "decode_context_parallel_size cp_kv_cache_interleave_size"
)
_DRAFT = (
    "method custom_method num_speculative_tokens draft_tensor_parallel_size quantization "
    "attention_backend kv_cache_dtype parallel_drafting prefill_context_kv_only speculator_options"
)
_KERNEL = "moe_backend linear_backend linear_backend_per_quant"
_WHOLE = "attention_config mamba_config engram_config diffusion_config additional_config"
_KERNEL_VARIABLE = re.compile(
    r"VLLM_.*(KV_CACHE|LAYOUT|ATTN|ATTENTION|MLA|FP8|FP4|AITER|SSM|MAMBA|INVARIANT)|._SCALE_CONSTANT"
)
_WHEREABOUTS = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
_LENGTH_FREE_ROPE = {"default", "linear", "llama3", "yarn"}


def plain(value: Any, without: Collection[str] = ()) -> Any:
    """As JSON values. What has no stable text gives a miss, never a wrong hit."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(k): plain(v, without) for k, v in value.items() if k not in without}
    if isinstance(value, list | tuple):
        return [plain(item, without) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, enum.Enum):
        return value.name
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def pick(config: object, names: str) -> dict[str, Any] | None:
    return None if config is None else {n: plain(getattr(config, n)) for n in names.split()}


def _model_facts(model: ModelConfig) -> dict[str, Any]:
    resolved = plain([model.hf_config.to_dict(), model.hf_text_config.to_dict()], _WHEREABOUTS)
    # Some kinds of RoPE scale by the longest prompt allowed. Otherwise that may change freely.
    ropes = set(re.findall(r'"rope_type": "(\w+)"', json.dumps(resolved)))
    return {
        "config": resolved,
        "options": pick(model, _MODEL),
        "multimodal": pick(model.multimodal_config, _MULTIMODAL),
        "max_model_len": None if ropes <= _LENGTH_FREE_ROPE else model.max_model_len,
    }


def engine_facts(config: VllmConfig, caches: KVCacheConfig) -> dict[str, Any]:
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return {
        "vllm": vllm.__version__,
        "model": _model_facts(config.model_config),
        "cache": pick(config.cache_config, _CACHE),
        "parallel": pick(config.parallel_config, _PARALLEL),
        "kernels": pick(config.kernel_config, _KERNEL),
        "speculation": pick(config.speculative_config, _DRAFT),
        "draft": _model_facts(draft) if draft else None,
        "other": pick(config, _WHOLE),
        "layout": pick(caches, "kv_cache_layout hash_block_size"),
    }


def shard_facts(config: VllmConfig, caches: KVCacheConfig) -> dict[str, Any]:
    """What only a worker knows."""
    on_cpu = current_platform.is_cpu()
    return {
        "device": (
            torch.backends.cpu.get_cpu_capability()
            if on_cpu
            else current_platform.get_device_name()
        ),
        "backends": sorted(b.full_cls_name() for b in get_current_attn_backends(config)),
        "groups": [plain(dict(group.kv_cache_specs)) for group in caches.kv_cache_groups],
        "variables": {k: v for k, v in os.environ.items() if _KERNEL_VARIABLE.match(k)},
    }
