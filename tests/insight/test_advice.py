"""The divergence finder, `explain`, `probe` and `status --watch`, against a real server."""

import json
import re
import shutil
import signal
import subprocess
from functools import partial

import pytest

from ..support.host import BIN, eventually
from ..support.models import ROOT, model
from ..support.server import Server, free_port, prompt
from .conftest import API_KEY, NAME

ALARM = "prefix cache: reuse lost to an early divergence"
LOST = "pendra_kv_divergence_lost_tokens_total"
NOTHING_SHARED = "Their `model` differs, so they share nothing at all."
DOCUMENT = " ".join((ROOT / "LICENSE").read_text().split()[:500])


def stamped(seed, length):
    return prompt("opening", 14) + prompt(seed, length) + prompt("fixed", 2000)


def test_a_changing_stamp_is_logged_once_and_counted_each_time(server):
    chat = prompt("system", 600)
    for turn in range(3):
        chat += prompt(("turn", turn), 40)
        chat += server.complete(chat).tokens
        server.complete(prompt("system", 600) + prompt(("question", turn), 300))
    server.complete(stamped("first", 9))
    server.complete(stamped("another tenant's", 10), cache_salt="other")
    assert (ALARM in server.log(), server.metrics()[LOST]) == (False, 0)

    server.complete(stamped("second", 11))
    assert server.metrics()[LOST] == 2000
    server.complete(stamped("third", 7))
    assert server.metrics()[LOST] == 4000
    (line,) = [line for line in server.log().splitlines() if ALARM in line]
    assert "at token 14: a section of 11 tokens changed, so 2000 matching tokens" in line
    assert re.search(r"Request cmpl-\S+ parted from cmpl-\S+\. Move", line)
    eventually(lambda: server.host.status().divergence_lost_tokens == 4000)


def chat_at(time, **fields):
    system = {"role": "system", "content": f"You are a lawyer. It is {time}. {DOCUMENT}"}
    return {"messages": [system, {"role": "user", "content": "May I sell it?"}]} | fields


def turns(first, last):
    texts = [DOCUMENT[300 * number :][:300] for number in range(first, last)]
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def explain(server, tmp_path, a, b, *words):
    for name, body in (("a", a), ("b", b)):
        (tmp_path / name).write_text(body if isinstance(body, str) else json.dumps(body))
    return server.host.run("explain", tmp_path / "a", tmp_path / "b", *words).stdout


def test_explain_agrees_with_the_server_and_with_a_local_tokenizer(server, tmp_path):
    a, b = chat_at("Monday"), chat_at("Friday, 13 May")
    found = json.loads(explain(server, tmp_path, a, b, "--url", server.url, "--json"))
    local = explain(server, tmp_path, a, b, "--tokenizer", model("llama"), "--json")
    assert json.loads(local) == found
    assert (found["text_a"], found["text_b"]) == (" Monday", " Friday, 13 May")
    before = server.metrics()[LOST]
    for body in (a, b):
        reply = server.post("/v1/chat/completions", body | {"max_tokens": 1}).json()
    assert found["tokens_b"] == reply["usage"]["prompt_tokens"]
    assert found["lost_tokens"] == server.metrics()[LOST] - before > 500
    said = explain(server, tmp_path, a, b, "--url", f"{server.url}/v1")
    assert f"They part at token {found['position']}, in messages[0] (system)." in said
    assert "Move the text that changes in messages[0] (system) to the last message" in said


@pytest.mark.parametrize(
    ("a", "b", "said"),
    [
        (DOCUMENT, DOCUMENT + "\r\n", "the same tokens"),
        (DOCUMENT, DOCUMENT + " And more.", "Tokens lost: 0"),
        (DOCUMENT + " Why?", DOCUMENT + " How so?", "Tokens lost: 0"),
        (f"Top. {DOCUMENT}", f"Top. {DOCUMENT[1500:]} {DOCUMENT[:1500]}", "another order"),
        (chat_at("noon"), chat_at("noon", cache_salt="a"), "`cache_salt` differs"),
        (turns(0, 5), turns(2, 7), "Earlier turns were dropped"),
        (f"\x1b[2J {DOCUMENT}", f"[red] {DOCUMENT}", r'"\x1b[2J"'),
    ],
    ids=["same", "longer", "new question", "reordered", "salt", "trimmed", "escapes"],
)
def test_explain_names_each_case(server, tmp_path, a, b, said):
    assert said in explain(server, tmp_path, a, b, "--url", server.url)


def reminded(*reminders, **fields):
    """As a coding agent sends it, with a system message after each of its turns."""
    system = [{"type": "text", "text": f"x-anthropic-billing-header: {len(reminders)}"}]
    system += [{"type": "text", "text": "You are"}, {"type": "text", "text": " a lawyer."}]
    messages = [{"role": "user", "content": DOCUMENT}]
    for text in reminders:
        parts = [{"type": "text", "text": text}, {"type": "text", "text": " Mind that."}]
        messages += [{"role": "system", "content": parts}, *turns(0, 3)[1:]]
    return {"model": "model", "max_tokens": 1, "system": system, "messages": messages} | fields


def explained_as_served(server, tmp_path, a, b, *ways):
    """The one result of each way to render, once the Messages route has borne it out."""
    found, *others = (json.loads(explain(server, tmp_path, a, b, *way, "--json")) for way in ways)
    assert others == [found] * len(others)
    salt = {"cache_salt": f"{len(json.dumps([a, b]))}"}
    for body, length in ((a, found["tokens_a"]), (b, found["tokens_b"])):
        usage = server.post("/v1/messages", body | salt).json()["usage"]
        assert sum(n for name, n in usage.items() if name.endswith("input_tokens")) == length
    assert usage["cache_read_input_tokens"] == found["position"] // 32 * 32
    return found


def test_explain_renders_late_system_messages_as_the_server_does(server, tmp_path):
    # Without the key, the render route is closed.
    ways = [("--url", server.url, "--api-key", API_KEY), ("--url", server.url)]
    a, b = reminded("It is Monday."), reminded("It is Friday.", "It rains.")
    found = explained_as_served(server, tmp_path, a, b, *ways)
    assert (found["field"], found["text_b"]) == ("messages[1] (system)", " Friday")
    assert found["position"] > 500
    assert '/v1/messages/render HTTP/1.1" 200' in server.log()


@pytest.mark.slow
@pytest.mark.parametrize(
    "guard",
    [
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}",
        "{{ bos_token + '' }}",  # It takes them, but fails the trial that vLLM gives it.
    ],
    ids=["refusing", "misjudged"],
)
def test_explain_knows_when_vllm_moves_system_messages_to_the_top(host, tmp_path, guard):
    folder = shutil.copytree(model("llama"), tmp_path / "llama")
    (template := folder / "chat_template.jinja").write_text(guard + template.read_text())
    with Server(host, folder, "--no-enable-scale-out") as server:
        assert server.http.post("/v1/messages/render", json=reminded()).status_code == 403
        pairs = [[reminded("It is Monday."), reminded("It is Monday.", "It rains.")]]
        if "raise" in guard:  # Nothing else shows that these aren't chat requests.
            pairs.append([body | {"system": None} for body in pairs[0]])
        for pair in pairs:
            ways = ("--url", server.url), ("--tokenizer", folder)
            found = explained_as_served(server, tmp_path, *pair, *ways)
            assert found["position"] < 32 and found["lost_tokens"] > 500
            assert found["field"] == "messages[4] (system)"
            assert "vLLM moves each late system message to the top" in found["advice"]


def compare_models(server, tmp_path, one, two, *words):
    a, b = ({"prompt": prompt("named", 100), "model": name} for name in (one, two))
    found = json.loads(explain(server, tmp_path, a, b, "--url", server.url, "--json", *words))
    return found["lost_tokens"], found["advice"]


def test_explain_knows_that_two_names_of_one_model_share_their_cache(server, tmp_path):
    server.complete(prompt("named", 100), model=NAME)
    assert server.complete(prompt("named", 100), model="model").reused == 96
    compare = partial(compare_models, server, tmp_path, "model")
    lost, advice = compare(NAME, "--api-key", API_KEY)
    assert (lost, "`model`" in advice) == (0, False)
    assert compare("another", "--api-key", API_KEY) == (100, NOTHING_SHARED)
    assert "if their two `model` names are of one model" in compare(NAME)[1]


@pytest.mark.slow
def test_explain_knows_that_an_adapter_shares_nothing(host, tmp_path):
    adapters = [f"{name}={model('lora1')}" for name in ("one", "two")]
    with Server(host, model("llama"), "--enable-lora", "--lora-modules", *adapters) as server:
        for name in ("model", "one", "two"):
            assert server.complete(prompt("named", 100), model=name).reused == 0
        for names in (("model", "one"), (None, "one"), ("one", "two")):
            assert compare_models(server, tmp_path, *names) == (100, NOTHING_SHARED)
        assert compare_models(server, tmp_path, None, "model")[0] == 0


def check_probes(probes):
    length = probes[0]["prompt_tokens"]
    assert length == pytest.approx(1500, rel=0.1)
    shares = [probe["reused_tokens"] / length for probe in probes]
    assert shares == pytest.approx([0, 1, 1, 0.5, 0, 0.97], abs=0.04)
    for probe in probes:
        ratio = probe["first_token_ms"] / probes[0]["first_token_ms"]
        assert probe["ratio_to_cold"] == pytest.approx(ratio, abs=0.001)


def test_probe_starts_cold_each_time_and_flushes_nothing(server):
    host, words = server.host, ("probe", "--url", server.url)
    server.complete(prompt("someone's"))
    host.settle()
    files = host.files()
    check_probes(host.json(*words, "--api-key", API_KEY)["probes"])
    done = host.run(*words, VLLM_API_KEY=API_KEY)
    assert "6 of 6" in done.stderr and "\x1b" not in done.stderr
    assert " 0 of 1," in next(line for line in done.stdout.splitlines() if line[:7] == "  cold ")
    assert done.stdout.count("█" * 24) >= 1
    assert server.complete_from(prompt("someone's"))[1] == {"gpu": 1024}
    assert host.settle() and host.files() == files


@pytest.mark.slow
def test_probe_works_on_plain_vllm_with_no_usage_details(host):
    with Server(host, model("llama"), "--no-enable-prompt-tokens-details", connector=()) as server:
        check_probes(host.json("probe", "--url", server.url)["probes"])


def test_probe_names_what_stops_it(server):
    for words, named in (
        (("--url", server.url), "wants an API key"),
        (("--url", server.url, "--api-key", API_KEY, "--model", "other"), "does not exist"),
        (("--url", f"127.0.0.1:{free_port()}"), "can't reach"),
    ):
        done = server.host.run("probe", *words, check=False)
        assert (done.returncode, named in done.stderr, "Traceback" in done.stderr) == (1, 1, 0)


def test_status_watch_follows_the_traffic_until_it_is_interrupted(server):
    # A test run in the background would pass on that it ignores Ctrl-C.
    command = ["env", "--default-signal=INT", BIN / "pendra-vllm", "status", "--watch", "--json"]
    with subprocess.Popen(command, env=server.host.env, stdout=subprocess.PIPE) as watch:
        try:
            lookups = lambda: json.loads(watch.stdout.readline())["tiers"]["gpu"]["lookups"]  # noqa: E731
            before = lookups()
            server.complete(prompt("watched", 40))
            eventually(lambda: lookups() == before + 1)
            watch.send_signal(signal.SIGINT)
            assert watch.wait(10) == 0
        finally:
            watch.kill()
    assert NAME.replace("\x1b", r"\x1b") in server.host.run("status").stdout
