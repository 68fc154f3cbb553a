"""`pendra-vllm advise`, through a real keeper."""

import pytest

from pendra_vllm.ipc import protocol as p

from ..support.borrower import BLOCK, Borrower, keys_of
from ..support.host import eventually


def said(host):
    return {note["code"]: note["text"] for note in host.json("advise")["notes"]}


def test_with_no_keeper_it_says_so(host):
    assert "No keeper is running" in host.run("advise").stdout
    answer = host.json("advise")
    assert (answer["seen"], answer["rows"], answer["notes"][0]["code"]) == (None, [], "no_keeper")


def test_it_forecasts_once_it_has_seen_enough(host):
    host.start_keeper(PENDRA_KV_RAM=f"{100 * BLOCK}B")
    prompts = [keys_of(number, 10) for number in range(25)]
    with Borrower(host) as engine:
        tiers = {"gpu": p.TierStatus(limit_bytes=100 * BLOCK)}
        engine.connection.notify(p.Report(0, tiers, "standard", None, None, p.Footprint()))
        for turn in range(200):
            if turn == 25:
                assert host.json("advise")["rows"] == []
                assert "Too little traffic to tell: 25 requests" in host.run("advise").stdout
            engine.use(prompts[turn % 25], private=True, reused=0)
    answer = host.json("advise")  # The engine has gone.
    reuse = {(row["tier"], row["factor"]): row["reuse"] for row in answer["rows"]}
    assert reuse["ram", 1] == reuse["disk", 4] == 0
    assert reuse["ram", 2] == pytest.approx(175 / 200)
    text = host.run("advise").stdout
    assert "87.5%" in text and "Too little traffic to tell" not in text
    assert "`pendra-vllm config set ram 50MiB`" in text
    host.run("config", "set", "disk_cap", "8GB")
    with Borrower(host):
        eventually(lambda: "too_little_traffic" in said(host))


def test_it_says_when_the_disk_cap_is_too_small_to_add_to_ram(host):
    host.start_keeper(PENDRA_KV_RAM="64MiB")
    assert "disk_too_small" not in said(host)
    host.run("config", "set", "disk_cap", "50MB")
    assert "47.7 MiB, is too small to add to RAM" in said(host)["disk_too_small"]


def test_it_says_when_the_write_budget_binds(host):
    host.start_keeper(PENDRA_KV_RAM="64MiB", PENDRA_KV_DISK_WRITES="4MB")
    with Borrower(host) as engine:
        assert "write_budget" not in said(host)
        engine.store(keys_of("long", 40))
        host.settle()
        assert "Raise disk_writes" in said(host)["write_budget"]
