"""Renders a request to tokens as a server would: through one, or with a local tokenizer."""

import contextlib
import functools
import json
import os
import sys
from abc import ABC, abstractmethod
from typing import Any

from ...rules.units import printable
from ..output import InputError
from ..remote import Remote, ServerError
from . import messages
from .messages import SAVED, Body, late_system_messages

_TEMPLATE_OPTIONS = (
    "tools documents chat_template chat_template_kwargs reasoning_effort response_format "
    "add_generation_prompt continue_final_message"
).split()
RENDERING = ["prompt", "messages", "add_special_tokens", *_TEMPLATE_OPTIONS]
MESSAGES = "system messages tools tool_choice thinking output_config chat_template_kwargs".split()
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_LATE_SYSTEM = [{"role": role, "content": "t"} for role in ("system", "user") * 2]


class Tokenizer(ABC):
    @abstractmethod
    def _render(self, body: Body) -> list[int]:
        """Of a chat or a completions request."""

    @abstractmethod
    def text(self, tokens: list[int]) -> str: ...

    @functools.cached_property
    @abstractmethod
    def moves_system_messages(self) -> bool:
        """Whether vLLM joins the late ones of a Messages request to the first."""

    @functools.cached_property
    def models(self) -> dict[str, Body]:
        """The served models and adapters by name, where they can be known."""
        return {}

    def as_served(self, body: Body) -> Body:
        """A Messages request may look like a chat. It is one if only that route would take it."""
        in_doubt = SAVED not in body and messages.could_be_messages(body)
        if in_doubt and late_system_messages(body) and self._tried(body) is None:
            with contextlib.suppress(LookupError, TypeError):
                return messages.from_messages(body)
        return body

    def render(self, body: Body) -> list[int]:
        if isinstance(body.get("prompt"), list):
            return list(body["prompt"])
        if SAVED in body:
            if late_system_messages(body) and self.moves_system_messages:
                body = messages.with_system_first(body)
            if body.get("reasoning_effort") == "none" and not self._can_stop_thinking():
                body = body | {"reasoning_effort": "low"}
        return self._render(body)

    def _tried(self, body: Body) -> list[int] | None:
        try:
            return self._render(body)
        except (InputError, ServerError):
            return None

    def _can_stop_thinking(self) -> bool:
        none, *others = (
            self._tried({"messages": _LATE_SYSTEM[-1:], "reasoning_effort": effort})
            for effort in ("none", *_EFFORTS)
        )
        return none is not None and none not in others


class ServersTokenizer(Tokenizer):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def render(self, body: Body) -> list[int]:
        if SAVED in body:
            # This route needs --enable-scale-out, and the API key, which /tokenize doesn't.
            with contextlib.suppress(ServerError):
                return list(self._ask("/v1/messages/render", body[SAVED], "token_ids"))
        return super().render(body)

    def _ask(self, path: str, saved: Body, answer: str) -> Any:
        request = {name: saved[name] for name in MESSAGES if name in saved}
        request |= {"model": next(iter(self.models), ""), "max_tokens": 1, "mm_payload": "none"}
        return self._remote.field(path, request, answer)

    def _render(self, body: Body) -> list[int]:
        request = {name: body[name] for name in RENDERING if body.get(name) is not None}
        return list(self._remote.field("/tokenize", request, "tokens"))

    def text(self, tokens: list[int]) -> str:
        return str(self._remote.field("/detokenize", {"tokens": tokens}, "prompt"))

    @functools.cached_property
    def moves_system_messages(self) -> bool:
        probe = {"messages": _LATE_SYSTEM}
        if (in_place := self._tried(probe)) is None:
            return True
        try:  # vLLM also moves them for some templates that would take them.
            counted: int = self._ask("/v1/messages/count_tokens", probe, "input_tokens")
            return counted != len(in_place)
        except ServerError as error:
            said = f"Late system messages are taken to stay in place: {error}"
            print(printable(said), file=sys.stderr)
            return False

    @functools.cached_property
    def models(self) -> dict[str, Body]:
        with contextlib.suppress(ServerError, LookupError, TypeError):
            return {card["id"]: card for card in self._remote.field("/v1/models", None, "data")}
        return {}


class LocalTokenizer(Tokenizer):
    def __init__(self, name: str) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        try:
            from transformers import AutoTokenizer

            self._tokenizer: Any = AutoTokenizer.from_pretrained(os.path.expanduser(name))
        except (ImportError, OSError, ValueError) as error:
            raise InputError(f"--tokenizer {name} can't be loaded: {error}") from error

    def _render(self, body: Body) -> list[int]:
        if "messages" not in body:
            return list(self._tokenizer.encode(body["prompt"]))
        options = {name: body[name] for name in _TEMPLATE_OPTIONS if body.get(name) is not None}
        options = {"add_generation_prompt": not body.get("continue_final_message")} | options
        if "reasoning_effort" in options:
            options["enable_thinking"] = options["reasoning_effort"] != "none"
        try:
            options |= options.pop("chat_template_kwargs", {})
            turns = list(map(_for_template, body["messages"]))
            text = self._tokenizer.apply_chat_template(turns, tokenize=False, **options)
        except Exception as error:  # A template is a program, and raises what it likes.
            raise InputError(f"the chat template can't render this request: {error}") from error
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    @functools.cached_property
    def moves_system_messages(self) -> bool:
        """By vLLM's own trial, which gives the template none of its usual variables."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        bare = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
        try:
            for tools in (None, list[Body]()):
                template = bare.from_string(self._tokenizer.get_chat_template(tools=tools))
                template.render(messages=_LATE_SYSTEM, add_generation_prompt=False)
        except Exception:
            return True
        return False


def _for_template(turn: Body) -> Body:
    turn = turn | {"content": _plain(turn.get("content"))}
    if "reasoning" in turn:
        turn["reasoning_content"] = turn["reasoning"]
    if calls := turn.get("tool_calls"):
        turn["tool_calls"] = [call | {"function": _parsed(call["function"])} for call in calls]
    return turn


def _parsed(function: Body) -> Body:
    given = function.get("arguments") or {}
    return function | {"arguments": json.loads(given) if isinstance(given, str) else given}


def _plain(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part.get("text") or json.dumps(part) for part in content)
    return str(content or "")
