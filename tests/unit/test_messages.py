"""The command line can't load vLLM, so it has its own copy of the Messages conversion."""

import json
import shutil

import pytest
from vllm.config import ModelConfig
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.renderers.chat_utils.chat_message import parse_chat_messages

from pendra_vllm.cli.explain.messages import from_messages, with_system_first
from pendra_vllm.cli.explain.prompts import read_body
from pendra_vllm.cli.explain.tokenizers import LocalTokenizer

from ..support.models import model


def text(*texts):
    return [{"type": "text", "text": each} for each in texts]


def tool(name, **fields):
    return {"name": name, "input_schema": {"properties": {}}} | fields


def change(kind, **tool):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference"} | tool}


def result(id, content):
    return {"type": "tool_result", "tool_use_id": id, "content": content}


def request(*turns, **fields):
    messages = [{"role": role, "content": content} for role, content in turns]
    return {"model": "m", "max_tokens": 1, "messages": messages} | fields


USES = [{"type": "tool_use", "id": id, "name": "f", "input": {"é": id}} for id in "12"]
AGENT = request(
    ("user", text("Hi", "", "there")),
    ("system", text("x-anthropic-billing-header: 2", "Late", "r.")),
    ("assistant", [{"type": "thinking", "thinking": "Hm."}, *text("Wait."), *USES]),
    ("user", [*text("Go on."), result("1", "A"), result("2", text("B", "C"))]),
    ("system", [change("removal", name="g"), change("addition", name="h")]),
    ("system", [change("addition", type="tool_definition", definition=tool("i")), *text("Last.")]),
    ("user", ""),
    system=text("x-anthropic-billing-header: 1", "Be", " brief."),
    tools=[tool("f", description="F", strict=True), tool("g"), tool("h", defer_loading=True)],
    thinking={"type": "disabled"},
)
PICTURES = [
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    {"type": "image", "source": {"type": "url", "url": "data:image/png;base64,BBBB"}},
]
MEDIA = request(
    ("user", PICTURES[:1]),
    ("assistant", [result("1", "A"), {"type": "redacted_thinking", "data": "?"}]),
    ("user", [result("2", [*PICTURES, {"type": "tool_reference", "tool_name": "f"}, *text("B")])]),
    system="Be brief.",
    output_config={"effort": "high", "format": {"schema": {"type": "object"}}},
)


def converted_by_vllm(body, merge):
    return AnthropicServingMessages.to_chat_completion_request(
        AnthropicMessagesRequest(**body), merge_inline_system=merge
    )


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("body", [AGENT, MEDIA], ids=["agent", "media"])
def test_the_conversion_is_vllms(body, merge):
    ours, vllms = from_messages(body), converted_by_vllm(body, merge)
    ours = with_system_first(ours) if merge else ours
    names = {"messages", "tools", "reasoning_effort", "response_format"}
    same = type(vllms)(**{name: ours[name] for name in names & ours.keys()})
    assert same.model_dump(include=names) == vllms.model_dump(include=names)


TEMPLATE = """{{ tools and tools | tojson }} {{ enable_thinking }} {{ reasoning_effort }}
{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }} {{ m.content }}
{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"""
STRICT = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}"


@pytest.mark.parametrize(
    ("guard", "merge"), [("", False), (STRICT, True), ("{{ bos_token + '' }}", True)]
)
def test_a_local_tokenizer_gives_the_template_what_vllm_would(tmp_path, guard, merge):
    template = guard + TEMPLATE
    assert AnthropicServingMessages._detect_merge_inline_system(template) == merge
    ignored = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(model("llama"), tmp_path / "llama", ignore=ignored)
    (folder / "chat_template.jinja").write_text(template)
    (saved := tmp_path / "a.json").write_text(json.dumps(AGENT))
    tokenizer, chat = LocalTokenizer(str(folder)), converted_by_vllm(AGENT, merge)

    turns, *_ = parse_chat_messages(chat.messages, ModelConfig(str(model("llama"))), "string")
    expected = tokenizer._tokenizer.apply_chat_template(
        turns,
        [each.model_dump() for each in chat.tools],
        tokenize=False,
        reasoning_effort=chat.reasoning_effort,
        enable_thinking=False,
    )
    assert tokenizer.text(tokenizer.render(read_body(saved))) == expected
