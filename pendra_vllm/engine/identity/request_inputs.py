"""Adds to a request's keys what vLLM's block hash leaves out, on the scheduler's thread."""

import re

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.v1.request import Request

from ...rules.keys import digest_of
from .traits import Traits

# These scale a picture or a video to the room that the context has left.
_FITS_MEDIA = re.compile(r"NemotronH_.*(VL|Omni)|Dots3Note")


def unhashed_inputs(request: Request, config: VllmConfig, traits: Traits) -> str | None:
    """A digest for the salt. None for a usual request, which keeps vLLM's own hashes."""
    inputs: dict[str, object] = {}
    if (mask := request.prompt_is_token_ids) is not None:
        # An embedded row is hashed as id 0, so only real zeros are in doubt. The whole mask
        # would keep the turns of a chat from sharing their start.
        zeros = np.array(request.all_token_ids[: len(mask)]) == 0
        inputs["zeros"] = np.flatnonzero(zeros & np.array(mask, dtype=bool)).tolist()
    rows = request.prompt_embeds
    if rows is not None and rows.dtype not in (config.model_config.dtype, torch.float32):
        inputs["rows"] = str(rows.dtype)  # Only their bytes are hashed.
    if shift := traits.position_shift(config, request.sampling_params):
        inputs["shift"] = shift  # Meant for a decode engine, but any client can send it.
    return digest_of(inputs) if inputs else None


def name_rendered_media(request: Request, config: VllmConfig, traits: Traits, encoder: str) -> None:
    """Renames the media whose hash doesn't settle how they were processed.

    `encoder` names its weights, where they aren't just those that were loaded.
    Not through the salt: the encoder's cache goes by these names too.
    """
    media = config.model_config.multimodal_config
    if not request.mm_features or media is None or config.ec_transfer_config:
        return  # Engines that share an encoder's output must see the same names.
    fitted = _FITS_MEDIA.match(config.model_config.architecture)
    for item in request.mm_features:
        # What comes ready processed bears whatever hash the client gave.
        given = item.data if traits.came_processed(item) else None
        if given or fitted or encoder:
            item.identifier = MultiModalHasher.hash_kwargs(
                media.mm_hasher_algorithm,
                name=item.identifier + encoder,
                modality=item.modality,
                place=(item.mm_position.length, item.mm_position.is_embed),
                content=given and {key: given[key].data for key in sorted(given)},
            )
            request.block_hashes.clear()
    request.update_block_hashes()
