"""Renders a request to tokens as a server would: through one, or with a local tokenizer."""

import json
import os
from typing import Any, Protocol

from .output import InputError
from .prompts import Body
from .remote import Remote

_TEMPLATE_OPTIONS = (
    "tools documents chat_template chat_template_kwargs reasoning_effort response_format "
    "add_generation_prompt continue_final_message"
).split()
_RENDERING = ["prompt", "messages", "add_special_tokens", *_TEMPLATE_OPTIONS]


class Tokenizer(Protocol):
    def render(self, body: Body) -> list[int]: ...
    def text(self, tokens: list[int]) -> str: ...


class ServersTokenizer:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def render(self, body: Body) -> list[int]:
        request = {name: body[name] for name in _RENDERING if body.get(name) is not None}
        return list(self._remote.field("/tokenize", request, "tokens"))

    def text(self, tokens: list[int]) -> str:
        return str(self._remote.field("/detokenize", {"tokens": tokens}, "prompt"))


class LocalTokenizer:
    def __init__(self, name: str) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        try:
            from transformers import AutoTokenizer

            self._tokenizer: Any = AutoTokenizer.from_pretrained(os.path.expanduser(name))
        except (ImportError, OSError, ValueError) as error:
            raise InputError(f"--tokenizer {name} can't be loaded: {error}") from error

    def render(self, body: Body) -> list[int]:
        if "messages" not in body:
            return list(self._tokenizer.encode(body["prompt"]))
        options = {name: body[name] for name in _TEMPLATE_OPTIONS if body.get(name) is not None}
        options = {"add_generation_prompt": not body.get("continue_final_message")} | options
        try:
            options |= options.pop("chat_template_kwargs", {})
            turns = [turn | {"content": _plain(turn.get("content"))} for turn in body["messages"]]
            text = self._tokenizer.apply_chat_template(turns, tokenize=False, **options)
        except Exception as error:  # A template is a program, and raises what it likes.
            raise InputError(f"the chat template can't render this request: {error}") from error
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))


def _plain(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part.get("text") or json.dumps(part) for part in content)
    return str(content or "")
