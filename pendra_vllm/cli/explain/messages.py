"""Anthropic's Messages API, turned into chat as vLLM does it. A test holds the two together."""

import json
from collections.abc import Iterator
from typing import Any

Body = dict[str, Any]
SAVED = "messages_request"  # In a converted body: the request as it was saved.
_ROLES = ("user", "assistant", "system")
_OWN_FIELDS = {"system", "stop_sequences", "thinking", "output_config", "anthropic_version"}
_CHAT_FIELDS = {"response_format", "reasoning_effort", "documents", "add_generation_prompt"}
_KEPT = ("model", "cache_salt", "chat_template_kwargs")
_TOOL_CHANGES = {"tool_addition", "tool_removal"}
_OWN_BLOCKS = {*"image tool_use tool_result tool_reference thinking redacted_thinking".split()}
_OWN_BLOCKS |= _TOOL_CHANGES
_BILLING = "x-anthropic-billing-header"  # It changes with each request, so vLLM drops it.


def _blocks(content: Any) -> list[Body]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _all_blocks(body: Body) -> list[Body]:
    return [block for turn in body["messages"] for block in _blocks(turn.get("content"))]


def could_be_messages(body: Body) -> bool:
    turns = body.get("messages")
    return (
        bool(turns)
        and isinstance(turns, list)
        and _CHAT_FIELDS.isdisjoint(body)
        and all(turn.get("role") in _ROLES and "tool_calls" not in turn for turn in turns)
        and all(block.get("type") in {"text", *_OWN_BLOCKS} for block in _all_blocks(body))
        and not any("function" in tool for tool in body.get("tools", ()))
    )


def is_messages_request(body: Body) -> bool:
    """Whether it also has something that a chat request doesn't."""
    return could_be_messages(body) and (
        not _OWN_FIELDS.isdisjoint(body)
        or any("input_schema" in tool for tool in body.get("tools", ()))
        or any(block["type"] in _OWN_BLOCKS for block in _all_blocks(body))
    )


def from_messages(body: Body) -> Body:
    """With each system message still in its place."""
    turns = [{"role": "system", "content": body.get("system")}, *body["messages"]]
    chat: Body = {name: body[name] for name in _KEPT if name in body}
    chat |= {SAVED: body, "messages": [each for turn in turns for each in _as_chat(turn)]}
    if tools := _tools(body):
        chat["tools"] = tools
    output = body.get("output_config") or {}
    if schema := (output.get("format") or {}).get("schema"):
        named = {"name": "json_schema", "schema": schema}
        chat["response_format"] = {"type": "json_schema", "json_schema": named}
    if (body.get("thinking") or {}).get("type") in ("disabled", "between_tools"):
        chat["reasoning_effort"] = "none"
    elif output.get("effort"):
        chat["reasoning_effort"] = output["effort"]
    return chat


def late_system_messages(body: Body) -> dict[int, Body]:
    turns = enumerate(body.get("messages", ()))
    return {n: turn for n, turn in turns if n and turn["role"] == "system"}


def with_system_first(chat: Body) -> Body:
    text = "".join(turn["content"] for turn in chat["messages"] if turn["role"] == "system")
    rest = [turn for turn in chat["messages"] if turn["role"] != "system"]
    return chat | {"messages": [{"role": "system", "content": text}, *rest]}


def _texts(blocks: list[Body]) -> list[str]:
    return [block.get("text") or "" for block in blocks if block["type"] == "text"]


def system_text(content: Any) -> str:
    return "".join(text for text in _texts(_blocks(content)) if not text.startswith(_BILLING))


def _picture(block: Body) -> Body:
    source = block["source"]
    inline = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
    url = source["url"] if source.get("type") == "url" else inline
    return {"type": "image_url", "image_url": {"url": url}}


def _as_chat(turn: Body) -> Iterator[Body]:
    role, blocks = turn["role"], _blocks(turn["content"])
    if role == "system":
        if text := system_text(blocks):
            yield {"role": role, "content": text}
        return
    message: Body = {"role": role, "content": ""}
    parts = []
    for block in blocks:
        match block["type"]:
            case "text" if block["text"] or isinstance(turn["content"], str):
                parts.append({"type": "text", "text": block["text"]})
            case "image":
                parts.append(_picture(block))
            case "thinking":
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                call = {"name": block["name"], "arguments": json.dumps(block.get("input") or {})}
                calls = message.setdefault("tool_calls", [])
                calls.append({"id": block["id"], "type": "function", "function": call})
            case "tool_result" if role == "user":
                yield from _tool_result(block)
            case "tool_result":
                parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})
    if parts:
        message["content"] = parts[0].get("text", parts) if len(parts) == 1 else parts
    if parts or role != "user":
        yield message


def _tool_result(block: Body) -> Iterator[Body]:
    items = _blocks(block.get("content"))
    text = "\n".join(_texts(items))
    names = [i.get("tool_name") or i["name"] for i in items if i["type"] == "tool_reference"]
    references = [{"type": "tool_reference", "name": name} for name in names]
    content = references + _blocks(text or None) if references else text
    yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}
    if pictures := [_picture(item) for item in items if item["type"] == "image"]:
        yield {"role": "user", "content": pictures}


def _tools(body: Body) -> list[Body]:
    """Those in effect at the end, since system messages may add and remove some."""
    tools, removed = {tool["name"]: tool for tool in body.get("tools", ())}, {}
    for block in _all_blocks(body):
        if block["type"] in _TOOL_CHANGES:
            change = block["tool"]
            tool = change.get("definition") or tools[change["name"]] | {"defer_loading": None}
            tools[tool["name"]], removed[tool["name"]] = tool, block["type"] == "tool_removal"
    return [_as_function(tool) for name, tool in tools.items() if not removed.get(name)]


def _as_function(tool: Body) -> Body:
    schema = dict(tool.get("input_schema") or {})
    schema.setdefault("type", "object")
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": schema}
    options = {key: tool[key] for key in ("strict", "defer_loading") if tool.get(key) is not None}
    return {"type": "function", "function": function | options}
