"""Who may use the disk, and what makes a request private."""

from functools import reduce
from itertools import product

import pytest

from pendra_vllm.rules.privacy import (
    Policy,
    carries_marker,
    may_use_disk,
    policy_for,
    salt_is_private,
)

OFF, MEMORY, DISK = ({"PENDRA_KV_CACHE": mode} for mode in ("off", "memory", "memory+nvme"))
PENDRA, RENTED = ({"PENDRA_OWNERSHIP": owner} for owner in ("pendra", "rented"))
ALL, MARKED = ({"PENDRA_KV_PRIVATE": which} for which in ("all", "marked"))


@pytest.mark.parametrize(
    ("engine", "keeper", "file", "mode"),
    [
        ({}, {}, {}, "memory+nvme"),
        (RENTED, RENTED, {}, "memory+nvme"),
        (MEMORY, DISK, {}, "memory"),
        (DISK, MEMORY, {}, "memory"),
        (OFF, MEMORY, {}, "off"),
        (MEMORY, OFF, {}, "off"),
        ({}, {}, {"mode": "off"}, "off"),
        (DISK, {}, {"mode": "off"}, "memory+nvme"),  # The file alone yields to a variable.
        (DISK, ALL, {"mode": "off"}, "memory+nvme"),
        (PENDRA, {}, {}, "memory"),
        (PENDRA, DISK, {}, "memory"),
        ({}, PENDRA, {}, "memory"),
        (RENTED, PENDRA, {}, "memory"),
        (DISK, PENDRA, {}, "memory"),
        ({}, {}, {"ownership": "pendra"}, "memory"),
        (PENDRA | DISK, {}, {}, "memory+nvme"),
        ({}, PENDRA | DISK, {}, "memory+nvme"),
        (PENDRA, PENDRA, {"mode": "memory+nvme"}, "memory+nvme"),
    ],
)
def test_the_stricter_mode_wins(engine, keeper, file, mode):
    assert policy_for(engine, keeper, file).mode == mode


@pytest.mark.parametrize(
    ("engine", "keeper", "file", "all_private"),
    [
        ({}, {}, {}, False),
        (ALL, MARKED, {}, True),
        (MARKED, ALL, {}, True),
        ({}, {}, {"private": "all"}, True),
        ({}, MARKED, {"private": "all"}, True),
        (MARKED, DISK, {"private": "all"}, False),
    ],
)
def test_the_stricter_privacy_wins(engine, keeper, file, all_private):
    assert policy_for(engine, keeper, file).all_private is all_private


def test_one_case_in_twelve_may_use_the_disk():
    cases = product(("off", "memory", "memory+nvme"), (False, True), (False, True))
    allowed = [case for case in cases if may_use_disk(Policy(*case[:2]), case[2])]
    assert allowed == [("memory+nvme", False, False)]


@pytest.mark.parametrize("value", [True, 1, 0, 0.0, "true", "false", "", None, [], {}])
def test_any_value_but_a_plain_false_is_private(value):
    assert carries_marker({"kv_transfer_params": {"pendra_private": value}})


def nested(depth, core):
    return reduce(lambda inner, _: {"properties": inner}, range(depth), core)


@pytest.mark.parametrize(
    "body",
    [
        {"pendra_private": True},
        {"vllm_xargs": {"pendra_private": 1}},
        {"extra_body": {"kv_transfer_params": {"pendra_private": True}}},
        {"messages": [{"role": "system"}, {"role": "user", "pendra_private": True}]},
        {"kv_transfer_params": {"Pendra-Private": True}},
        {"kv_transfer_params": {"pendraPrivate": True}},
        {"pendra_private": False, "kv_transfer_params": {"pendra_private": True}},
        {"kv_transfer_params": {"pendra_private": False}, "cache_salt": "pendra-private"},
        {"extra_body": {"cache_salt": "pendra-private-7"}},
        pytest.param(nested(5000, {"pendra_private": True}), id="past the recursion limit"),
    ],
)
def test_a_misplaced_marker_never_fails_open(body):
    assert carries_marker(body)


@pytest.mark.parametrize(
    "body",
    [
        None,
        {"kv_transfer_params": {"pendra_private": False}, "cache_salt": "team-a"},
        {"prompt": "pendra_private", "user": "pendra-private", "logit_bias": {7: 1}},
        {"prompt": [[1, 2], []], "messages": [{"content": '{"pendra_private": true}'}]},
        pytest.param({"response_format": nested(20, {})}, id="a deep schema"),
    ],
)
def test_other_requests_are_public(body):
    assert not carries_marker(body)


def test_salts():
    for salt in ("pendra-private", "pendra-private-" + "x" * 500, "Pendra_Private:7"):
        assert salt_is_private(salt), salt
    for salt in (None, "", 7, "pendra", "private", "not-pendra-private"):
        assert not salt_is_private(salt), salt
