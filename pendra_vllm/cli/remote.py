"""A running vLLM server, as `probe`, `explain` and `warm` reach it."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import httpx

from ..rules.settings import unquote
from .output import InputError

_JSON = {"Content-Type": "application/json"}


class ServerError(OSError):
    pass


def root_url(typed: str) -> str:
    """People paste `host:8000`, an OpenAI base URL, or a whole route."""
    text = unquote(typed)
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError(f"--url {typed[:80]!r} is no address like http://localhost:8000.")
    return str(url.copy_with(path=re.sub(r"/v1(/.*)?$|/+$", "", url.path), query=None))


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        key = unquote(api_key or "").removeprefix("Bearer ")
        if not (key.isascii() and key.isprintable()):
            raise InputError("--api-key holds a character that no HTTP header can carry.")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        timeout = httpx.Timeout(600, connect=10)
        self._http = httpx.Client(base_url=root_url(url), headers=headers, timeout=timeout)
        self.url = str(self._http.base_url.copy_with(userinfo=b"")).rstrip("/")

    @contextlib.contextmanager
    def stream(self, path: str, body: object = None) -> Iterator[httpx.Response]:
        """A POST if there is a body."""
        try:
            method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
            with self._http.stream(method, path, content=content, headers=_JSON) as response:
                if response.status_code in (401, 403):
                    raise ServerError(f"{self.url} wants an API key: --api-key or VLLM_API_KEY.")
                if not response.is_success:
                    said = response.read()[:400].decode(errors="replace")
                    raise ServerError(f"{self.url}{path} answered {response.status_code}: {said}")
                yield response
        except httpx.HTTPError as error:
            raise ServerError(f"can't reach {self.url}: {error}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise ServerError(f"{self.url}{path} didn't answer as vLLM does.") from error

    def field(self, path: str, body: object, name: str | None) -> Any:
        """With no name, the whole answer."""
        with self.stream(path, body) as response:
            response.read()
            return response.json() if name is None else response.json()[name]
