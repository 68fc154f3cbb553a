"""Serves the page on loopback. Anyone there may look; a change needs the printed token."""

import shlex
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import jinja2
import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from ..admin import advice, breakdown, inventory, reasons
from ..admin.effect import InEffect, in_effect
from ..admin.offline import NoKeeper, without_keeper
from ..ipc.home import Home
from ..ipc.protocol import Status, TierStatus
from ..rules.settings import HOME_VARIABLE, SettingsError
from ..rules.units import printable, show_count
from . import access, controls, panels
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
_pages.globals.update(breakdown=breakdown, show_count=show_count, TENANT_ROWS=panels.TENANT_ROWS)
_pages.globals.update(advice=advice, inventory=inventory, reasons=reasons)
_pages.filters["printable"] = printable


class Change(BaseModel):
    key: str
    value: str
    confirmed: bool = False


def _status(effect: InEffect) -> Status | NoKeeper:
    if effect.status is None and effect.file_problem:  # So even the cache folder is unknown.
        return NoKeeper("", "", {tier: TierStatus() for tier in ("gpu", "ram", "disk")}, 0, {})
    return effect.status or without_keeper(effect.home)


def _figures(home: Home, is_operator: bool) -> dict[str, object]:
    """All that the templates are given."""
    effect = in_effect(home, broken_ok=True)
    status, is_usual = _status(effect), home == Home.from_environ({})
    saved_bytes = status.tiers["disk"].held_bytes
    return panels.panels(home, effect.status is not None, saved_bytes, is_operator) | {
        "status": status,
        "effect": effect,
        "meters": meters(status),
        "controls": controls.controls(effect),
        "at_home": "" if is_usual else f"{HOME_VARIABLE}={shlex.quote(str(home.path))} ",
    }


def _render(home: Home, template: str, refusal: str | None) -> Response:
    """`refusal` is why this visitor can't change settings, or None if they can."""
    try:
        figures = _figures(home, refusal is None) | {"problem": None}
    except (OSError, SettingsError) as error:
        problem = printable(f"No figures just now: {str(error).removesuffix('.')}.")
        if template == "live.html":  # The page keeps those that it has.
            return JSONResponse({"detail": problem}, 503)
        figures = {"problem": problem}
    return HTMLResponse(_pages.get_template(template).render(refusal=refusal, **figures))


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
        if refusal := access.refusal(token, authorization):
            raise HTTPException(401, refusal)

    @app.get("/")
    def page() -> Response:
        return _render(home, "page.html", "")  # Locked, until the script has shown its token.

    @app.get("/live")
    def live(authorization: Annotated[str, Header()] = "") -> Response:
        return _render(home, "live.html", access.refusal(token, authorization))

    @app.post("/settings", dependencies=[Depends(check_token)])
    def change(change: Change) -> dict[str, str]:
        def confirm(question: str, loss: str) -> None:
            if not change.confirmed:
                raise HTTPException(409, {"question": question, "loss": printable(loss)})

        if change.key not in controls.OFFERED:
            raise HTTPException(422, "The console doesn't offer that setting.")
        try:
            return {"detail": controls.change(home, change.key, change.value, confirm)}
        except (OSError, SettingsError) as error:
            raise HTTPException(400, printable(str(error))) from error

    return app


def run(home: Home, port: int) -> None:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise OSError(f"can't listen on port {port}; --port takes another: {error}") from error
    token = access.new_token()
    # After the `#`, it never reaches a log or another site.
    print(f"The console is at http://127.0.0.1:{listener.getsockname()[1]}/#token={token}")
    print(f"Changes need its token: {token}\nCtrl-C stops it.", flush=True)
    uvicorn.Server(uvicorn.Config(build_app(home, token), log_level="warning")).run([listener])
