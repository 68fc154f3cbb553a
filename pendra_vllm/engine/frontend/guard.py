"""Carries private markers from a front end to the engine, past the code that would drop them.

It fails closed: the engine saves a request only if this guard has called it public. It runs on
the API server's event loop, or in an offline caller's thread. The verdict waits in a ContextVar
until vLLM numbers the request, goes along in `extra_args`, and is read by `Requests.admit`.
A tenant's salt is carried too, since some routes drop that as well.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...host import steady_time
from ...ipc.home import host_id
from ...rules.markers import MARKER, PARAMS, in_headers, in_query, scan

VERDICT, BEGAN = "pendra_verdict", "pendra_began"  # In the sampling parameters' `extra_args`.
_call: ContextVar[dict[str, Any] | None] = ContextVar(VERDICT, default=None)
_http: ContextVar["Inspected | None"] = ContextVar("pendra_http", default=None)
_opens_object = re.compile(rb"\s*+\{[^\0]").match


@contextlib.contextmanager
def with_verdict(private: bool, nested: bool = False) -> Iterator[None]:
    """Around a call that may make requests. If `nested`, an outer call's verdict and start hold."""
    outer = (nested and _call.get()) or {VERDICT: "public", BEGAN: [host_id(), steady_time()]}
    token = _call.set(outer | ({VERDICT: "private"} if private else {}))
    try:
        yield
    finally:
        _call.reset(token)


def attach_verdict(params: Any) -> None:
    """Puts this call's verdict on a request's sampling parameters, in place of a client's."""
    if params is not None:
        extra = {k: v for k, v in (params.extra_args or {}).items() if k not in (VERDICT, BEGAN)}
        params.extra_args = extra | (_call.get() or {})


def began_at(extra_args: dict[str, Any]) -> float:
    """When the call that made a request began, by this host's clock."""
    match extra_args.get(BEGAN):
        case [host, float(time)] if host == host_id():
            return time
    return steady_time()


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


class _Fields(msgspec.Struct):
    kv_transfer_params: Any = None
    cache_salt: Any = None


def _field(raw: bytes, name: str) -> Any:
    """From the top of a body, without building the rest."""
    try:
        return getattr(msgspec.json.decode(raw, type=_Fields), name)
    except (ValueError, RecursionError):  # Unlike vLLM, it takes no NaN or lone surrogate.
        return _parse(raw).get(name)


def _with_marker(raw: bytes) -> bytes:
    """In its right place. It is added as the last key, which wins, and the rest isn't touched."""
    params = params if isinstance(params := _field(raw, PARAMS), dict) else {}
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

    @cached_property
    def salt(self) -> Any:
        raw = self.body or b""
        may_hide_one = b"\\u00" in raw or not _opens_object(raw)  # In escapes, or in UTF-16.
        return _field(raw, "cache_salt") if may_hide_one or b"cache_salt" in raw else None


def salt_of_call() -> Any:
    """The `cache_salt` in the body of this HTTP call, unchecked."""
    return request.salt if (request := _http.get()) else None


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
        verdict, request = "private", None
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
        token = _http.set(request)
        try:
            with with_verdict(verdict == "private"):
                await self._app(scope, receive, send)
        finally:
            _http.reset(token)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay
