"""Carries private markers from the HTTP body to the engine, past routes that would drop them.

It fails closed: the engine saves a request only if this guard has called it public.
"""

import json
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..rules.privacy import MARKER, carries_marker
from .wraps import has_hook, wrap

VERDICT = "pendra_verdict"  # In the sampling parameters' `extra_args`.
_PARAMS = "kv_transfer_params"
_verdict: ContextVar[str | None] = ContextVar(VERDICT, default=None)


def _misshapen_params(body: dict[str, Any]) -> bool:
    sampling = body.get("sampling_params")
    extra = sampling.get("extra_args") if isinstance(sampling, dict) else None
    return any(
        isinstance(place, dict) and not isinstance(place.get(_PARAMS), dict | None)
        for place in (body, body.get("vllm_xargs"), extra)
    )


def _parse(raw: bytes) -> object:
    try:
        return msgspec.json.decode(raw)
    except (ValueError, RecursionError):
        return None


@dataclass
class Inspected:
    path: str
    query_string: bytes
    body: bytes | None  # None if it wasn't read.


def inspect(request: Inspected) -> str:
    """The verdict. It may replace the body, and raises ValueError for a 400."""
    if "/audio/" in request.path or not isinstance(body := _parse(request.body or b""), dict):
        return "private"  # Audio, WebSockets, and any body that isn't a JSON object.
    if _misshapen_params(body):
        raise ValueError(
            f'{_PARAMS} must be an object at the top of the body, such as {{"{MARKER}": true}}.'
        )
    if not carries_marker(body) and b"pendra" not in request.query_string:
        return "public"
    if request.path.endswith("/render"):
        # Its answer is the body of a later request, which needs the marker in place.
        body[_PARAMS] = (body.get(_PARAMS) or {}) | {MARKER: True}
        request.body = json.dumps(body).encode()
    return "private"


def verdict_on(request: Any) -> str | None:
    """Of an engine's request. None if it came past the guard."""
    if request.sampling_params is None:
        return None
    if not hasattr(request, "origin"):  # A patch adds it.
        return cast(str | None, (request.sampling_params.extra_args or {}).get(VERDICT))
    origin = request.origin
    return origin and ("public" if origin.kind == "offline" else origin.notes.get(VERDICT))


class MarkerGuard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        verdict = "private"
        if scope["type"] == "http" and scope["method"] == "POST" and "/audio/" not in scope["path"]:
            try:
                body = await Request(scope, receive).body()
                verdict = inspect(request := Inspected(scope["path"], scope["query_string"], body))
            except ClientDisconnect:
                return
            except ValueError as problem:
                error = {"message": str(problem), "type": "BadRequestError", "param": _PARAMS}
                await JSONResponse({"error": error | {"code": 400}}, 400)(scope, receive, send)
                return
            receive = _replaying(request.body or b"", receive)
        token = _verdict.set(verdict)
        try:
            await self._app(scope, receive, send)
        finally:
            _verdict.reset(token)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay


def guard_front_end() -> None:
    """Call in each process that takes requests for an engine with our connector."""
    if has_hook("build_request_inspectors"):
        return
    from vllm.entrypoints.launchers import app as launcher
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.llm_engine import LLMEngine

    @wrap(launcher, "init_entrypoints_middleware")
    def add_guard(original: Any, args: Any, app: Any, *rest: Any) -> None:
        app.add_middleware(MarkerGuard)  # First added is innermost: it runs after the API key.
        original(args, app, *rest)

    @wrap(LLMEngine, "add_request")
    def add_offline(original: Any, *args: Any, **kwargs: Any) -> Any:
        token = _verdict.set("public")  # Here the caller's own markers reach the engine whole.
        try:
            return original(*args, **kwargs)
        finally:
            _verdict.reset(token)

    @wrap(InputProcessor, "assign_request_id")
    def stamp(original: Any, request: Any) -> None:
        if (params := request.sampling_params) is not None:
            extra = {k: v for k, v in (params.extra_args or {}).items() if k != VERDICT}
            params.extra_args = extra | ({VERDICT: found} if (found := _verdict.get()) else {})
        original(request)
