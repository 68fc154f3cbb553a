"""What differs in the inputs of a key between vLLM's releases, and the gaps in older hashes."""

from collections.abc import Mapping
from typing import Any

from vllm.config import LoadConfig, VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.sampling_params import SamplingParams

from ..identity.traits import Traits
from .release import since
from .wraps import require

ADDED_IN = {
    "0.35": "enable_embedding_modules flashinfer_sparse_mla_kernel prefill_context_kv_only "
    "step5_attention_backend VLLM_STRICT_QUANT_SCHEME",
    "0.36": "amd_kernels prefill_skip_draft_verification sliding_window_cache_dtype",
}
_GIVEN = "given/"  # Starts a hash that a client gave, before 0.35. vLLM's own are hex.


def _layer_specs(group: Any) -> Mapping[str, Any]:
    if since("0.35"):
        return dict(group.kv_cache_specs)
    from vllm.v1 import kv_cache_interface

    spec = group.kv_cache_spec
    if isinstance(spec, vars(kv_cache_interface)["UniformTypeKVCacheSpecs"]):
        return dict(spec.kv_cache_specs)
    return dict.fromkeys(group.layer_names, spec)


def _loader_class(load: LoadConfig) -> type:
    from vllm.model_executor import model_loader

    if since("0.35"):
        return model_loader.get_model_loader_cls(load)
    return model_loader._LOAD_FORMAT_TO_MODEL_LOADER[load.load_format]


def _position_shift(config: VllmConfig, params: SamplingParams | None) -> int | None:
    from vllm.distributed.kv_transfer.kv_connector import utils

    return utils.get_transferred_mrope_position_delta(config, params) if since("0.35") else None


def _came_processed(item: MultiModalFeatureSpec) -> bool:
    return item.skip_mm_cache if since("0.35") else (item.mm_hash or "").startswith(_GIVEN)


def traits() -> Traits:
    """Checks the names that they use."""
    from vllm.distributed.kv_transfer.kv_connector import utils
    from vllm.model_executor import model_loader

    if since("0.35"):
        require(utils, "get_transferred_mrope_position_delta")
        require(model_loader, "get_model_loader_cls")
        require(MultiModalFeatureSpec, "skip_mm_cache")
    else:
        require(model_loader, "_LOAD_FORMAT_TO_MODEL_LOADER")
    later = (names for release, names in ADDED_IN.items() if not since(release))
    lacks = frozenset(" ".join(later).split())
    return Traits(lacks, _layer_specs, _loader_class, _position_shift, _came_processed)
