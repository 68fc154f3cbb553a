"""Serves the page on loopback. Anyone there may look; a change needs the printed token."""

import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Literal

import jinja2
import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from ..admin import breakdown, config
from ..admin.effect import InEffect, in_effect
from ..admin.offline import NoKeeper, without_keeper
from ..ipc.home import Home
from ..ipc.protocol import Status
from ..rules.settings import SettingsError
from ..rules.units import printable, show_count
from .controls import controls
from .meters import meters

MAX_BODY_BYTES = 8192
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_pages = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
)
_pages.globals.update(breakdown=breakdown, show_count=show_count)
_pages.filters["printable"] = printable


class Change(BaseModel):
    key: Literal["mode", "ram", "disk_cap", "density"]
    value: str
    confirmed: bool = False


def _read(home: Home) -> tuple[InEffect, Status | NoKeeper]:
    effect = in_effect(home)
    return effect, effect.status or without_keeper(home)


def _render(home: Home, template: str) -> HTMLResponse:
    try:
        effect, status = _read(home)
        figures = {"status": status, "meters": meters(status), "controls": controls(effect)}
    except (OSError, SettingsError) as error:
        return HTMLResponse(_pages.get_template(template).render(problem=str(error)))
    return HTMLResponse(_pages.get_template(template).render(problem=None, **figures))


def build_app(home: Home, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        host, length = request.headers.get("host", ""), request.headers.get("content-length", "")
        # Another site's name can be made to resolve to loopback, but it still shows here.
        if request.url.hostname not in ("127.0.0.1", "localhost", "::1"):
            return JSONResponse({"detail": "Open this page as localhost or 127.0.0.1."}, 403)
        if request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return JSONResponse({"detail": "Another site can't use the console."}, 403)
        if request.method == "POST" and not (length.isdecimal() and int(length) <= MAX_BODY_BYTES):
            return JSONResponse({"detail": f"A change takes at most {MAX_BODY_BYTES} bytes."}, 413)
        response = await answer(request)
        response.headers.update(_HEADERS)
        return response

    def check_token(authorization: Annotated[str, Header()] = "") -> None:
        if not secrets.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
            raise HTTPException(401, "Changes need the token that `pendra-vllm console` printed.")

    @app.get("/")
    def page() -> HTMLResponse:
        return _render(home, "page.html")

    @app.get("/live")
    def live() -> HTMLResponse:
        return _render(home, "live.html")

    @app.post("/settings", dependencies=[Depends(check_token)])
    def change(change: Change) -> dict[str, str]:
        def confirm(loss: str) -> None:
            if not change.confirmed:
                raise HTTPException(409, loss)

        try:
            return {"detail": config.change(home, change.key, change.value, confirm)}
        except (OSError, SettingsError) as error:
            raise HTTPException(400, printable(str(error))) from error

    return app


def run(home: Home, port: int) -> None:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise OSError(f"can't listen on port {port}; --port takes another: {error}") from error
    token = secrets.token_urlsafe(24)
    # After the `#`, it never reaches a log or another site.
    print(f"The console is at http://127.0.0.1:{listener.getsockname()[1]}/#token={token}")
    print(f"Changes need its token: {token}\nCtrl-C stops it.", flush=True)
    uvicorn.Server(uvicorn.Config(build_app(home, token), log_level="warning")).run([listener])
