"""Tenants' caps, keeping, `ls` and `clear --stale`, with a real keeper."""

import json
import os
import time

import pytest

from pendra_vllm.admin import advice, control, inventory
from pendra_vllm.ipc import protocol as p
from pendra_vllm.rules.keys import salt_digest
from pendra_vllm.rules.privacy import Reach

from ..support.borrower import BLOCK, Borrower, keys_of
from ..support.host import eventually

BLOCKS = 128  # Of each tier.
SYSTEM = keys_of("system", 24)


@pytest.fixture
def host(shared_host):
    settings = f"ram = {BLOCKS * BLOCK}B\ndisk_cap = {BLOCKS * BLOCK}B"
    shared_host.home.settings_file.write_text(settings)
    if not control.reload(shared_host.home):
        shared_host.start_keeper()
    control.call(shared_host.home, p.Clear(), p.Cleared)
    return shared_host


@pytest.fixture
def engine(host):
    with Borrower(host) as engine:
        yield engine


def set_to(host, **settings):
    for key, value in settings.items():
        host.home.write_setting(key, value)
    control.reload(host.home)


def store(host, engine, keys, **options):
    engine.store(keys, **options)
    host.settle()


def flood(host, engine, salt="flood", name="document"):
    for number in range(9):
        store(host, engine, keys_of((salt, name, number), 24), salt=salt)


def held(host, salt=None, what="size"):
    """In blocks, by tier."""
    rows = inventory.fetch(host.home, p.Clear(salt=salt and salt_digest(salt))).rows
    return {t: sum(getattr(x, what) for x in rows if x.tier == t) // BLOCK for t in ("ram", "disk")}


def keep(engine, keys, name="kept", seconds=600, salt="quiet", reach=Reach.ANY):
    kept = engine.connection.call(p.Keep(name, keys, reach, salt_digest(salt), seconds), p.Kept)
    return kept.in_ram, kept.saved


@pytest.mark.parametrize(("cap", "left"), [("off", 0), ("50%", 24), ("20 %", 24)])
@pytest.mark.parametrize("salt", ["flood", None])
def test_a_flood_evicts_nothing_of_a_tenant_within_its_share(host, engine, cap, left, salt):
    set_to(host, tenant_cap=cap)
    store(host, engine, SYSTEM, salt="quiet")
    flood(host, engine, salt)
    assert held(host, "quiet") == {"ram": left, "disk": left}
    most = BLOCKS * host.home.settings({}).tenant_share
    assert all(most * 0.8 < blocks - left <= most for blocks in held(host).values())
    assert not left or advice.notes(advice.fetch_advice(host.home))[1].code == "tenant_cap"
    assert engine.loads_right(keys_of((salt, "document", 8), 24))


def test_a_new_cap_says_what_it_deletes_and_takes_only_from_those_past_it(host, engine):
    store(host, engine, SYSTEM, salt="quiet")
    store(host, engine, keys_of("large", 96), salt="large")
    said = host.run("config", "set", "tenant_cap", "25%").stdout
    assert "about 16 MiB in RAM and 16 MiB on disk, of tenants that hold more" in said
    eventually(lambda: max(held(host, "large").values()) <= 32)
    assert (held(host, "quiet"), engine.tiers(keys_of("large", 16))) == (
        {"ram": 24, "disk": 24},
        "r" * 16,
    )


@pytest.mark.parametrize("cap", ["off", "50%"])
def test_what_is_kept_outlasts_a_flood_in_both_tiers_until_its_time_is_up(host, engine, cap):
    set_to(host, tenant_cap=cap)
    assert keep(engine, SYSTEM) == (24, 24)
    store(host, engine, SYSTEM, salt="quiet")
    flood(host, engine, "quiet")
    assert (held(host, what="kept"), engine.tiers(SYSTEM)) == ({"ram": 24, "disk": 24}, "r" * 24)
    engine.use(SYSTEM)  # Which ends the request that has just looked them up.
    engine.connection.notify(p.Unkeep("kept", Reach.ANY, drops=False))
    keep(engine, SYSTEM, seconds=0.2)
    eventually(lambda: held(host, what="kept") == {"ram": 0, "disk": 0})
    flood(host, engine, "quiet", "second")
    assert engine.tiers(SYSTEM) == "." * 24


def test_keeping_is_bounded_and_gives_way(host, engine):
    store(host, engine, SYSTEM, salt="quiet")
    assert keep(engine, SYSTEM) == keep(engine, SYSTEM, "again") == (24, 24)
    assert keep(engine, keys_of("more", 24), "more") == (8, 8), "a quarter of each tier"
    engine.connection.notify(p.Unkeep("again", Reach.ANY, drops=True))
    assert held(host) == {"ram": 24, "disk": 24}, "another name still keeps them"

    engine.connection.call(p.MakeRoom(2**50), p.Done, 30)
    assert engine.tiers(SYSTEM) == "d" * 24
    host.run("clear", "--salt", "quiet")
    assert (engine.tiers(SYSTEM), host.files()) == ("." * 24, {})
    assert keep(engine, keys_of("next", 32), "next")[1] == 32, "the erased take no share"
    host.stop_keeper()  # It would hold RAM back for a while.


def test_the_ttl_beats_keeping_and_an_invalidation_reaches_the_disk(host, engine):
    keep(engine, SYSTEM)
    engine.store(SYSTEM, salt="quiet")
    engine.connection.notify(p.Unkeep("kept", Reach.ANY, drops=True))
    eventually(lambda: host.settle() and not host.files() and engine.tiers(SYSTEM) == "." * 24)
    keep(engine, SYSTEM)
    store(host, engine, SYSTEM, salt="quiet")
    set_to(host, ttl="0.2s")
    eventually(lambda: held(host) == {"ram": 0, "disk": 0})


def test_ls_and_a_stale_clear_with_a_keeper_and_without(host, engine):
    def listed(*words):
        rows = host.json("ls", *words)["copies"]
        return {
            (x["model"], x["tenant"], x["tier"], x["usable"]): x["held_bytes"] // BLOCK
            for x in rows
        }

    with Borrower(host, "gone\x1b[2J") as other:
        store(host, other, keys_of("old", 8))
    store(host, engine, SYSTEM, salt="quiet")
    tenant = salt_digest("quiet").hex()
    live = {("a", tenant, tier, True): 24 for tier in ("ram", "disk")}
    assert listed() == live | {("gone\x1b[2J", "", tier, False): 8 for tier in ("ram", "disk")}
    assert listed("--salt", "quiet") == live
    text = host.run("ls").stdout
    assert "gone\\x1b[2J. No running engine can use these." in text and tenant[:8] in text

    files = host.files()
    rehearsed = host.json("clear", "--stale", "--dry-run")
    for starting in (host.home.starting, lambda: Borrower(host, "unnamed", attach=False)):
        with starting():
            refused = host.run("clear", "--stale", check=False)
        assert (refused.returncode, "is still starting" in refused.stderr) == (1, True)
    assert (host.files(), held(host)) == (files, {"ram": 32, "disk": 32})
    done = host.json("clear", "--stale")
    assert (done["ram_bytes"], done["disk_bytes"]) == (8 * BLOCK, rehearsed["disk_bytes"])
    assert rehearsed["ram_bytes"] == 8 * BLOCK and listed() == live

    host.stop_keeper()
    files = host.files()
    (unfinished := next(iter(files)).with_suffix(".new")).touch()
    then = time.time() - 7200
    for path in files:
        os.utime(path, (then, then))
    (row,) = host.json("ls")["copies"]
    assert [bool(age["bytes"]) for age in row["by_age"]] == [False, False, True, False]
    assert (
        "It would erase 6 MiB on disk. Nothing was erased." in host.run("clear", "--dry-run").stdout
    )
    assert host.files().keys() == {*files, unfinished}
    assert {path.stat().st_atime for path in files} == {then}, "looking is no use of them"
    assert json.loads(host.run("requests", "--json").stdout) == {"requests": []}


def test_an_inventory_of_many_tenants_stays_short_and_adds_up(host, engine):
    set_to(host, ram=f"{400 * BLOCK}B", mode="memory")
    for number in range(300):
        engine.store(keys_of(number, 1), salt=str(number))
    rows = inventory.fetch(host.home, p.Clear()).rows
    assert (len(rows), rows[-1].salt, sum(x.size for x in rows)) == (201, None, 300 * BLOCK)


def test_a_kept_file_outlasts_hits_on_all_the_others(host, engine):
    keep(engine, SYSTEM)
    store(host, engine, SYSTEM, salt="quiet")
    others = [keys_of(number, 16) for number in range(6)]
    for keys in others:
        store(host, engine, keys)
    for keys in others:
        engine.use(keys)
    store(host, engine, keys_of("one more", 16))
    assert (held(host, "quiet")["disk"], host.status().evictions["disk"]["full"] > 0) == (24, True)


def test_a_keep_promises_no_more_than_the_ttl_and_the_write_budget_allow(host, engine):
    set_to(host, ttl="0.3s")
    keep(engine, keys_of("long", 32), seconds=1e9)
    eventually(lambda: keep(engine, SYSTEM, "next") == (24, 24))
    set_to(host, ttl="1h", disk_writes="1KB")
    eventually(lambda: keep(engine, keys_of("unwritten", 8), "last") == (8, 0))


def test_a_tenant_that_waits_for_its_share_holds_up_no_other(host, engine):
    set_to(host, tenant_cap="25%", mode="memory")

    def reserve(name, salt):
        span = p.Span(keys_of(name, 32), Reach.RAM, 1, 0, salt_digest(salt))
        return engine.connection.request(p.Reserve([span]))

    first, granted = reserve("first", "flood")
    assert isinstance(granted.result(5), p.Granted)
    second, waiting = reserve("second", "flood")
    other, granted = reserve("other", "quiet")
    assert isinstance(granted.result(5), p.Granted) and not waiting.done()
    engine.connection.notify(p.Release(first, True))
    assert isinstance(waiting.result(5), p.Granted)
    for lease in (second, other):  # Or their slots stay taken in the next test.
        engine.connection.call(p.Release(lease, True), p.Done)


def test_a_store_waits_for_no_room_in_its_share_that_it_holds_itself(host, engine):
    set_to(host, tenant_cap="25%", mode="memory")
    engine.store(keys_of("held", 24), salt="own")
    salt, names = salt_digest("own"), ("held", "new")
    spans = [p.Span(keys_of(name, 24), Reach.RAM, 1, 0, salt) for name in names]
    lease, answer = engine.connection.request(p.Reserve(spans))
    assert isinstance(answer.result(20), p.Granted)
    engine.connection.notify(p.Release(lease, True))
    eventually(lambda: 0 < held(host, "own")["ram"] <= 32)


@pytest.mark.parametrize("again", ["in another span", "as kept"])
def test_a_held_block_counts_once_in_its_share(host, engine, again):
    set_to(host, tenant_cap="25%", mode="memory")
    for salt in "abc":
        engine.store(keys_of(salt, 32), salt=salt)
    for name in ("held", "spare"):
        engine.store(keys_of(name, 16), salt="own")
    salt, names = salt_digest("own"), ["held", "new"]
    if again == "as kept":
        assert keep(engine, keys_of("held", 16), salt="own")[0] == 16
    else:
        names.append("held")
    spans = [p.Span(keys_of(name, 16), Reach.RAM, 1, 0, salt) for name in names]
    lease, answer = engine.connection.request(p.Reserve(spans))
    assert isinstance(answer.result(20), p.Granted)
    engine.connection.call(p.Release(lease, True), p.Done)
    assert [held(host, salt)["ram"] for salt in "abc"] == [32] * 3


def test_a_load_waits_for_no_room_in_its_share_that_it_holds_itself(host, engine):
    set_to(host, tenant_cap="25%")
    store(host, engine, saved := keys_of("saved", 24), salt="own")
    host.shut_down()
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(private := keys_of("private", 24), private=True, salt="own")
        eventually(lambda: engine.tiers(private + saved) == "r" * 24 + "d" * 24)
        assert engine.loads_right(private + saved)
