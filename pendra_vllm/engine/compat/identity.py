"""What differs in the inputs of a key between vLLM's releases, and the gaps in older hashes."""

from collections.abc import Mapping
from typing import Any

from vllm.config import LoadConfig, VllmConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.parse import MultiModalDataItems, VideoProcessorItems
from vllm.sampling_params import SamplingParams

from ..frontend.siblings import asked_for
from ..identity.traits import Traits
from .release import since
from .wraps import require, wrap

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


def mark_given_hashes() -> None:
    """Before 0.35, media that come ready processed can't be told from those that vLLM hashed.

    They also replace what its media cache holds under their hash, for every other client.
    """
    if since("0.35"):
        return
    from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens

    @wrap(ServingTokens, "serve_tokens")
    def mark(original: Any, self: Any, request: Any, *rest: Any, **options: Any) -> Any:
        # Engines that share an encoder's output must see the same names.
        if request.features and not self.engine_client.vllm_config.ec_transfer_config:
            for hashes in request.features.mm_hashes.values():
                hashes[:] = [_GIVEN + each for each in hashes]
        return original(self, request, *rest, **options)


def with_video_ids(ids: dict[str, Any], media: MultiModalDataItems, config: Any) -> dict[str, Any]:
    """Before 0.36, a video's hash is of its file, and not of all that decides its frames."""
    if since("0.36") or not isinstance(videos := media.get("video"), VideoProcessorItems):
        return ids
    algorithm = config.model_config.multimodal_config.mm_hasher_algorithm
    named = list(ids.get("video") or [None] * len(videos))
    for at in (at for at, id in enumerate(named) if id is None):
        about = videos.metadata[at] if isinstance(videos.metadata, list) else videos.metadata
        named[at] = MultiModalHasher.hash_kwargs(algorithm, frames=videos.get(at), about=about)
    return ids | {"video": named}


def refuse_non_causal_layers(worker: type) -> None:
    """Before 0.35, vLLM turns its prefix cache off for these only once the model has loaded.

    By then we can't stay out of the way, and it would still take our hits.
    """
    if since("0.35"):
        return

    @wrap(worker, "get_kv_cache_spec")
    def check(original: Any, self: Any) -> Any:
        specs = original(self)
        found = [name for name, spec in specs.items() if getattr(spec, "non_causal", False)]
        if found and asked_for(self.vllm_config.kv_transfer_config):
            raise ValueError(
                f"{found[0]} has non-causal attention, so no prefix's KV can be reused. "
                "Leave the pendra connector out."
            )
        return specs
