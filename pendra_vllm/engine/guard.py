"""Carries private markers from a front end to the engine, past the code that would drop them.

It fails closed: the engine saves a request only if this guard has called it public.
"""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..rules.markers import MARKER, PARAMS, carries_marker, in_headers, in_query, scan
from .wraps import wrap

VERDICT = "pendra_verdict"  # In the sampling parameters' `extra_args`.
_verdict: ContextVar[str | None] = ContextVar(VERDICT, default=None)
_opens_object = re.compile(rb"\s*+\{[^\0]").match
_RUN_BATCH = "vllm.entrypoints.launchers.run_batch"


@contextlib.contextmanager
def _judged(verdict: str) -> Iterator[None]:
    token = _verdict.set(verdict)
    try:
        yield
    finally:
        _verdict.reset(token)


def verdict_on(request: Any) -> str | None:
    """Of an engine's request. None if it came past the guard."""
    if request.sampling_params is None:
        return None
    return cast(str | None, (request.sampling_params.extra_args or {}).get(VERDICT))


def _parse(raw: bytes) -> dict[str, Any]:
    """Empty where vLLM will refuse the body itself."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(raw), dict):
            return body
    return {}


def _misshapen_params(body: dict[str, Any]) -> bool:
    sampling = body.get("sampling_params")
    extra = sampling.get("extra_args") if isinstance(sampling, dict) else None
    return any(
        isinstance(place, dict) and not isinstance(place.get(PARAMS), dict | None)
        for place in (body, body.get("vllm_xargs"), extra)
    )


class _OnlyParams(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None


def _with_marker(raw: bytes) -> bytes:
    """In its right place. It is added as the last key, which wins, and the rest isn't touched."""
    try:
        params = msgspec.json.decode(raw, type=_OnlyParams).kv_transfer_params
    except (ValueError, RecursionError):  # Unlike vLLM, it takes no NaN or lone surrogate.
        params = _parse(raw).get(PARAMS)
    params = params if isinstance(params, dict) else {}
    if params.get(MARKER) is True:
        return raw
    try:
        added = json.dumps({PARAMS: params | {MARKER: True}})
    except RecursionError:
        raise ValueError(f"{PARAMS} is nested too deeply.") from None
    return b",".join([memoryview(raw)[: raw.rfind(b"}")], added[1:].encode()])


@dataclass
class Inspected:
    path: str
    query_string: bytes
    body: bytes | None  # None if it wasn't read.


def inspect(request: Inspected, marked: bool = False) -> str:
    """The verdict. It may replace the body, and raises ValueError for a 400."""
    if not (raw := request.body) or "/audio/" in request.path:
        return "private"  # Audio and WebSockets.
    if not _opens_object(raw):
        with contextlib.suppress(UnicodeError):  # vLLM also takes UTF-16 and UTF-32.
            raw = raw.decode(json.detect_encoding(raw)).encode()
        if not _opens_object(raw):
            return "private"
    in_body, misshapen = scan(raw)
    if misshapen and _misshapen_params(_parse(raw)):
        raise ValueError(
            f'{PARAMS} must be an object at the top of the body, such as {{"{MARKER}": true}}.'
        )
    query = request.query_string
    if not (marked or in_body or misshapen or (query and in_query(query))):
        return "public"
    if request.path.endswith("/render"):
        request.body = _with_marker(raw)  # Its answer is the body of a later request.
    return "private"


class MarkerGuard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        verdict = "private"
        if scope["type"] == "http" and scope["method"] == "POST" and "/audio/" not in scope["path"]:
            try:
                body = await Request(scope, receive).body()
                request = Inspected(scope["path"], scope["query_string"], body)
                verdict = inspect(request, in_headers(scope.get("headers", ())))
            except ClientDisconnect:
                return
            except ValueError as problem:
                error = {"message": str(problem), "type": "BadRequestError", "param": PARAMS}
                await JSONResponse({"error": error | {"code": 400}}, 400)(scope, receive, send)
                return
            receive = _replaying(request.body or b"", receive)
        with _judged(verdict):
            await self._app(scope, receive, send)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay


def _guard_offline_calls() -> None:
    from vllm.entrypoints.common.offline import OfflineInferenceMixin
    from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
    from vllm.renderers.base import BaseRenderer
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.llm_engine import LLMEngine

    def keep_marker(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        """Rendering drops unknown fields. `LLM` renders one prompt at a time."""
        marked = carries_marker([args, kwargs])
        rendered = original(owner, *args, **kwargs)
        if marked:
            for prompt in rendered[1] if isinstance(rendered, tuple) else rendered:
                prompt[MARKER] = True
        return rendered

    def judge(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        marked = (
            _verdict.get() == "private"  # A step of a beam search.
            or any(isinstance(value, EngineCoreRequest) for value in given)  # Its prompt is gone.
            or carries_marker(given)
        )
        with _judged("private" if marked else "public"):
            return original(owner, *args, **kwargs)

    wrap(OfflineInferenceMixin, "_preprocess_cmpl")(keep_marker)
    wrap(OfflineInferenceMixin, "_preprocess_chat")(keep_marker)
    wrap(BaseRenderer, "render_cmpl")(keep_marker)
    wrap(BaseRenderer, "render_chat")(keep_marker)
    wrap(BeamSearchOfflineMixin, "beam_search")(judge)
    wrap(LLMEngine, "add_request")(judge)


def _guard_batch_lines() -> None:
    async def judge(original: Any, line: str, *rest: Any) -> Any:
        with _judged("private" if any(scan(line.encode())) else "public"):
            return await original(line, *rest)

    async def audio_is_private(original: Any, handler: Any, request: Any) -> Any:
        with _judged("private") if "/audio/" in request.url else contextlib.nullcontext():
            return await original(handler, request)

    # It is loaded by now if it is running, and under `python -m` it has another name.
    for name in (_RUN_BATCH, "__main__"):
        module = sys.modules.get(name)
        if module and module.__spec__ and module.__spec__.name == _RUN_BATCH:
            wrap(module, "run_one_request")(judge)
            wrap(module, "run_request")(audio_is_private)


def guard_front_end() -> None:
    """Call in each process that takes requests for an engine with our connector."""
    from vllm.entrypoints.launchers import app as launcher
    from vllm.v1.engine.input_processor import InputProcessor

    @wrap(launcher, "init_entrypoints_middleware")
    def add_guard(original: Any, args: Any, app: Any, *rest: Any) -> None:
        app.add_middleware(MarkerGuard)  # First added is innermost: it runs after the API key.
        original(args, app, *rest)

    @wrap(InputProcessor, "assign_request_id")
    def stamp(original: Any, request: Any) -> None:
        if (params := request.sampling_params) is not None:
            extra = {k: v for k, v in (params.extra_args or {}).items() if k != VERDICT}
            params.extra_args = extra | ({VERDICT: found} if (found := _verdict.get()) else {})
        original(request)

    _guard_offline_calls()
    _guard_batch_lines()
