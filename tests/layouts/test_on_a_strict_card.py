"""Stores, fences and faults on the strict stand-in for CUDA, under vLLM's real scheduler."""

import contextlib
import itertools
import os
import threading
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from pendra_vllm.ipc import protocol as p
from pendra_vllm.rules.privacy import Reach

from ..support.host import eventually
from ..support.strict_cuda import CALLS, Stream
from ..support.strict_worker import strict_cards
from .test_layouts import CASES, HIT, prompt


def room_for_one(engine):
    """Leaves so few blocks free that each prompt takes those of the last."""
    return engine.crowded(1 + sum(3 if "Mamba" in str(g) else 11 for g in engine.groups))


@pytest.fixture
def on_card(host, start):
    @contextlib.contextmanager
    def on_card(name="LBHNC", prepare=lambda card: None, **options):
        with strict_cards(prepare) as cards, start(**CASES[name], **options) as engine:
            engine.cards, engine.checks_whole_pool = cards, False
            yield engine

    return on_card


def violations(engine):
    return {violation for card in engine.cards for violation in card.violations}


def run_back_to_back(engine, prompts):
    """Each begins before the last one's store can have ended. Returns at the last one's end."""
    with room_for_one(engine), contextlib.ExitStack() as stack:
        for card in engine.cards:
            stack.enter_context(patch.object(card, "store_delay", 0.3))
        for tokens in prompts:
            request = engine.add(tokens)
            while not request.is_finished():
                engine.step()


def reused_by(engine, prompts):
    """Every byte of each hit is checked."""
    found = []
    for tokens in prompts:
        engine.come_to_rest()
        engine.wipe(b"a")
        engine.track(tokens)
        engine.come_to_rest()
        found.append(engine.reused)
    return found


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("name", ["LBHNC", "LBHNC-unequal", "hybrid-rows", "tp2", "mla-tp2"])
def test_blocks_that_are_reused_at_once_are_stored_all_the_same(on_card, name, asynchronous):
    prompts = [prompt(f"{name} {number}") for number in range(6)]
    with on_card(name, async_scheduling=asynchronous) as engine:
        run_back_to_back(engine, prompts)
        assert reused_by(engine, prompts) == [HIT] * len(prompts)
        assert sum(card.counts["make_compute_wait"] for card in engine.cards) > 0
    assert violations(engine) == set()


@pytest.mark.parametrize("name", ["LBHNC", "LBHNC-unequal", "hybrid-rows"])
def test_a_fence_loses_nothing_while_the_keeper_is_late(host, on_card, name):
    prompts = [prompt(f"late {name} {number}") for number in range(4)]
    with on_card(name) as engine:
        requests = [engine.track(tokens) for tokens in prompts]
        eventually(lambda: all(state.question.answer.done() for state in requests))
        engine.cards[0].store_delay = 0.1
        (keeper := host.keeper()).suspend()
        try:
            with room_for_one(engine):
                while not all(state.request.is_finished() for state in requests):
                    engine.step()
        finally:
            keeper.resume()
        assert engine.cards[0].counts["make_compute_wait"] > 0
        assert reused_by(engine, prompts) == [HIT] * len(prompts)
    assert violations(engine) == set()


@pytest.mark.parametrize("retention", [0, None], ids=["sparse", "dense"])
def test_a_window_is_never_stored_from_blocks_reused_before_a_reset(on_card, retention):
    """vLLM resets a connector even where running requests keep it from resetting its pool."""
    with on_card("LBHNC-unequal", retention=retention) as engine:
        with room_for_one(engine):
            request = engine.add(tokens := prompt("reset", 69), max_tokens=120)
            eventually(lambda: engine.step() and request.num_output_tokens > 50)
            for number in range(3):  # They take the blocks that its window has left.
                other = engine.add(prompt(f"reset {number}", 40))
                while not other.is_finished():
                    engine.step()
            assert not request.is_finished()
            assert not engine.scheduler.reset_prefix_cache(reset_connector=True)
            engine.come_to_rest()
        assert reused_by(engine, [tokens])[0] in (0, 64)


def test_a_windows_last_blocks_are_stored_before_the_next_request_takes_them(on_card):
    """With its last token still in flight, a request offers that block only as it ends."""
    with on_card("LBHNC-unequal", retention=None, async_scheduling=True) as engine:
        with engine.crowded(9):
            requests = [engine.add(prompt(f"ends {n}", 60), max_tokens=5) for n in range(4)]
            engine.come_to_rest()
        assert set(reused_by(engine, [list(x.all_token_ids) for x in requests])) <= {48, 64}


def test_with_the_ring_full_too_a_fence_drops_only_what_is_overwritten(host, on_card, monkeypatch):
    monkeypatch.setattr("pendra_vllm.transfer.ring.RING_BYTES", 0)
    with on_card() as engine:
        first, second = engine.track(tokens := prompt("head")), engine.track(prompt("other", 100))
        eventually(lambda: first.question.answer.done() and second.question.answer.done())
        (keeper := host.keeper()).suspend()
        try:
            with engine.crowded(14):
                while not second.request.is_finished():
                    engine.step()
        finally:
            keeper.resume()
        # The second takes the three free blocks and the first's last four. The ring saves one.
        engine.come_to_rest()
        found = engine.connector.side.session.client.connection.call(
            p.Lookup([key[-20:] + bytes(4) for key in first.request.block_hashes], Reach.PRIVATE),
            p.Found,
        )
        assert found.tiers.count(p.Tier.RAM) == 8
        assert reused_by(engine, [tokens])[0] >= 7 * 16
    assert violations(engine) == set()


@pytest.mark.parametrize(
    ("call", "violation"),
    [
        ("wait_for_compute", "a copy didn't wait for the model"),
        ("make_compute_wait", "the model didn't wait for a copy"),
    ],
)
def test_the_card_notices_a_wait_that_is_left_out(on_card, monkeypatch, call, violation):
    monkeypatch.setattr(Stream, call, lambda _: None)
    with on_card() as engine:
        run_back_to_back(engine, [prompt(f"{call} {number}") for number in range(4)])
        engine.come_to_rest()
    assert violation in violations(engine)


class Fault:
    """Raises at some of the calls of one name, counted from when it is armed."""

    def __init__(self, name, numbers):
        self.name, self.numbers, self.raised = name, numbers, 0
        self._calls = itertools.count()

    def __call__(self, name):
        if name in self.name.split("+") and next(self._calls) in self.numbers:
            self.raised += 1
            raise (RuntimeError, ValueError)[self.raised % 2](f"injected into {name}")


def test_an_exception_at_any_call_of_the_start_leaves_an_engine_that_serves(on_card, monkeypatch):
    """It is cached, or it says why not."""
    monkeypatch.setattr("pendra_vllm.transfer.ring.RING_BYTES", 1 << 20)
    with on_card() as engine:
        calls = engine.cards[0].counts.copy()
    outcomes = Counter()
    for name in calls.keys() & CALLS:
        # How often a copy is polled varies, but the first and the last calls are certain.
        for number in {0, min(calls[name] - 1, 1 if name == "done" else 99)}:
            fault = Fault(name, {number})
            with on_card(prepare=lambda card: setattr(card, "fault", fault)) as engine:  # noqa: B023
                problem = engine.connector.side.session.manager.problem
                reused = reused_by(engine, [prompt(f"start {name} {number}")] * 2)
                assert problem is None or f"rank 0: injected into {name}" in problem
                assert problem is None or not engine.cards[0].registered or "unreg" in name
                assert reused[1] in ((0,) if problem else (0, HIT))
            assert violations(engine) == set(), (name, number)
            outcomes[bool(problem), reused[1]] += fault.raised
    assert min(outcomes[True, 0], outcomes[False, HIT]) >= 4, outcomes


WHILE_SERVING = [
    *"wait_for_compute wait_for submit done synchronize make_compute_wait make_current".split(),
    "submit, once queued",
    "submit, once queued+abort",
    "synchronize+abort+synchronize the device",
]


@pytest.mark.parametrize("name", WHILE_SERVING)
def test_an_exception_at_any_call_while_serving_is_a_miss(on_card, monkeypatch, name):
    monkeypatch.setattr("pendra_vllm.transfer.streams.LANDING_SECONDS", 0.2)
    prompts = [prompt(f"serving {name} {number}") for number in range(8)]
    with on_card() as engine:
        card, threads = engine.cards[0], set(threading.enumerate())
        card.fault = fault = Fault(name, {n for n in range(60) if n % 7 < 1 + 2 * ("+" in name)})
        run_back_to_back(engine, prompts)
        reused_by(engine, prompts)
        assert fault.raised
        card.fault = lambda name: None
        reused_by(engine, prompts)
        assert reused_by(engine, prompts) == [HIT] * len(prompts), "hits come back"
        assert all(thread.is_alive() for thread in threads if thread.name.startswith("pendra"))
        assert engine.scheduler.kv_cache_manager.usage == 0
    # Where ordering itself has failed, the copy races, and its blocks are thrown away.
    racing = {"the model didn't wait for a copy", "a copy didn't wait for the model"}
    excused = {"make_compute_wait": racing, WHILE_SERVING[-1]: racing}
    assert violations(engine) - excused.get(name, set()) == set()


SCHEDULERS_OWN = [
    *(
        f"connector.scheduler.{name}"
        for name in (
            "requests.Requests.admit lookups.Lookups.ask lookups.Lookups.poll "
            "block_keys.BlockKeys.keys_before load_cost.LoadCostModel.load_began "
            "load_cost.LoadCostModel.step_ended stores.batches.Batches.add "
            "stores.batches.Batches.take stores.owners.Owners.reused stores.owners.Owners.finished "
            "stores.spills.Spills.gather stores.spills.Spills.flush"
        ).split()
    ),
    *(
        f"telemetry.stats.EngineStats.{name}"
        for name in ("by_tier", "reused", "admitted", "load_ended")
    ),
    "telemetry.divergence.Divergences.observe",
    "connector.jobs.LoadOrder.keys",
    *(f"connector.worker.stores.Stores.{name}" for name in ("_release", "_answered")),
]


@pytest.mark.parametrize("name", SCHEDULERS_OWN)
def test_an_exception_in_our_own_books_fails_no_request(on_card, monkeypatch, name):
    prompts, raised = [prompt(f"books {name} {number}") for number in range(3)], []

    def fail(*_, **__):
        raised.append(name)
        patches.undo() if name.endswith("_release") else None  # Which the recovery needs too.
        raise KeyError(name)

    with on_card() as engine:
        run_back_to_back(engine, prompts[:1])
        engine.come_to_rest()
        with monkeypatch.context() as patches:
            patches.setattr(f"pendra_vllm.engine.{name}", fail)
            run_back_to_back(engine, prompts[1:])
            reused_by(engine, prompts)
        assert raised
        reused_by(engine, prompts)
        assert engine.scheduler.kv_cache_manager.usage == 0


def test_a_silent_keeper_holds_a_step_up_once_however_many_requests_ask(host, start, monkeypatch):
    from pendra_vllm.engine.connector.scheduler import lookups

    waits, wait = [], lookups.wait
    monkeypatch.setattr(lookups, "wait", lambda *args: (waits.append(args[1]), wait(*args)))
    with start(**CASES["LBHNC"]) as engine:
        (keeper := host.keeper()).suspend()
        try:
            for step in range(2):
                waits.clear()
                for number in range(40):
                    engine.add(prompt(f"silent {step} {number}", 40))
                engine.step()
                assert 0 < sum(waits) < 0.003
        finally:
            keeper.resume()
        engine.come_to_rest()


def test_decoded_blocks_travel_in_batches_across_requests(host, start):
    with start(**CASES["LBHNC"]) as engine:
        batches, execute = [], engine.execute
        engine.execute = lambda step, *rest: (
            batches.append(step.kv_connector_metadata.stores),
            execute(step, *rest),
        )[1]
        for number in range(16):
            engine.add(prompt(f"decodes {number}", 1 + number % 2), max_tokens=20)
        engine.come_to_rest()
        sizes = [len(batch.blocks) for batch in batches if batch]
        assert (sum(sizes), min(sizes) >= 8) == (16, True)
        assert host.status().tiers["ram"].held_bytes == 16 * engine.block_bytes


@pytest.mark.parametrize(("gpu", "engines", "waits"), [(0, 1, True), (1, 1, False), (0, 2, False)])
def test_an_empty_step_waits_for_a_load_only_on_a_lone_cpu(on_card, gpu, engines, waits):
    with on_card() as engine:
        worker, seen = engine.workers[0].worker, []
        engine.cards[0].is_gpu, engine.parallel[0].data_parallel_size = gpu, engines
        worker.transfers.loads.finished = lambda timeout: seen.append(timeout) or []
        engine.step()
        assert [timeout > 0 for timeout in seen] == [waits]


@pytest.mark.parametrize("crowded", [False, True], ids=["roomy", "crowded"])
def test_every_decoded_block_is_stored_though_some_wait_for_the_next(host, on_card, crowded):
    with on_card(async_scheduling=True) as engine:
        with engine.crowded(15 if crowded else 71):
            requests = [engine.add(prompt(f"long {n}", 20), max_tokens=130) for n in range(3)]
            engine.come_to_rest()
        assert reused_by(engine, [list(request.all_token_ids) for request in requests]) == [144] * 3
    assert violations(engine) == set()


@pytest.mark.parametrize("sibling", [False, True])
def test_beside_a_sibling_that_loads_by_rdma_a_fence_waits_on_the_host(on_card, sibling):
    """RDMA waits for no stream, so the store must have read its blocks before the step goes on."""
    with on_card(extra={"pendra_splits": sibling}) as engine:
        card, in_flight = engine.cards[0], []
        begin_step = card.begin_step
        card.begin_step = lambda: (in_flight.extend(card.fences), begin_step())
        prompts = [prompt(f"sibling {sibling} {number}") for number in range(4)]
        run_back_to_back(engine, prompts)
        assert bool(in_flight) != sibling
        assert reused_by(engine, prompts) == [HIT] * 4
    assert violations(engine) == set()


def test_nothing_is_pinned_while_the_pool_is_released_for_a_sleep(host, on_card):
    with on_card() as engine:
        worker, card = engine.workers[0], engine.cards[0]
        worker.unregister_kv_caches()
        mappings, fd = worker.worker.transfers.mappings, os.memfd_create("asleep")
        os.ftruncate(fd, 4096)
        mappings.add(1, fd, 1, 4096)
        assert not mappings.wait_until_prepared(0.2)
        looks = card.counts["spare_bytes"]
        worker.restore_kv_caches()
        assert mappings.wait_until_prepared(20)
        assert card.counts["spare_bytes"] == looks + 1


def test_a_request_may_take_the_id_of_one_whose_store_is_pending(on_card, monkeypatch):
    monkeypatch.setattr("tests.support.engine._ids", itertools.repeat("same"))
    monkeypatch.setattr("pendra_vllm.engine.connector.scheduler.stores.batches.GATHER_SECONDS", 60)
    with on_card() as engine:
        engine.cards[0].store_delay, prompts = 0.3, [prompt("same 1"), prompt("same 2")]
        request = engine.add(prompts[0])
        while not request.is_finished():
            engine.step()
        engine.step()
        engine.add(prompts[1], max_tokens=100)
        assert reused_by(engine, prompts) == [HIT] * 2


def test_a_long_load_queues_no_more_on_the_drive_than_a_short_one(on_card):
    """Or it would keep other loads from the drive."""
    from pendra_vllm.engine.connector.jobs import LoadOrder

    class Unanswered:
        blocks = 0
        stalled = property(lambda self: self.blocks > 0)

        def request(self, fetch):
            self.blocks += len(fetch.keys)
            return self.blocks, Future()

        def notify(self, _):
            pass

    with on_card() as engine:
        transfers, count, connection = engine.workers[0].worker.transfers, 10**6, Unanswered()
        order = LoadOrder(bytes(24 * count), b"\2" * count, Reach.ANY)
        targets = SimpleNamespace(block_ids=range(count), group_sizes=[count])
        assert transfers.loads.start(1, connection, order, targets)
        assert not eventually(lambda: transfers.loads.finished(1))[0].success
        assert 120 << 20 < connection.blocks * transfers.copier.slot_bytes <= 160 << 20
