"""How much RAM, disk and write traffic the cache takes."""

import math
import random
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pendra_vllm.host import read_drive
from pendra_vllm.rules import budgets
from pendra_vllm.rules.budgets import Capacity, RamBudget, WriteBudget
from pendra_vllm.rules.settings import resolve

MIB, GIB, GB, DAY = 2**20, 2**30, 10**9, 86_400


def settings(**file):
    return resolve({}, file)


@pytest.mark.parametrize(
    ("file", "gib"),
    [
        ({}, 50),
        ({"ownership": "rented"}, 50),
        ({"ownership": "pendra"}, 80),
        ({"ownership": "pendra", "ram": "30%"}, 30),
        ({"ram": "64GiB"}, 64),
        ({"ram": "1TiB"}, 100),
        ({"ram": "off"}, 0),
    ],
)
def test_shares_of_100_gib(file, gib):
    assert budgets.ram_share(settings(**file), 100 * GIB) == gib * GIB


def test_the_margin_is_the_larger_of_a_tenth_and_a_gib():
    assert [budgets.ram_margin(gib * GIB) / GIB for gib in (2, 10, 200)] == [1, 1, 20]


def test_segments_are_from_64_mib_to_a_gib():
    assert budgets.segment_bytes(0, 1) == 32 * MIB
    assert budgets.segment_bytes(8192 * GIB, 8) == GIB


class Machine:
    """100 GiB, with a cache that fills whatever it is allowed."""

    def __init__(self):
        self.budget, self.held, self.now = RamBudget(), 0, 0.0

    def tick(self, others, wanted=0):
        self.now += 0.25
        memory = Capacity(100 * GIB, 100 * GIB - others - self.held)
        self.held = budgets.ram_limit(
            settings(), memory.total, self.budget.spare(memory, self.held, self.now, wanted)
        )
        return self.held

    def run(self, others, seconds):
        return [self.tick(others) for _ in range(4 * seconds)]


def test_the_limit_drops_at_once_and_grows_back_after_calm():
    machine = Machine()
    assert set(machine.run(5 * GIB, 20)) == {50 * GIB}  # Its own memory isn't pressure.
    assert 19.5 * GIB < machine.tick(70 * GIB) <= 20 * GIB
    assert machine.tick(95 * GIB) == 0
    assert set(machine.run(5 * GIB, 2)) == {0}
    assert machine.run(5 * GIB, 15)[-1] == 50 * GIB


@given(st.lists(st.integers(0, 100 * GIB), min_size=1))
def test_the_margin_is_always_left_free(readings):
    machine = Machine()
    for others in readings:
        assert 0 <= min(machine.run(others, 2)) <= machine.held <= max(90 * GIB - others, 0)


def test_a_noisy_reading_costs_no_copies():
    machine, noise = Machine(), random.Random(1)
    limits = [machine.tick(70 * GIB + noise.randint(-50, 50) * MIB) for _ in range(2000)]
    assert limits[0] > 19.5 * GIB
    assert all(before <= after for before, after in pairwise(limits))


def test_a_neighbour_that_comes_and_goes_causes_no_see_saw():
    machine = Machine()
    limits = [limit for gib in (70, 5) * 30 for limit in machine.run(gib * GIB, 2)]
    assert len(set(limits)) == 1


def test_room_made_for_a_model_stays_free_while_it_loads():
    machine = Machine()
    assert machine.tick(0) == 50 * GIB
    assert machine.tick(0, wanted=70 * GIB) <= 20 * GIB
    assert max(machine.run(0, 20)) <= 20 * GIB
    assert machine.run(0, 30)[-1] == 50 * GIB


@pytest.mark.parametrize(
    ("cap", "total", "free", "held", "limit", "label", "problem"),  # In GB.
    [
        ("auto", 500, 400, 0, 100, "automatic", None),
        ("0", 4000, 4000, 0, 250, "automatic", None),
        ("auto", 40, 40, 0, 8, "automatic", None),
        ("auto", 39, 39, 0, 0, "automatic", "under 8 GB"),
        ("auto", None, None, 0, 250, "default", None),
        ("auto", 1000, 50, 200, 200, "automatic", None),  # Just 5% is free.
        ("auto", 1000, 40, 200, 190, "automatic", "nearly full"),
        ("auto", 1000, 10, 5, 0, "automatic", "nearly full"),
        ("1MB", 10, 10, 0, 0.001, "set by you", None),
        ("900GB", 1000, 1000, 0, 900, "set by you", None),
        ("900GB", None, None, 0, 900, "set by you", None),
        ("100GB", 1000, 1, 100, 100, "set by you", None),
        ("100GB", 1000, 0.25, 100, 99.25, "set by you", "nearly full"),
    ],
)
def test_the_disk_cap(cap, total, free, held, limit, label, problem):
    drive = total and Capacity(total * GB, int(free * GB))
    budget = budgets.disk_budget(settings(disk_cap=cap), drive, held * GB)
    assert budget.limit == limit * GB
    assert budget.label.startswith(label)
    assert problem in budget.problem if problem else budget.problem is None


@pytest.mark.parametrize(("cap", "limit"), [("auto", 40), ("150GB", 150)])
def test_in_a_pod_the_automatic_cap_stops_before_the_kubelet_evicts(cap, limit, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
    drive = replace(read_drive(Path.cwd()), total=1000 * GB, free=200 * GB)
    assert budgets.disk_budget(settings(disk_cap=cap), drive, 0).limit == limit * GB


def test_daily_writes():
    drive = Capacity(500 * GB, GB)
    for text, size in (("auto", 500 * GB), ("2GB", 2 * GB), ("unlimited", math.inf)):
        assert budgets.daily_writes(settings(disk_writes=text), drive) == size
    assert 0 < budgets.daily_writes(settings(), None) < math.inf


@given(st.lists(st.tuples(st.integers(0, 3 * DAY), st.integers(0, 2 * GB))))
def test_no_span_of_time_sees_more_than_a_days_burst_plus_the_rate(steps):
    budget, now, writes = WriteBudget(GB), 0, []
    for pause, wanted in steps:
        now += pause
        size = max(min(wanted, int(budget.allowance(now))), 0)
        budget.spend(size)
        writes.append((now, size))
        for first, (since, _) in enumerate(writes):
            assert sum(size for _, size in writes[first:]) <= GB + (now - since) * GB / DAY + 1


def test_the_whole_budget_is_usable_and_less_is_written_as_it_runs_out():
    budget, shares = WriteBudget(GB), []
    assert budget.allowance(0) == GB
    for _ in range(11):
        shares.append(budget.share(0))
        budget.spend(GB // 10)
    assert shares[:3] == [1, 1, 1] and shares[-1] == 0
    assert shares[2:] == sorted(set(shares[2:]), reverse=True)
    assert budget.allowance(DAY / 2) == pytest.approx(0.5 * GB)
