"""`requests`, `status`, `warm` and `ls` on real servers, and a start that finds other copies."""

import json
import os
import pty
import re
import subprocess

import pytest

from pendra_vllm import __version__

from ..support.host import eventually
from ..support.models import model
from ..support.server import Server, prompt
from .conftest import API_KEY
from .test_advice import DOCUMENT

BLOCK_BYTES = 32 * 4096


def asked(server, id, tokens, **fields):
    """Its record, from the command."""
    server.complete(tokens, {"X-Request-Id": id}, **fields)
    (found,) = eventually(lambda: server.host.json("requests", id)["requests"])
    return found["reused_tokens"], found["missed_tokens"]


def warm(server, *words):
    words = ("warm", *words, "--url", server.url, "--json")
    done = server.host.run(*words, check=False, VLLM_API_KEY=API_KEY)
    return done.returncode, json.loads(done.stdout) if done.stdout else done.stderr


def test_each_request_is_explained_to_the_operator_alone(server):
    host, tokens = server.host, prompt("explained")
    assert asked(server, "first[bold]", prompt("one", 9) + tokens) == ({}, {"new": 1039})
    assert asked(server, "again", prompt("one", 9) + tokens) == ({"gpu": 1024}, {"new": 15})
    assert asked(server, "stamped", prompt("two", 11) + tokens)[1] == {"diverged": 1030, "new": 11}
    found = host.status().engines[0].divergences[-1]
    assert "stamped" in found.request and "again" in found.earlier_request

    body = {"model": "model", "prompt": prompt("three", 7) + tokens, "max_tokens": 1, "n": 2}
    reply = server.post("/v1/completions", body | {"temperature": 1})
    assert "diverged" not in reply.text + str(reply.headers)
    eventually(lambda: len(host.json("requests", reply.json()["id"])["requests"]) == 2)
    assert "first[bold]" in host.run("requests").stdout.replace("\n", "")
    assert "1,030 diverged: a short change" in host.run("requests", "stamped").stdout
    absent = host.run("requests", "never sent", check=False)
    assert (absent.returncode, "No request has 'never sent'" in absent.stderr) == (1, True)

    server.check_token_sum()
    status, text = host.json("status"), host.run("status").stdout
    assert status["prompt_tokens"] == server.metrics()["vllm:prompt_tokens_total"]
    assert status["token_hit_rate"] == sum(server.reused().values()) / status["prompt_tokens"]
    assert re.search(r"Token hit rate: [\d.]+% of .*(\n +[\d.]+% \w+: .*){2}", text)
    assert f"port {server.port})" in text
    assert host.run("--version").stdout == f"pendra-vllm {__version__}\n"
    line = eventually(lambda: re.search("KV Transfer metrics: .*", server.log()))[0]
    assert "Pendra tokens missed=" in line and len(line) < 200 and "('" not in line


def test_warm_sends_each_kind_of_prompt_as_its_traffic_will(server, tmp_path):
    def chat(name, **fields):
        system = {"role": "system", "content": f"{name}. {DOCUMENT}"}
        return {"model": "model", "messages": [system, {"role": "user", "content": "Hi"}]} | fields

    messages = {"system": f"Messages. {DOCUMENT}", "messages": chat("")["messages"][1:]}
    lines = [chat("Chat", stream=True, n=3), {"body": chat("Batch", cache_salt="s")}, messages]
    (tmp_path / "a.jsonl").write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    (tmp_path / "b.txt").write_text(f"Text. {DOCUMENT}\n")
    files = tmp_path / "a.jsonl", tmp_path / "b.txt"
    code, result = warm(server, *files, "--as-system", "--keep", "2 days")
    assert (code, result["prompts"], result["seconds"]) == (0, 4, 86_400), "the ttl is a day"
    assert result["kept_tokens"] == dict.fromkeys(("ram", "disk"), result["tokens"])

    def kept():
        return sum(x["kept_bytes"] for x in server.host.json("ls")["copies"] if x["tier"] == "ram")

    server.host.settle()
    assert kept() // BLOCK_BYTES - result["tokens"] // 32 in (0, 1), "the text went twice"
    server.reset_pool()
    for body in (chat("Chat"), chat("Batch", cache_salt="s"), chat("Messages"), chat("Text")):
        usage = server.post("/v1/chat/completions", body | {"max_tokens": 1}).json()["usage"]
        assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] < 48
    assert warm(server, *files, "--as-system", "--keep", "0")[0] == 0
    assert kept() == 0


def test_warm_keeps_a_marker_shows_progress_and_names_what_failed(server, tmp_path):
    host, file = server.host, tmp_path / "a.jsonl"
    private = {"body": {"prompt": prompt("warmed in private")}, "pendra_private": True}
    file.write_text(f"{json.dumps(private)}\n\n{json.dumps({'prompt': prompt('long', 5000)})}")
    written = host.settle().disk_written_bytes
    code, result = warm(server, file)
    assert (code, result["kept_tokens"]) == (1, {"ram": 1024, "disk": 0})
    assert re.search("a.jsonl, line 3: .* 400: .*4096", result["problems"][0])
    assert host.settle().disk_written_bytes == written

    file.write_text(json.dumps(private))
    ours, theirs = pty.openpty()
    command = [host.programs / "pendra-vllm", "warm", file, "--url", server.url, "--keep", "1s"]
    env = host.env | {"VLLM_API_KEY": API_KEY, "TERM": "xterm"}
    with open(ours, "rb", 0) as terminal:
        said = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=theirs, check=True)
        os.close(theirs)
        assert re.search("Warming.*1/1", terminal.read(65536).decode())
    assert b"1,024 tokens in RAM and 0 on disk" in said.stdout
    assert warm(server, file, "--keep", "24") == (
        2,
        "pendra-vllm: --keep '24': it takes a duration with its unit (24h), or 0.\n",
    )


@pytest.mark.parametrize("value", ["soon", -1, True, [], 1e400, 10**30])
def test_a_keep_that_makes_no_sense_is_served_and_told_so(server, value):
    body = {"model": "model", "prompt": prompt("odd keep", 40), "max_tokens": 1}
    body = json.dumps(body | {"kv_transfer_params": {"pendra_keep": value}})
    headers = {"Content-Type": "application/json"}
    reply = server.http.post("/v1/completions", content=body, headers=headers)
    refused = reply.status_code == 400  # By vLLM, where its own encoding can't carry the number.
    assert (
        refused or "takes seconds" in reply.json()["kv_transfer_params"]["pendra_kept"]["problem"]
    )
    assert not server.host.status().engines[0].problem


def test_a_start_names_the_copies_it_cannot_use_and_a_cap_shields_a_tenant(server):
    host, tokens = server.host, prompt("saved at 32")
    server.complete(tokens)
    host.settle()
    host.home.settings_file.write_text("disk_cap = 4GB")
    with Server(host, model("llama"), "--block-size", "64") as second:
        said = eventually(lambda: re.search("this engine can't use, .*", second.log()))[0]
        assert re.search(r"MiB in RAM and [\d.]+ MiB on disk: block size 32 → 64\. Another", said)
        longer = tokens + prompt("more", 200)
        assert asked(second, "at 64", longer) == ({}, {"incompatible": 1024, "new": 206})
        second.check_token_sum()
    assert "Its running engine can't use these: block size 64 → 32." in host.run("ls").stdout
    host.run("clear", "--stale")
    assert {x["usable"] for x in host.json("ls")["copies"]} == {True}

    host.run("clear")
    for key, value in {"ram": "24MiB", "disk_cap": "24MiB", "tenant_cap": "50%"}.items():
        host.run("config", "set", key, value)
    server.complete(tokens, cache_salt="quiet")
    for number in range(9):
        server.complete(prompt(("document", number)), cache_salt="flood")
        host.settle()
    server.reset_pool()
    assert asked(server, "quiet", tokens, cache_salt="quiet")[0] == {"ram": 1024}
    assert asked(server, "flood", prompt(("document", 0)), cache_salt="flood")[1]["evicted"] == 1024
    host.home.settings_file.write_text("disk_cap = 4GB")
    host.restart_keeper()
    server.reset_pool()
    assert server.complete_from(tokens, cache_salt="quiet")[1] == {"disk": 1024}
