"""Keeps what clients can do with media as it is without a connector."""

from typing import Any

from .siblings import is_ours
from .wraps import wrap


def scope_media_ids() -> None:
    """A `uuid` stands in for its content, and may name other content after a restart."""
    from vllm.renderers.base import BaseRenderer

    @wrap(BaseRenderer, "_process_mm_uuids", unless="scopes_mm_uuids")
    def scope(original: Any, renderer: Any, *args: Any, **kwargs: Any) -> Any:
        run, given = renderer.config.instance_id, original(renderer, *args, **kwargs)
        if renderer.config.ec_transfer_config:  # Other engines must see the same ids.
            return given
        return {
            modality: ids and [None if id is None else f"{run}/{id}" for id in ids]
            for modality, ids in given.items()
        }


def keep_embeddings_out() -> None:
    """vLLM takes any connector that loads for a decode node, and lets clients send embeddings."""
    from vllm.config import VllmConfig

    @wrap(VllmConfig, "_resolve_mm_embedding_inputs", unless="is_offload_only")
    def resolve(original: Any, config: VllmConfig) -> None:
        if is_ours(transfer := config.kv_transfer_config):
            config.kv_transfer_config = None
        try:
            original(config)
        finally:
            config.kv_transfer_config = transfer
