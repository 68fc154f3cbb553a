"""Why tokens miss, and what is kept: vLLM's real scheduler over a real keeper."""

import contextlib
import time
from collections import Counter

import pytest

from pendra_vllm.admin import inventory, reasons
from pendra_vllm.admin.clear import clear
from pendra_vllm.ipc.protocol import Clear
from pendra_vllm.rules.keys import salt_digest

from ..support.host import eventually
from ..support.releases import needs, since
from .test_layouts import CASES, HIT, LENGTH, prompt
from .test_spilling import PLAIN, fit_ram, flood, host, reused, set_to  # noqa: F401

TAIL = {"new": LENGTH - HIT}
pytestmark = pytest.mark.usefixtures("host")


@pytest.fixture
def run(start):
    """Checks at the end that every prompt token that vLLM counted has a tier or a reason."""

    @contextlib.contextmanager
    def run(**case):
        with start(**case) as engine:
            update, counted = engine.scheduler.update_from_output, Counter()

            def count(*args):
                for outputs in (found := update(*args)).values():
                    prefills = (output.prefill_stats for output in outputs.outputs)
                    counted["tokens"] += sum(x.num_prompt_tokens for x in prefills if x)
                return found

            engine.scheduler.update_from_output, engine.checks_whole_pool = count, False
            yield engine
            stats = engine.connector.side.session.stats
            ours = sum(x.reused_tokens for x in stats.tiers.values())
            assert ours + sum(stats.missed_tokens.values()) == counted["tokens"] > 0

    return run


def why(engine, tokens, **options):
    missed = engine.connector.side.session.stats.missed_tokens
    before = Counter(missed)
    reused(engine, tokens, **options)
    return dict(Counter(missed) - before)


def hint(action, **payload):
    from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

    return {"kv_hints": KvHintsEnvelope("0.1", "m", [KvHintAction("a", action, "1", payload)])}


@pytest.mark.parametrize("case", [PLAIN, CASES["LBHNC-unequal"]], ids=["plain", "hybrid"])
def test_new_held_and_evicted(host, run, case):  # noqa: F811
    with run(**case) as engine:
        fit_ram(host, engine, 48)
        assert why(engine, prompt("a")) == {"new": LENGTH}
        assert why(engine, prompt("a")) == TAIL
        assert why(engine, prompt("a")[:HIT]) == {"new": 1}, "the last token is always computed"
        flood(engine, 14)
        assert why(engine, prompt("a") + prompt("b", 50)) == {"evicted": HIT, "new": 55}
        assert why(engine, prompt("a"), cache_salt="another") == {"new": LENGTH}


def test_cleared_and_expired_also_where_only_the_pool_had_them(host, run):  # noqa: F811
    with run(**PLAIN) as engine:
        fit_ram(host, engine, 8)
        for name in "ab":
            reused(engine, prompt(name), cache_salt=name)
        clear(host.home, Clear(salt=salt_digest("b"), thorough=True))
        assert why(engine, prompt("b"), cache_salt="b") == {"cleared": HIT} | TAIL
        set_to(host, ttl="0.3s")
        time.sleep(0.4)
        engine.wipe(b"a")
        eventually(lambda: not host.status().tiers["ram"].held_bytes)
        assert why(engine, prompt("a"), cache_salt="a") == {"expired": HIT} | TAIL


def test_what_the_disk_has_or_skipped(host, run):  # noqa: F811
    with run(**PLAIN) as engine:
        set_to(host, mode="memory+nvme", ram="off")
        for name in "abc":
            reused(engine, prompt(name))
        host.settle()
        engine.wipe(b"a")
        assert why(engine, prompt("a"), private=True) == {"private": HIT} | TAIL
        assert why(engine, prompt("b"), params={"max_load_tokens": 0}) == {"declined": HIT} | TAIL
        for path in host.files():
            path.write_bytes(bytes(path.stat().st_size))
        assert why(engine, prompt("c")) == {"load_failed": HIT} | TAIL

        set_to(host, disk_writes="1KB")
        reused(engine, prompt("d"))
        host.settle()
        engine.wipe(b"a")
        assert why(engine, prompt("d")) == {"not_saved": HIT} | TAIL
        set_to(host, mode="off")
        assert why(engine, prompt("e")) == {"unavailable": HIT} | TAIL


def test_the_sum_holds_through_preemption_an_abort_and_a_frozen_keeper(host, run):  # noqa: F811
    from vllm.v1.request import RequestStatus

    with run(**PLAIN, async_scheduling=True, max_num_batched_tokens=64, max_num_seqs=8) as engine:
        fit_ram(host, engine)
        engine.checks_hits = False
        requests = [engine.add(prompt(number % 5), max_tokens=90) for number in range(9)]
        while not requests[0].num_computed_tokens:
            engine.step()
        engine.scheduler.finish_requests(requests[0].request_id, RequestStatus.FINISHED_ABORTED)
        engine.come_to_rest()
        assert any(request.num_preemptions for request in requests)
        (keeper := host.keeper()).suspend()
        try:
            assert why(engine, prompt("frozen")) == {"unavailable": HIT} | TAIL
        finally:
            keeper.resume()
        eventually(lambda: len(reasons.recent_requests(host.home, "", 20)) == 9)


def test_copies_under_another_layout_are_incompatible(host, run):  # noqa: F811
    set_to(host, mode="memory", ram="64MiB")
    with run(**PLAIN) as engine:
        reused(engine, prompt("a"))
    with run(**CASES["BLHNC"]) as engine:
        eventually(lambda: engine.connector.side.session.incompatible._others)
        assert why(engine, prompt("a") + prompt("b", 50)) == {"incompatible": HIT, "new": 55}
        _, stale = inventory.groups(host.home, inventory.fetch(host.home, Clear()))
        assert (stale.is_usable, stale.why_not) == (False, "kv cache layout LBHNC → BLHNC")


def test_a_named_lease_is_retained_and_released_where_vllm_defines_that(host, run):  # noqa: F811
    with run(**PLAIN) as engine:
        fit_ram(host, engine, 100)
        flood(engine, 12)
        reused(engine, prompt("a"), **hint("cpu.retain", lease_id="a", ttl_s=600))
        flood(engine, 20, "second")
        engine.wipe(b"a")
        assert why(engine, prompt("a")) == ({} if since("0.35") else {"evicted": HIT}) | TAIL
        reused(engine, prompt("c"), **hint("cpu.release", lease_id="a"))
        flood(engine, 20, "third")
        assert why(engine, prompt("a")) == {"evicted": HIT} | TAIL


@needs("0.36", "hints can't invalidate, or take their session's id")
@pytest.mark.parametrize("case", [PLAIN, CASES["tp2"]], ids=["plain", "tp2"])
def test_hints_retain_release_and_invalidate(host, run, case):  # noqa: F811
    with run(**case) as engine:
        fit_ram(host, engine, 100)
        flood(engine, 12)  # So RAM is full, and would otherwise wait for a spill.
        reused(engine, prompt("a"))
        reused(engine, prompt("a"), **hint("cpu.retain", lease_id="a", ttl_s=600))
        reused(engine, prompt("b"), session_id="b", **hint("cpu.retain"))
        flood(engine, 20, "second")
        engine.wipe(b"a")
        assert why(engine, prompt("a")) == why(engine, prompt("b")) == TAIL

        reused(engine, prompt("c"), **hint("cpu.invalidate", lease_id="a"))
        reused(engine, prompt("d"), **hint("cpu.invalidate", scope="request"))
        engine.connector.side.session.spills.owners.forget()  # Or the pool would save "a" again.
        engine.wipe(b"a")
        assert why(engine, prompt("a")) == {"cleared": HIT} | TAIL
        assert why(engine, prompt("d")) == {"not_saved": HIT} | TAIL

        reused(engine, prompt("c"), session_id="b", **hint("cpu.release"))
        flood(engine, 20, "third")
        assert why(engine, prompt("b")) == {"evicted": HIT} | TAIL


def test_a_private_prompt_is_kept_in_ram_alone(host, run):  # noqa: F811
    with run(**PLAIN) as engine:
        fit_ram(host, engine, 48, mode="memory+nvme")
        reused(engine, prompt("a"), private=True, params={"pendra_keep": "1h"})
        assert not host.settle().disk_written_bytes
        flood(engine, 14)
        host.settle()
        rows = inventory.fetch(host.home, Clear()).rows
        assert {row.tier: row.kept // row.layout.block_bytes for row in rows} == {
            "ram": 10,
            "disk": 0,
        }
        assert why(engine, prompt("a"), private=True) == TAIL
