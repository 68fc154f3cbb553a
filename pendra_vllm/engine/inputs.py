"""What in a request changes its KV, and is missing from vLLM's block hash."""

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_transferred_mrope_position_delta
from vllm.multimodal.hasher import MultiModalHasher
from vllm.v1.request import Request

from ..rules.keys import digest_of


def unhashed_inputs(request: Request, config: VllmConfig) -> str | None:
    """A digest for the salt. None for a usual request, which keeps vLLM's own hashes."""
    facts: dict[str, object] = {}
    if (mask := request.prompt_is_token_ids) is not None:
        # An embedded row is hashed as id 0, so only real zeros are in doubt. The whole mask
        # would keep the turns of a chat from sharing their start.
        zeros = np.array(request.all_token_ids[: len(mask)]) == 0
        facts["zeros"] = np.flatnonzero(zeros & np.array(mask, dtype=bool)).tolist()
    rows = request.prompt_embeds
    if rows is not None and rows.dtype not in (config.model_config.dtype, torch.float32):
        facts["rows"] = str(rows.dtype)  # Only their bytes are hashed.
    if shift := get_transferred_mrope_position_delta(config, request.sampling_params):
        facts["shift"] = shift  # Meant for a decode engine, but any client can send it.
    return digest_of(facts) if facts else None


def name_rendered_media(request: Request, config: VllmConfig) -> None:
    """Media that come ready processed bear whatever hash the client gave. Adds their content.

    Not through the salt: the encoder's cache goes by these names too.
    """
    media = config.model_config.multimodal_config
    if media is None or config.ec_transfer_config:  # Other engines must see the same names.
        return
    for item in request.mm_features:
        if item.skip_mm_cache and item.data is not None:
            item.identifier = MultiModalHasher.hash_kwargs(
                media.mm_hasher_algorithm,
                name=item.identifier,
                modality=item.modality,
                place=(item.mm_position.length, item.mm_position.is_embed),
                content={key: field.data for key, field in sorted(item.data.items())},
            )
            request.block_hashes.clear()
    request.update_block_hashes()
