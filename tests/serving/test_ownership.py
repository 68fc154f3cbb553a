"""Engines, and kinds of request, that may never use the disk."""

import pytest

from ..support.models import model
from ..support.server import Server, prompt
from .test_private_routes import text

OPERATED = {"PENDRA_OWNERSHIP": "pendra"}


def hits_ram(server, tokens):
    server.complete(tokens)
    server.reset_pool()
    return server.complete_from(tokens)[1] == {"ram": 1024}


@pytest.mark.parametrize("operated_first", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_operated_engine_stays_off_the_disk_beside_one_that_uses_it(host, operated_first):
    order = [OPERATED, {}] if operated_first else [{}, OPERATED]
    servers = [Server(host, model("llama"), env=env) for env in order]
    operated, own = servers if operated_first else reversed(servers)
    assert hits_ram(own, prompt("own"))
    host.settle()
    files = host.files()
    assert files
    assert hits_ram(operated, prompt("operated"))
    assert operated.metrics()["pendra_kv_lookups_total:disk"] == 0

    host.restart_keeper()
    assert host.files() == files
    own.reset_pool()
    assert operated.complete(prompt("own")).reused == 0, "it doesn't read the disk either"
    assert own.complete(prompt("operated"), cache_salt="pendra-private").reused == 0
    host.shut_down()
    assert host.files() == files


@pytest.mark.slow
def test_the_keepers_own_variables_bind_every_engine(host):
    host.start_keeper(**OPERATED)
    with Server(host, model("llama"), env={"PENDRA_KV_CACHE": "memory+nvme"}) as server:
        assert hits_ram(server, prompt("bound"))
    host.shut_down()
    assert not host.cache_dir.exists()


def test_private_all_keeps_unmarked_requests_off_the_disk(host):
    with Server(host, model("llama"), env={"PENDRA_KV_PRIVATE": "ALL"}) as server:
        assert hits_ram(server, prompt("all"))
    host.shut_down()
    assert not host.files()


def test_an_operated_engine_saves_when_someone_asks_for_the_disk(host):
    with Server(
        host, model("llama"), env=OPERATED | {"PENDRA_KV_CACHE": "Memory + NVMe"}
    ) as server:
        server.complete(prompt("asked"))
        host.settle()
    assert host.files()


def pair(words):
    return {"text_1": "cat", "text_2": words}


def ranking(words):
    return {"query": "cat", "documents": [words]}


POOLING = {
    "embed": {
        "/v1/embeddings": lambda words: {"input": words},
        "/v2/embed": lambda words: {"texts": [words]},
        "/pooling": lambda words: {"input": words, "task": "embed"},
        "/invocations": lambda words: {"input": words},
        **dict.fromkeys(["/score", "/v1/score"], pair),
        **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], ranking),
    },
    "classify": {"/classify": lambda words: {"input": words}},
}


@pytest.mark.parametrize("task", POOLING)
def test_pooling_requests_are_always_private(host, task):
    # A classifier's head isn't in the checkpoint, so it is read from two tokens' rows.
    head = '{"classifier_from_token": ["no", "yes"], "method": "from_2_way_softmax"}'
    flags = ["--runner", "pooling", "--convert", task]
    flags += ["--hf-overrides", head] if task == "classify" else []
    with Server(host, model("llama"), *flags) as server:
        for path, body in POOLING[task].items():
            request = {"model": "model"} | body(text(path))
            server.post(path, request)
            server.reset_pool()
            before = server.reused()["ram"]
            server.post(path, request)
            assert (after := server.reused())["ram"] >= before + 128, path
            server.post(path, request | {"cache_salt": "a tenant"})
            assert server.reused() == after, path
    host.shut_down()
    assert not host.files()


@pytest.mark.slow
def test_behind_the_rust_front_end_every_request_is_private(host):
    env = {"VLLM_USE_RUST_FRONTEND": "1"}
    with Server(host, model("llama"), env=env) as server:
        server.complete(prompt("rust"))
        server.reset_pool()
        assert server.complete(prompt("rust")).reused == 1024
        assert "can't see private markers" in server.log()
    host.shut_down()
    assert not host.files()
