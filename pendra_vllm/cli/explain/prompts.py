"""Reads a saved request or text file, as a completions or a chat request."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...rules.units import MIB
from ..output import InputError
from .messages import Body, from_messages, is_messages_request

MAX_FILE_BYTES = 16 * MIB
_OPENS_AS_AN_OBJECT = re.compile(rb"""(\xef\xbb\xbf)?[\s\[]*\{\s*["']""")


def read_body(path: Path) -> Body:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES // MIB} MiB.")
    try:
        parsed = json.loads(raw)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() in (".json", ".jsonl") or _OPENS_AS_AN_OBJECT.match(raw):
            raise InputError(f"{path} isn't one JSON request: {error}.") from error
        return {"prompt": _as_text(raw, path)}
    try:
        return _as_request(_unwrapped(parsed), path)
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(f"{path}: each message needs a role and content.") from error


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


def _as_request(body: Body, path: Path) -> Body:
    prompt = body.pop("prompt", None)
    if is_messages_request(body):
        return from_messages(body)
    if turns := body.pop("messages", None) or body.get("input"):
        turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
        if system := body.get("system") or body.get("instructions"):
            turns = [{"role": "system", "content": system}, *turns]
        tools = {"tools": list(map(_as_function, body["tools"]))} if body.get("tools") else {}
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
