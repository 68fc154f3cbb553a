"""Request bodies, text files and addresses, as people save and type them."""

import json

import pytest

from pendra_vllm.cli.explain.prompts import MAX_FILE_BYTES, read_all, read_body
from pendra_vllm.cli.output import InputError
from pendra_vllm.cli.remote import root_url

SYSTEM, USER = {"role": "system", "content": "Sé breve."}, {"role": "user", "content": "Hi"}
CHAT = {"messages": [SYSTEM, USER]}


def read(tmp_path, content, name="a.json"):
    (tmp_path / name).write_bytes(content)
    return read_body(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "body",
    [
        CHAT,
        [SYSTEM, USER],
        [CHAT | {"prompt": None, "tools": None}],
        {"custom_id": "1", "body": CHAT},
        {"system": "Sé breve.", "messages": [USER]},
        {"instructions": "Sé breve.", "input": "Hi"},
    ],
)
def test_each_way_to_save_a_chat_gives_the_same_messages(tmp_path, body, encoding):
    text = json.dumps(body, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert read(tmp_path, text.encode(encoding))["messages"] == CHAT["messages"]


@pytest.mark.parametrize("saved", ["a\nb", [1, 2]])
def test_a_prompt_saved_alone_or_among_nulls(tmp_path, saved):
    for body in (saved, {"prompt": saved, "messages": None}):
        assert read(tmp_path, json.dumps(body).encode()) == {"prompt": saved}


def test_tool_calls_of_each_api_give_the_same_chat(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    chat = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    items = [
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "1", "output": "2"},
    ]
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "2"}
    parts = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    for body in (chat, {"input": items}, parts):
        assert read(tmp_path, json.dumps(body).encode())["messages"] == chat


@pytest.mark.parametrize(
    "chat",
    [
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:"}]}]},
        CHAT | {"response_format": {"type": "json_object"}},
        CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}]},
    ],
)
def test_a_chat_is_not_taken_for_a_messages_request_by_one_field(tmp_path, chat):
    body = chat | {"thinking": {"type": "enabled"}}
    assert read(tmp_path, json.dumps(body).encode()) == body


@pytest.mark.parametrize("raw", [b"a\x0cb\nc", b"a\x0cb\r\nc\r\n", b"\xef\xbb\xbfa\x0cb\nc\n"])
def test_text_files_read_alike(tmp_path, raw):
    assert read(tmp_path, raw, "a.txt") == {"prompt": "a\x0cb\nc"}


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.json", b'{"messages": [],}', "line 1 column"),
        ("a.txt", b'{"prompt": "a"}\n{"prompt": "b"}', "isn't one JSON request"),
        ("a.txt", b'{\n  "prompt": "a",\n}', "isn't one JSON request"),
        ("a.txt", b"{'prompt': 'a'}", "isn't one JSON request"),
        ("a.json", b'{"model": "m"}', "no `messages`"),
        ("a.json", b'{"prompt": ["a", "b"]}', "no single `prompt`"),
        ("a.json", b'{"messages": ["Hi"]}', "needs a role"),
        ("a.txt", "Sé".encode("utf-16"), "Save it as UTF-8"),
        ("a.txt", b" \n", "no UTF-8 text"),
        ("a.txt", b"a" * (MAX_FILE_BYTES + 1), "over 16 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, named):
    with pytest.raises(InputError, match=named):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    "typed", ["host:8000", " http://host:8000/ ", "http://host:8000/v1", "host:8000/v1/completions"]
)
def test_addresses_as_people_paste_them(typed):
    assert root_url(typed).rstrip("/") == "http://host:8000"


@pytest.mark.parametrize("typed", ["", "ftp://host", "http://host:port"])
def test_what_is_no_address_is_named(typed):
    with pytest.raises(InputError, match="--url"):
        root_url(typed)


OTHER = {"messages": [USER]}


def read_many(tmp_path, content, name="a.jsonl"):
    (tmp_path / name).write_bytes(content)
    return read_all(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"{json.dumps(CHAT)}\r\n\r\n{json.dumps({'custom_id': '1', 'body': OTHER})}\r\n",
        json.dumps([CHAT, OTHER], indent=2, ensure_ascii=False),
        json.dumps([CHAT["messages"], OTHER["messages"]]),
        f"{json.dumps(CHAT, indent=2)}\n\ufeff{json.dumps(OTHER, indent=2)}",
    ],
)
def test_each_way_to_save_several_requests_gives_the_same(tmp_path, text, encoding):
    assert [each.body for each in read_many(tmp_path, text.encode(encoding))] == [CHAT, OTHER]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ('["a", "b"]', ["a", "b"]),
        ('{"prompt": [[1, 2], [3]]}', [[1, 2], [3]]),
        ('{"url": "/v1/completions", "body": {"prompt": ["a", "b"]}}', ["a", "b"]),
        ('{"like": this} is how to answer', ['{"like": this} is how to answer']),
        ("[1, 2]", [[1, 2]]),
        ('"Quoted," she said.\n', ['"Quoted," she said.']),
        ("1 2 3", ["1 2 3"]),
    ],
)
def test_prompts_saved_alone_or_as_text(tmp_path, text, prompts):
    assert [each.body["prompt"] for each in read_many(tmp_path, text.encode(), "a.txt")] == prompts


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"prompt": "a"}\n{"prompt": "b"', "isn't JSON requests: .* line 2"),
        ('{"prompt": "a"}\n\n{"text": "b"}', "line 3 has no `messages`"),
        ('{"url": "/v1/embeddings", "body": {"input": "a"}}', "no request to generate"),
        ("", "holds no UTF-8 text"),
        ("[]", "has no `messages`"),
        ("[" * 100_000, "isn't JSON requests"),
    ],
)
def test_a_bad_request_among_many_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_many(tmp_path, text.encode())
