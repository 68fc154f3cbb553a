"""A media `uuid` stands in for its content, and may name other content after a restart."""

from typing import Any

from .wraps import wrap


def scope_media_ids() -> None:
    """Makes each id mean something for one run of the engine, as it does without us."""
    from vllm.renderers.base import BaseRenderer

    @wrap(BaseRenderer, "_process_mm_uuids")
    def scope(original: Any, renderer: Any, *args: Any, **kwargs: Any) -> Any:
        run, given = renderer.config.instance_id, original(renderer, *args, **kwargs)
        if renderer.config.ec_transfer_config:  # Other engines must see the same ids.
            return given
        return {
            modality: ids and [None if id is None else f"{run}/{id}" for id in ids]
            for modality, ids in given.items()
        }
