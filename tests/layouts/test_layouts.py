"""The KV layouts that only GPU backends use, with vLLM's real scheduler and a real keeper."""

import random
import threading
from unittest.mock import Mock, patch

import pytest

from pendra_vllm.admin import control
from pendra_vllm.admin.clear import clear
from pendra_vllm.ipc.protocol import Clear
from pendra_vllm.transfer.inbound import Inbound

from ..support.host import eventually
from ..support.releases import before, since

OFFLOADING = "vllm.distributed.kv_transfer.kv_connector.v1.offloading"
CANARY = b"PRIVATE!"
LENGTH, HIT = 165, 160  # Ten blocks, and part of another.
REFUSED = [] if since("0.35") else ["LHBNC"]
MEMBERS = [name for name in "LBHNC LBNHC LHBNC BLHNC BLNHC BHLNC".split() if name not in REFUSED]


def layers(count, kind="full", **fields):
    return [dict(kind=kind, **fields)] * count


FULL = layers(3)
UNEQUAL = layers(4) + layers(3, "window")
PADDED = layers(3, head_size=40, page_size_padded=8192)
MLA = layers(3, "mla")
INDEXED = layers(2, "mla", state_content_bytes=584, alignment=576) + layers(2, "mla", head_size=66)
CASES = {name: dict(layout=name, layers=FULL) for name in MEMBERS}
CASES |= {f"{name}-unequal": dict(layout=name, layers=UNEQUAL) for name in MEMBERS}
CASES |= {
    "tp2": dict(layout="LBHNC", layers=FULL, ranks=2),
    "mla": dict(layout="LBHNC", layers=MLA),
    "mla-tp2": dict(layout="LBHNC", layers=MLA, ranks=2),
    "mixed-pages": dict(layout="BLHNC", layers=INDEXED + layers(3, "window", head_size=24)),
    "padded": dict(layout="LBHNC", layers=PADDED),
    "padded-rows": dict(layout="BLNHC", layers=PADDED),
    "odd-page": dict(layout="LBNHC", layers=layers(3, head_size=21)),
    "kernel-blocks": dict(layout="LBHNC", layers=FULL, kernel_block=8),
    # vLLM's offloading describes these two wrongly, and would restore other bytes.
    "aligned-stride": dict(layout="LBHNC", layers=layers(3, block_stride_alignment=4608)),
    "state-rows": dict(layout="BLHNC", layers=layers(3, "state", size=5000)),
    "hybrid-rows": dict(layout="BLHNC", layers=FULL + layers(2, "state", size=5000)),
}
# A layer's page is in pieces, and the smaller group leaves part of the row to its last owner.
UNSAVABLE = {"BHLNC-unequal"}


def prompt(seed, length=LENGTH):
    return random.Random(seed).choices(range(100, 49000), k=length)


@pytest.fixture(scope="class")
def restarted(shared_host, start):
    """One restart for all the layouts, each of which has stored a prompt before it."""
    clear(shared_host.home, Clear())
    for name, case in CASES.items():
        with start(**case) as engine:
            engine.wipe(b"a")
            assert engine.run(prompt(name)) == {}
    control.stop(shared_host.home)
    shared_host.start_keeper()


class TestAfterARestart:
    @pytest.mark.parametrize("name", CASES)
    def test_a_hit_restores_its_blocks_and_touches_no_others(self, restarted, start, name):
        # Another filler for the load shows bytes that came along, as they do with a whole row.
        filler = b"a" if name in UNSAVABLE else b"b"
        with start(**CASES[name]) as engine:
            engine.wipe(filler)
            assert engine.run(prompt(name)) == ({} if name in UNSAVABLE else {"disk": HIT})
            engine.wipe(b"a")
            assert engine.run(prompt(f"new {name}")) == {}
            engine.wipe(filler)
            assert engine.run(prompt(f"new {name}")) == {"ram": HIT}


def save_after_private_use(host, start, name):
    """All that reaches the disk once private requests have been in every block and slot."""
    with start(**CASES[name]) as engine:
        for seed in range(3):
            engine.run(prompt(f"private {seed}", 300), private_pattern=CANARY)
        assert host.settle().tiers["ram"].held_bytes > 0
        assert not any(CANARY in path.read_bytes() for path in host.files())
        clear(host.home, Clear())
        engine.wipe(CANARY)
        for seed in range(3):
            engine.run(prompt(seed))
        host.settle()
        content = b"".join(path.read_bytes() for path in host.files())
        engine.wipe(CANARY)
        assert engine.run(prompt(0)) == {"ram": HIT}
    return content


@pytest.mark.parametrize("name", CASES)
def test_private_bytes_reach_no_file(host, start, name):
    content = save_after_private_use(host, start, name)
    assert content.count(CANARY) == 0
    assert (host.status().tiers["disk"].held_bytes > 0) == (name not in UNSAVABLE)


@pytest.mark.parametrize(
    ("defence", "name"),
    [
        ("engine.connector.worker.pages.narrow_packed_rows", "BLHNC-unequal"),
        ("engine.connector.worker.pages.narrow_packed_rows", "BHLNC-unequal"),
        ("engine.connector.worker.pages.narrow_packed_rows", "padded-rows"),
        ("transfer.outbound._blank_padding", "LBHNC-unequal"),
    ],
)
def test_the_canary_is_found_without_each_defence(host, start, monkeypatch, defence, name):
    monkeypatch.setattr(f"pendra_vllm.{defence}", lambda *_: True)
    assert save_after_private_use(host, start, name).count(CANARY) > 0


@pytest.mark.parametrize(("name", "copies"), [("mla-tp2", 1), ("tp2", 2)])
def test_ranks_share_a_copy_only_if_their_bytes_are_the_same(host, start, name, copies):
    with start(**CASES[name]) as engine:
        engine.run(prompt(1))
        held = host.settle().tiers["ram"].held_bytes
    slot = -(-engine.block_bytes // 4096) * 4096
    assert held == copies * slot * HIT // 16


def test_either_rank_may_write_the_shared_copy(host, start):
    with start(**CASES["mla-tp2"]) as engine:
        for seed, order in enumerate([[0, 1], [1, 0]]):
            engine.rank_order = order
            engine.run(prompt(seed))
            engine.wipe(b"a")
            assert engine.run(prompt(seed)) == {"ram": HIT}


def test_every_layout_that_vllm_has_is_covered(harness):
    from vllm.v1.kv_cache_layout import KVCacheLayout

    assert sorted(MEMBERS + REFUSED) == sorted(KVCacheLayout.__members__)


def test_copies_never_hit_under_another_layout(host, start):
    names = [*MEMBERS, "padded", "padded-rows", "kernel-blocks"]
    for name in names:
        with start(**CASES[name]) as engine:
            engine.wipe(b"a")
            assert engine.run(prompt(1)) == {}, name
    for name in names:
        with start(**CASES[name]) as engine:
            engine.wipe(b"b")
            assert sum(engine.run(prompt(1)).values()) == HIT, name


SPLIT_PADDING = (
    (NotImplementedError, "padded KV pages split") if since("0.35") else (ValueError, "be split")
)


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (CASES["padded"] | dict(kernel_block=8), *SPLIT_PADDING),
        (dict(layout="NHBLC", layers=FULL), ValueError, "NHBLC"),
    ],
    ids=["padded-kernel-blocks", "unknown"],
)
def test_a_layout_that_cannot_be_copied_is_refused_at_start(host, start, case, error, message):
    with pytest.raises(error, match=message), start(**case):
        pass


@before("0.35")
@pytest.mark.parametrize(
    ("case", "named"),
    [
        (dict(layout="LHBNC", layers=FULL), "LHBNC"),
        (CASES["LBHNC"] | dict(extra={"access_mode": "read"}), "access_mode"),
        (CASES["hybrid-rows"] | dict(unit=4), "--prefix-match-unit"),
    ],
)
def test_what_is_unsafe_on_this_release_is_refused_by_name(host, start, case, named):
    with pytest.raises(ValueError, match=f"{named}.*Upgrade to vLLM 0.35"), start(**case):
        pass


def test_a_process_checkpoint_is_refused(host, start):
    """Not through a server, since it needs sleep mode, which a CPU lacks."""
    from vllm.v1.engine.core import CheckpointState, EngineCoreProc

    with start(**CASES["LBHNC"]) as engine:
        core = Mock(scheduler=engine.scheduler, _checkpoint_state=CheckpointState.RUNNING)
        core.model_executor.is_sleeping = False
        assert "does not support process checkpoints" in EngineCoreProc.checkpoint_prepare(core)


@before("0.36")
def test_of_prefill_context_ranks_with_the_same_kv_only_the_first_reports(host, start):
    with (
        start(**CASES["LBHNC"]) as engine,
        patch.object(engine.parallel[0], "prefill_context_parallel_size", 2),
        patch("vllm.distributed.parallel_state._PCP") as group,
    ):
        for group.rank_in_group in (0, 1):
            assert (engine.workers[0].get_handshake_metadata() is None) == group.rank_in_group


@pytest.mark.parametrize("name", ["LBHNC", "LBHNC-unequal", "hybrid-rows"])
def test_a_long_prompt_hits_whole_though_its_opening_is_asked_about_first(host, start, name):
    with (
        patch("pendra_vllm.engine.connector.scheduler.lookups.OPENING_BLOCKS", 1),
        start(**CASES[name]) as engine,
    ):
        engine.wipe(b"a")
        assert engine.run(prompt(name)) == {}
        engine.wipe(b"a")
        assert engine.run(prompt(name)) == {"ram": HIT}


def test_a_request_long_in_the_queue_keeps_its_turn_while_its_answer_is_renewed(host, start):
    with start(**CASES["LBHNC"]) as engine:
        engine.run(prompt("queued"))
        state = engine.track(prompt("queued"))
        lookups = engine.connector.side.session.manager.lookups
        eventually(lambda: lookups.poll(state))
        state.asked_at -= 10
        state.waiting_since -= 10
        keeper = host.keeper()
        keeper.suspend()
        try:
            assert lookups.poll(state)
            assert any(state.tiers.values())
        finally:
            keeper.resume()


def test_a_load_begins_before_the_forward_pass_of_its_step(host, start):
    with start(**CASES["LBHNC"]) as engine:
        engine.run(prompt("early"))
        engine.wipe(b"a")
        before, forward, state = (
            engine.pools[0].raw.clone(),
            engine.forward,
            engine.track(prompt("early")),
        )
        # The forward pass of the step that brings the load ends only once some of it has landed.
        engine.forward = lambda *_: (
            state.loaded and eventually(lambda: (engine.pools[0].raw != before).any())
        )
        eventually(lambda: not engine.step() and state.loaded)
        engine.forward = forward
        engine.come_to_rest()
        assert engine.reused == HIT


def test_a_load_that_waits_too_long_for_its_turn_is_computed(host, start, monkeypatch):
    monkeypatch.setattr("pendra_vllm.engine.connector.worker.loads.QUEUE_SECONDS", 0.1)
    monkeypatch.setattr("pendra_vllm.engine.connector.worker.loads.LOADS_AT_ONCE", 1)
    with start(**CASES["LBHNC"]) as engine:
        engine.checks_whole_pool, prompts = False, [prompt("holds the turn"), prompt("waits")]
        list(map(engine.run, prompts))
        engine.wipe(b"a")
        turn, load = threading.Event(), Inbound.load
        with patch.object(Inbound, "load", lambda *args: turn.wait(20) and load(*args)):
            first, second = map(engine.track, prompts)
            eventually(lambda: engine.step() and second.request.is_finished())
            assert (second.reused_tokens, first.request.is_finished()) == (0, False)
            turn.set()
            engine.come_to_rest()
        assert first.reused_tokens == HIT


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("vllm.v1.core.sched.output.SchedulerOutput", "has_sync_kv_loads"),
        (
            f"{OFFLOADING}.scheduler.OffloadingConnectorScheduler",
            "_track_store_job" if since("0.35") else "_build_store_jobs",
        ),
        (f"{OFFLOADING}.worker.OffloadingConnectorWorker", "_init_worker"),
        (f"{OFFLOADING}_connector.OffloadingConnector", "__init__"),
        ("vllm.v1.core.block_pool.BlockPool", "cache_partial_block"),
        ("vllm.v1.engine.core.EngineCore", "_finish_pause"),
    ],
)
def test_a_vllm_without_a_name_that_we_rely_on_is_refused(host, start, monkeypatch, owner, name):
    monkeypatch.delattr(f"{owner}.{name}")
    with pytest.raises(ValueError, match=f"can't run on .*{name}"), start(**CASES["LBHNC"]):
        pass
