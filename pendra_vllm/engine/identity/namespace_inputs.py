"""Everything but the tokens that changes a block's bytes. When in doubt, it is included.

They are read at an engine's start. Add one so that it is absent at its default, or every saved
copy becomes a miss.
"""

import dataclasses
import enum
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

from .traits import Traits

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
# These count only away from the default.
_RARE_KERNEL = "monokernel step5_attention_backend flashinfer_sparse_mla_kernel"
_RARE_AMD = "enabled disabled_routes"
_RARE_DRAFT = (
    "moe_backend max_model_len index_share_for_mtp_iteration "
    "num_speculative_tokens_per_batch_size prefill_skip_draft_verification"
)
VARIABLE_DEFAULTS: dict[str, object] = {
    "VLLM_CPU_INT4_W4A8": True,
    "VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION": False,
    "VLLM_DISABLED_KERNELS": [],
    "VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE": False,
    "VLLM_FLOAT32_MATMUL_PRECISION": "highest",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG": None,
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": None,
    "VLLM_HUMMING_USE_F16_ACCUM": False,
    "VLLM_MEDIA_CONNECTOR": "http",
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "",
    "VLLM_MOE_USE_DEEP_GEMM": True,
    "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT": "",
    "VLLM_ROCM_MUSE_MOE_REDUCE_DTYPE": "fp32",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "NONE",
    "VLLM_STRICT_QUANT_SCHEME": False,
    "VLLM_USE_DEEP_GEMM": True,
    "VLLM_USE_DEEP_GEMM_E8M0": True,
    "VLLM_USE_FLASHINFER_MOE_INT4": False,
    "VLLM_VIDEO_LOADER_BACKEND": "opencv",
    "VLLM_XPU_INC_WNA16_BACKEND": "auto",
}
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


def _changed(config: Any, names: str) -> dict[str, Any]:
    """Those of its fields that are away from their defaults."""
    if config is None:
        return {}
    fields, values = config.__pydantic_fields__, pick(config, names) or {}
    usual = {name: plain(fields[name].get_default(call_default_factory=True)) for name in values}
    return {name: value for name, value in values.items() if value != usual[name]}


def _present(**inputs: Any) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if value}


def _is_untuned_llama4(model: ModelConfig) -> bool:
    """The model decides this as it loads, in a worker's copy of the config."""
    if not model.hf_text_config.model_type.startswith("llama4"):
        return False
    generation = model.try_get_generation_config() | model.override_generation_config
    return not generation.get("attn_temperature_tuning", model.max_model_len > 32768)


def _runs_its_own_code(model: ModelConfig) -> bool:
    """In place of Transformers' model or media processor."""
    offered = model.trust_remote_code and hasattr(model.hf_config, "auto_map")
    return offered and (model.is_multimodal_model or model.using_transformers_backend())


def _model_inputs(model: ModelConfig, load: LoadConfig) -> dict[str, Any]:
    resolved = plain([model.hf_config.to_dict(), model.hf_text_config.to_dict()], _WHEREABOUTS)
    # Some kinds of RoPE scale by the longest prompt allowed. Otherwise that may change freely.
    ropes = set(re.findall(r'"rope_type": "(\w+)"', json.dumps(resolved)))
    scales = model.multimodal_config and model.multimodal_config.mm_encoder_fp8_scale_path
    loader = load.model_loader_extra_config
    return {
        "config": resolved,
        "options": pick(model, _MODEL),
        "multimodal": pick(model.multimodal_config, _MULTIMODAL),
        "max_model_len": None if ropes <= _LENGTH_FREE_ROPE else model.max_model_len,
    } | _present(
        untuned=_is_untuned_llama4(model),
        own_code=_runs_its_own_code(model),
        code_revision=model.code_revision,
        encoder_scales=scales and Path(scales).read_bytes().hex(),
        shard_pattern=isinstance(loader, dict) and loader.get("pattern"),  # Which files are read.
    )


def engine_inputs(config: VllmConfig, caches: KVCacheConfig, traits: Traits) -> dict[str, Any]:
    spec, load = config.speculative_config, config.load_config
    draft, draft_load = spec and spec.draft_model_config, spec and spec.draft_load_config
    worker, kernels, known = config.parallel_config.worker_cls, config.kernel_config, traits.known
    return {
        "vllm": vllm.__version__,
        "model": _model_inputs(config.model_config, load),
        "cache": pick(config.cache_config, known(_CACHE)),
        "parallel": pick(config.parallel_config, _PARALLEL),
        "kernels": pick(kernels, _KERNEL),
        "speculation": pick(spec, known(_DRAFT)),
        "draft": _model_inputs(draft, draft_load or load) if draft else None,
        "other": pick(config, _WHOLE),
        "layout": pick(caches, "kv_cache_layout hash_block_size"),
    } | _present(
        rare_kernels=_changed(kernels, known(_RARE_KERNEL)),
        amd_kernels=known("amd_kernels") and _changed(kernels.amd_kernels, _RARE_AMD),
        rare_speculation=_changed(spec, known(_RARE_DRAFT)),
        worker=not worker.startswith("vllm.") and worker,
    )


def variable_inputs(traits: Traits) -> dict[str, Any]:
    names = (name for name in VARIABLE_DEFAULTS if name not in traits.lacks)
    values = {name: plain(getattr(envs, name)) for name in names}
    changed = {name: value for name, value in values.items() if value != VARIABLE_DEFAULTS[name]}
    return changed | {k: v for k, v in os.environ.items() if _KERNEL_VARIABLE.match(k)}


def shard_inputs(config: VllmConfig, caches: KVCacheConfig, traits: Traits) -> dict[str, Any]:
    """What only a worker knows."""
    on_cpu, cpu = current_platform.is_cpu(), torch.backends.cpu
    return {
        "device": cpu.get_cpu_capability() if on_cpu else current_platform.get_device_name(),
        "backends": sorted(b.full_cls_name() for b in get_current_attn_backends(config)),
        "groups": [plain(traits.layer_specs(group)) for group in caches.kv_cache_groups],
        "variables": variable_inputs(traits),
    }
