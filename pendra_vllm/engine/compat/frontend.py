"""Wraps in a process that takes requests: markers, media, Ray. Each runs in its caller's thread."""

import contextlib
import sys
from typing import Any

from ...rules.markers import MARKER, carries_marker, scan
from ..frontend import guard
from ..frontend.ray_actors import give_variables_to_actors
from ..frontend.siblings import NAMES, is_ours
from .identity import mark_given_hashes, with_video_ids
from .release import since
from .wraps import require, wrap

_RUN_BATCH = "vllm.entrypoints.launchers.run_batch"


def _guard_http() -> None:
    from vllm.entrypoints.generate.base.protocol import validate_cache_salt
    from vllm.entrypoints.launchers import app as launcher
    from vllm.entrypoints.scale_out.render.serving import ServingRender
    from vllm.v1.engine.input_processor import InputProcessor

    def restore_salt(request: Any) -> None:
        """Cohere's routes drop it, which would put a tenant's copies among everyone's."""
        if request.cache_salt is None:
            validate_cache_salt(salt := guard.salt_of_call())
            request.cache_salt = salt

    @wrap(launcher, "init_entrypoints_middleware")
    def add_guard(original: Any, args: Any, app: Any, *rest: Any) -> None:
        app.add_middleware(guard.MarkerGuard)  # First added is innermost: after the API key.
        original(args, app, *rest)

    @wrap(InputProcessor, "assign_request_id")
    def attach_verdict(original: Any, request: Any) -> None:
        guard.attach_verdict(request.sampling_params)
        restore_salt(request)
        original(request)

    @wrap(ServingRender, "render_chat_request")
    def salt_rendered(original: Any, self: Any, request: Any, *rest: Any, **options: Any) -> Any:
        restore_salt(request)  # Its answer is the body of a later request.
        return original(self, request, *rest, **options)


def _guard_offline_calls() -> None:
    from vllm.entrypoints.common.offline import OfflineInferenceMixin
    from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
    from vllm.renderers.base import BaseRenderer
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.llm_engine import LLMEngine

    def keep_marker(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        """Rendering drops unknown fields. `LLM` renders one prompt at a time."""
        marked = carries_marker([args, kwargs])
        rendered = original(self, *args, **kwargs)
        if marked:
            for prompt in rendered[1] if isinstance(rendered, tuple) else rendered:
                prompt[MARKER] = True
        return rendered

    def judge(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        lost_its_prompt = any(isinstance(value, EngineCoreRequest) for value in given)
        with guard.with_verdict(lost_its_prompt or carries_marker(given), nested=True):
            return original(self, *args, **kwargs)

    wrap(OfflineInferenceMixin, "_preprocess_cmpl")(keep_marker)
    wrap(OfflineInferenceMixin, "_preprocess_chat")(keep_marker)
    wrap(BaseRenderer, "render_cmpl")(keep_marker)
    wrap(BaseRenderer, "render_chat")(keep_marker)
    wrap(BeamSearchOfflineMixin, "beam_search")(judge)
    wrap(LLMEngine, "add_request")(judge)


def _guard_batch_lines() -> None:
    async def judge(original: Any, request_json: str, *rest: Any) -> Any:
        with guard.with_verdict(any(scan(request_json.encode()))):
            return await original(request_json, *rest)

    async def audio_is_private(original: Any, serving_engine_func: Any, request: Any) -> Any:
        with guard.with_verdict(True) if "/audio/" in request.url else contextlib.nullcontext():
            return await original(serving_engine_func, request)

    # It is loaded by now if it is running, and under `python -m` it has another name.
    for module in map(sys.modules.get, (_RUN_BATCH, "__main__")):
        if module and module.__spec__ and module.__spec__.name == _RUN_BATCH:
            wrap(module, "run_one_request")(judge)
            wrap(module, "run_request")(audio_is_private)


def _keep_inputs_as_they_are() -> None:
    """vLLM takes a connector for a decode node, whose clients may send token ids and embeddings."""
    from vllm.config import VllmConfig
    from vllm.renderers import online_renderer
    from vllm.renderers.base import BaseRenderer

    if since("0.36"):  # Until then it takes a client's token ids with or without a connector.
        require(online_renderer, "_OFFLOAD_ONLY_CONNECTORS")
        online_renderer._OFFLOAD_ONLY_CONNECTORS |= set(NAMES)

    @wrap(VllmConfig, "_resolve_mm_embedding_inputs")
    def resolve(original: Any, self: VllmConfig) -> None:
        if is_ours(transfer := self.kv_transfer_config):
            self.kv_transfer_config = None
        try:
            original(self)
        finally:
            self.kv_transfer_config = transfer

    @wrap(BaseRenderer, "_process_mm_uuids")
    def scope(original: Any, self: Any, mm_data: Any, mm_data_items: Any, *rest: Any) -> Any:
        """A `uuid` stands in for its content, and may name other content after a restart."""
        run, given = self.config.instance_id, original(self, mm_data, mm_data_items, *rest)
        if self.config.ec_transfer_config:  # Other engines must see the same ids.
            return given
        scoped = {
            modality: ids and [None if id is None else f"{run}/{id}" for id in ids]
            for modality, ids in given.items()
        }
        return with_video_ids(scoped, mm_data_items, self.config)


def install_front_end_wraps() -> None:
    from vllm.config import ParallelConfig

    @wrap(ParallelConfig, "__post_init__")
    def add_variables(original: Any, self: Any) -> None:
        original(self)
        give_variables_to_actors(self)

    _guard_http()
    _guard_offline_calls()
    _guard_batch_lines()
    _keep_inputs_as_they_are()
    mark_given_hashes()
