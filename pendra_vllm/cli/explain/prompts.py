"""Reads saved requests or a text file, as completions or chat requests."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...rules.markers import scan
from ...rules.units import MIB
from ..output import InputError
from .messages import Body, from_messages, is_messages_request

MAX_FILE_BYTES, MAX_MANY_BYTES = 16 * MIB, 256 * MIB
_DECODER, _NOT_SPACE = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")  # `cat` leaves marks inside.
_GENERATES, _POOLING_FIELDS = (
    re.compile("completions|messages|responses"),
    {"encoding_format", "dimensions"},
)
_OPENS_AS_AN_OBJECT = re.compile(rb"""(\xef\xbb\xbf)?[\s\[]*\{\s*["']""")


class Saved(NamedTuple):
    """One of a file's prompts."""

    body: Body
    place: str
    is_private: bool = False
    is_text: bool = False


def _read(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    if len(raw) > most_bytes:
        raise InputError(f"{path} is over {most_bytes // MIB} MiB.")
    return raw


def _looks_like_json(raw: bytes, path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl") or bool(_OPENS_AS_AN_OBJECT.match(raw))


def _as_body(parsed: Any, place: Path | str) -> Body:
    try:
        return _as_request(_unwrapped(parsed), place)
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(f"{place}: each message needs a role and content.") from error


def read_body(path: Path) -> Body:
    raw = _read(path, MAX_FILE_BYTES)
    try:
        parsed = json.loads(raw)
    except (ValueError, RecursionError) as error:
        if _looks_like_json(raw, path):
            raise InputError(f"{path} isn't one JSON request: {error}.") from error
        return {"prompt": _as_text(raw, path)}
    return _as_body(parsed, path)


def _values(raw: bytes) -> Iterator[tuple[Any, int, str]]:
    """JSON values one after another, each with its line and its text."""
    text, end, line, last = raw.decode(json.detect_encoding(raw)), 0, 1, 0
    while start := _NOT_SPACE.search(text, end):
        value, end = _DECODER.raw_decode(text, start.start())
        line, last = line + text.count("\n", last, start.start()), start.start()
        yield value, line, text[last:end]


def _requests_in(value: Any) -> list[Any]:
    """A list is one prompt if it holds messages or tokens. A request may hold several."""
    if isinstance(value, dict) and isinstance(value.get("body"), dict):
        return [value | {"body": body} for body in _requests_in(value["body"])]
    if isinstance(value, dict) and isinstance(value.get("prompt"), list):
        return [value | {"prompt": prompt} for prompt in _requests_in(value["prompt"])]
    first = value[0] if isinstance(value, list) and value else 0
    is_one = isinstance(first, int) or (isinstance(first, dict) and "role" in first)
    return [value] if is_one else [each for item in value for each in _requests_in(item)]


def read_all(path: Path) -> list[Saved]:
    """As `read_body`, but it also takes a request on each line, or a list of them."""
    raw = _read(path, MAX_MANY_BYTES)
    try:
        values = [(_requests_in(value), line, text) for value, line, text in _values(raw)]
    except (ValueError, RecursionError) as error:
        if _looks_like_json(raw, path) and path.suffix.lower() not in (".txt", ".md"):
            raise InputError(f"{path} isn't JSON requests: {error}.") from error
        values = []
    if len(values) > 1 and not _looks_like_json(raw, path):  # Numbers or quotes, in a text.
        values = []
    found = []
    for requests, line, text in values:
        # In the text as saved, since a marker may stand in a part that isn't sent.
        is_private = any(scan(text.encode(errors="surrogatepass")))
        for number, request in enumerate(requests, 1):
            place = f"{path}, line {line}" if len(values) > 1 else str(path)
            place += f", prompt {number}" * (len(requests) > 1)
            found.append(Saved(body := _as_body(request, place), place, is_private))
            route = request.get("url") if isinstance(request, dict) else None
            if _POOLING_FIELDS & body.keys() or not _GENERATES.search(str(route or "responses")):
                raise InputError(
                    f"{place} is no request to generate text, and the others are private."
                )
    return found or [Saved({"prompt": _as_text(raw, path)}, str(path), is_text=True)]


def _as_text(raw: bytes, path: Path) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), "utf-8-sig").read().removesuffix("\n")
    except UnicodeError as error:
        raise InputError(f"{path} isn't UTF-8 text. Save it as UTF-8.") from error
    if not text.strip() or "\0" in text:
        raise InputError(f"{path} holds no UTF-8 text.")
    return text


def _unwrapped(parsed: Any) -> Body:
    """People also save a request's messages or prompt alone, or a log's or a batch's entry."""
    if isinstance(parsed, list) and parsed and isinstance(parsed[0], dict):
        is_one_request = len(parsed) == 1 and "role" not in parsed[0]
        parsed = parsed[0] if is_one_request else {"messages": parsed}
    if not isinstance(parsed, dict):
        return {"prompt": parsed}
    body = parsed["body"] if isinstance(parsed.get("body"), dict) else parsed
    body = (body.get("extra_body") or {}) | body
    return {name: value for name, value in body.items() if value is not None}


def _as_request(body: Body, path: Path | str) -> Body:
    prompt = body.pop("prompt", None)
    if is_messages_request(body):
        return from_messages(body)
    if turns := body.pop("messages", None) or body.get("input"):
        turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
        if system := body.get("system") or body.get("instructions"):
            turns = [{"role": "system", "content": system}, *turns]
        functions = [x for x in body.get("tools") or () if x.get("type", "function") == "function"]
        tools = {"tools": list(map(_as_function, functions)) or None} if "tools" in body else {}
        return body | tools | {"messages": [each for turn in turns for each in _as_chat(turn)]}
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]
    is_tokens = isinstance(prompt, list) and all(type(t) is int and 0 <= t < 2**31 for t in prompt)
    if not prompt or not (isinstance(prompt, str) or is_tokens):
        raise InputError(f"{path} has no `messages`, no `input` and no single `prompt`.")
    return body | {"prompt": prompt}


def _as_chat(item: Body) -> Iterator[Body]:
    """The Responses API has tool calls as items."""
    match item.get("type"):
        case "function_call":
            call = {"id": item.get("call_id") or item["id"], "type": "function"}
            call["function"] = {"name": item["name"], "arguments": item.get("arguments") or "{}"}
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            yield {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
        case "reasoning":
            pass
        case _:
            yield item | {"role": item["role"]}


def _as_function(tool: Body) -> Body:
    """The Responses API leaves out chat's wrapper."""
    if "function" in tool:
        return tool
    function = {name: tool[name] for name in ("name", "description") if name in tool}
    return {"type": "function", "function": function | {"parameters": tool.get("parameters") or {}}}
