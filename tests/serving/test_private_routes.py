"""Each marker on each route keeps a request off the disk, and lets it hit RAM."""

import asyncio
import json
import random
from types import SimpleNamespace

import pytest

from pendra_vllm.engine.frontend import guard

from ..support.models import model
from ..support.server import Server, prompt

PARAMS = {"kv_transfer_params": {"pendra_private": True}}
MARKERS = {
    "params": PARAMS,
    "salt": {"cache_salt": "pendra-private-tenant"},
    "top level": {"pendra_private": True},
    "xargs": {"vllm_xargs": {"pendra_private": 1}},
    "extra_body": {"extra_body": PARAMS},
    "false as text": {"kv_transfer_params": {"pendra_private": "false"}},
    "zero": {"kv_transfer_params": {"pendra_private": 0}},
    "null": {"kv_transfer_params": {"pendra_private": None}},
}
MISPLACED = {"top level", "xargs", "extra_body"}
NO_EXTRA_FIELDS = {"decisions", "systemone"}
JSON = {"content-type": "application/json"}
BEAMS = {"use_beam_search": True, "n": 2}


def text(seed):
    generator = random.Random(str(seed))
    return " ".join(generator.choices("red blue green cat dog tree sun rain".split(), k=150))


def chat(words):
    return {"messages": [{"role": "user", "content": words}], "max_tokens": 2}


def completion(words):
    return {"prompt": words, "max_tokens": 2}


def response(words):
    return {"input": words, "max_output_tokens": 2}


def tokens_in(words):
    return {"token_ids": prompt(words, 150), "sampling_params": {"max_tokens": 2}}


def decision(words):
    return {"input": words, "questions": [{"type": "predicate", "instructions": "Is it red?"}]}


def structured_decision(words):
    question = {"type": "choice", "instructions": "Which?", "criteria": {"red": "", "blue": ""}}
    return {"state": words, "questions": {"colour": question}}


ROUTES = {
    "chat": ("/v1/chat/completions", chat),
    "chat, streamed": ("/v1/chat/completions", lambda w: chat(w) | {"stream": True}),
    "chat, n=3": ("/v1/chat/completions", lambda w: chat(w) | {"n": 3}),
    "chat, beams": ("/v1/chat/completions", lambda w: chat(w) | BEAMS),
    "completion": ("/v1/completions", completion),
    "completion, n=3": ("/v1/completions", lambda w: completion(w) | {"n": 3}),
    "completion, beams": ("/v1/completions", lambda w: completion(w) | BEAMS),
    "completion, two prompts": ("/v1/completions", lambda w: completion([w, "So " + w])),
    "batch": (
        "/v1/chat/completions/batch",
        lambda w: chat(w) | {"messages": [chat(w)["messages"]]},
    ),
    "responses": ("/v1/responses", response),
    "responses, streamed": ("/v1/responses", lambda w: response(w) | {"stream": True}),
    "messages": ("/v1/messages", chat),
    "generate": ("/inference/v1/generate", tokens_in),
    "cohere": ("/cohere/v2/chat", chat),
    "generative scoring": (
        "/generative_scoring",
        lambda w: {"query": w, "items": ["cat"], "label_token_ids": [100, 101]},
    ),
    "decisions": ("/v1/decisions", decision),
    "systemone": ("/v1/systemone", structured_decision),
    "invocations": ("/invocations", chat),
    "chat render": ("/v1/chat/completions/render", chat),
    "completion render": ("/v1/completions/render", completion),
    "messages render": ("/v1/messages/render", chat),
    "responses render": ("/v1/responses/render", response),
    "cohere render": ("/cohere/v2/chat/render", chat),
}


@pytest.fixture(scope="module")
def server(shared_host):
    env = {"VLLM_ENABLE_COHERE_API": "1"}
    server = Server(shared_host, model("qwen3"), "--enable-scale-out", env=env)
    server.post("/v1/chat/completions", {"model": "model"} | chat("Hi"))
    return server


def send(server, path, body):
    reply = server.http.post(path, json={"model": "model"} | body)
    if path.endswith("/render") and reply.status_code == 200:
        rendered = reply.json()
        rendered = rendered[0] if isinstance(rendered, list) else rendered
        return server.http.post("/inference/v1/generate", json=rendered)
    return reply


@pytest.mark.parametrize("route", ROUTES)
def test_markers_keep_a_request_off_the_disk(server, route):
    host, (path, body) = server.host, ROUTES[route]
    host.settle()
    files, sent = host.files(), []
    for name, marker in MARKERS.items():
        request = body(text((route, name))) | marker
        reply = send(server, path, request)
        if reply.status_code == 400 and (name in MISPLACED or route in NO_EXTRA_FIELDS):
            continue
        assert reply.status_code == 200, (name, reply.text)
        sent.append(request)
    assert sent
    host.settle()
    for request in sent:
        server.reset_pool()
        before = server.reused()["ram"]
        send(server, path, request)
        assert server.reused()["ram"] >= before + 128
    host.settle()
    assert host.files() == files

    assert send(server, path, body(text((route, "public")))).status_code == 200
    host.settle()
    assert host.files().keys() > files.keys(), "without a marker, this route does save"


@pytest.mark.parametrize("route", ROUTES)
def test_tenants_share_nothing_on_any_route(server, route):
    path, body = ROUTES[route]

    def reused(**salt):
        server.reset_pool()
        before = server.reused()["ram"]
        reply = send(server, path, body(text((route, "tenants"))) | salt)
        assert reply.status_code == 200, reply.text
        server.finish_stores()
        return server.reused()["ram"] - before

    assert reused(cache_salt="acme") < 128
    assert reused(cache_salt="acme") >= 128
    assert reused() < 128


@pytest.mark.parametrize("path", ["/cohere/v2/chat", "/cohere/v2/chat/render"])
def test_a_salt_that_we_carry_is_checked_as_vllm_checks_one(server, path):
    for salt in ("", 7, "a/b"):
        reply = send(server, path, chat("Hi") | {"cache_salt": salt})
        assert (reply.status_code, "cache_salt" in reply.text) == (400, True)


@pytest.mark.parametrize("junk", ["x", "", 0, 1, [], [{"pendra_private": True}], True, False])
def test_params_that_are_no_object_get_a_400(server, junk):
    misshapen = {"kv_transfer_params": junk}
    for path, body in ROUTES.values():
        for marker in (misshapen, {"vllm_xargs": misshapen}):
            reply = send(server, path, body("Hi") | marker)
            assert reply.status_code == 400
            assert "kv_transfer_params must be an object" in reply.text


def test_a_marker_holds_however_its_json_is_spelt(server):
    server.host.settle()
    files = server.host.files()
    spellings = [
        lambda body: body.replace("pendra", "\\u0070endra").encode(),
        lambda body: body.encode("utf-16"),
        lambda body: body.encode("utf-8-sig"),
        lambda body: body.replace('"max_tokens"', '"unread": NaN, "max_tokens"').encode(),
    ]
    for number, spell in enumerate(spellings):
        body = json.dumps({"model": "model"} | completion(text(number)) | BEAMS | PARAMS)
        server.post("/v1/completions", content=spell(body), headers=JSON)
    forged = {"vllm_xargs": {guard.VERDICT: "public"}, "pendra_private": True}
    server.complete(prompt("forged"), **forged)
    server.host.settle()
    assert server.host.files() == files


def with_text(body, fields):
    """For what no dict can hold."""
    return json.dumps({"model": "model"} | body)[:-1] + f", {fields}}}"


def in_batch(words, fields):
    return chat(words) | {"messages": [[{"role": "user", "content": words} | fields]]}


def in_part(words, fields):
    return chat([words, {"type": "text", "text": "."} | fields])


# Each takes the words and a value, and gives a path, a body, and perhaps headers.
CHAT = "/v1/chat/completions"
PLACES = {
    "a batch's message": lambda w, v: (CHAT + "/batch", in_batch(w, {"pendra_private": v})),
    "a part after a string": lambda w, v: (CHAT, in_part(w, {"pendra_private": v})),
    "a query, in capitals": lambda w, v: (f"{CHAT}?PENDRA_PRIVATE={json.dumps(v)}", chat(w)),
    "a query, encoded": lambda w, v: (f"{CHAT}?%70endra_private={json.dumps(v)}", chat(w)),
    "a header": lambda w, v: (CHAT, chat(w), ("X-Pendra-Private", json.dumps(v))),
    "JSON text": lambda w, v: (CHAT, chat(w) | {"extra_body": json.dumps({"pendra_private": v})}),
    "LMCache's": lambda w, v: (CHAT, chat(w) | {"kv_transfer_params": {"lmcache.skip_save": v}}),
    "OpenAI's": lambda w, v: (
        "/v1/responses",
        response(w) | {"prompt_cache_retention": "in-memory" if v else "24h"},
    ),
    "a repeated key": lambda w, v: (
        CHAT,
        with_text(
            chat(w) | {"kv_transfer_params": {"pendra_private": v}}, '"kv_transfer_params": null'
        ),
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_marker_holds_wherever_it_stands_and_a_false_there_is_public(server, place):
    for value in (True, False):
        server.host.settle()
        files = server.host.files()
        path, body, *headers = PLACES[place](text((place, value)), value)
        content = body if isinstance(body, str) else json.dumps({"model": "model"} | body)
        server.post(path, content=content, headers=JSON | dict(headers))
        server.host.settle()
        assert (server.host.files() == files) is value


def test_a_render_answer_carries_a_marker_from_the_query_or_another_encoding(server):
    body = {"model": "model"} | chat("Hi")
    for query, content in (
        ("?Pendra-Private=1", json.dumps(body)),
        ("", json.dumps(body | {"lmcache.skip_save": True}).encode("utf-16")),
    ):
        answer = server.post(f"{CHAT}/render{query}", content=content, headers=JSON).json()
        assert answer["kv_transfer_params"] == PARAMS["kv_transfer_params"]


def test_a_deeply_nested_render_body_gets_vllms_own_answer(server):
    def status(depth, marked):
        fields = f'"pendra_private": {marked}, "deep": ' + "[" * depth + "]" * depth
        content = with_text(chat("Hi"), fields)
        return server.http.post(CHAT + "/render", content=content, headers=JSON).status_code

    depths = [100, *range(900, 1000), 5000]
    marked = [status(depth, "true") for depth in depths]
    assert marked == [status(depth, "false") for depth in depths]
    assert set(marked) == {200, 400}


def test_a_plain_false_is_public(server):
    server.host.settle()
    files = server.host.files()
    server.complete(prompt("false"), kv_transfer_params={"pendra_private": False})
    server.host.settle()
    assert server.host.files().keys() > files.keys()


def test_a_private_request_neither_reads_nor_refreshes_a_saved_prompt(server):
    host, tokens = server.host, prompt("saved in public")
    cold = server.complete(tokens)
    host.restart_keeper()
    server.reset_pool()
    times = {path: (path.stat().st_atime_ns, path.stat().st_mtime_ns) for path in host.files()}
    lookups = server.metrics()["pendra_kv_lookups_total:disk"]
    private = server.complete(tokens, **PARAMS)
    assert private.reused == 0
    assert private.agrees_with(cold)
    assert server.metrics()["pendra_kv_lookups_total:disk"] == lookups
    host.restart_keeper()
    assert {p: (p.stat().st_atime_ns, p.stat().st_mtime_ns) for p in host.files()} == times
    server.reset_pool()
    assert server.complete_from(tokens)[1] == {"disk": 1024}


def test_only_a_public_request_with_the_same_tokens_makes_a_copy_savable(server):
    host, tokens = server.host, prompt("shared opening")
    server.complete(tokens, **PARAMS)
    server.complete(tokens[:330] + prompt("public ending", 20))
    host.restart_keeper()
    server.reset_pool()
    assert server.complete_from(tokens)[1] == {"disk": 320}


def test_nothing_private_is_written_at_shutdown(server):
    host = server.host
    host.settle()
    files = host.files()
    for name, marker in MARKERS.items():
        server.complete(prompt(("last", name)), **marker)
    assert host.settle().tiers["ram"].held_bytes >= len(MARKERS) * 1024 * 4096
    host.shut_down()
    assert host.files() == files


@pytest.mark.parametrize(
    ("kind", "path", "expected"),
    [
        ("http", "/v1/audio/transcriptions", "private"),
        ("http", "/v1/audio/translations", "private"),
        ("websocket", "/v1/realtime", "private"),
        ("http", "/v1/completions", "public"),
    ],
)
def test_audio_routes_are_private(kind, path, expected):
    """At the guard: no speech model that takes a connector is small enough to serve here."""
    verdicts = []

    async def app(*_):
        guard.attach_verdict(params := SimpleNamespace(extra_args=None))
        verdicts.append(params.extra_args[guard.VERDICT])

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    scope = {"type": kind, "method": "POST", "path": path, "query_string": b""}
    asyncio.run(guard.MarkerGuard(app)(scope, receive, None))
    assert verdicts == [expected]
