"""`config`, `clear`, `doctor` and `status`, as people run them."""

import subprocess
import sys
import time

import pytest

from pendra_vllm.cli.doctor.folder import judge_drive
from pendra_vllm.rules.units import GIB

from ..support.borrower import BLOCK, Borrower, keys_of
from ..support.host import eventually


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("mode", "Memory + NVMe", "memory+nvme"),
        ("mode", "OFF", "off"),
        ("ram", "Automatic", "auto"),
        ("ram", "50 %", "50%"),
        ("ram", "1.5gib", "1.5GiB"),
        ("disk-cap", "250 GB", "250GB"),
        ("disk_cap", "= 0", "auto"),
        ("disk_writes", "2 TB a day", "2TB"),
        ("TTL", "90 minutes", "90m"),
        ("cache_dir", "~/fast", "{home}/fast"),
    ],
)
def test_a_value_is_set_as_typed(host, tmp_path, key, typed, value):
    host.env["HOME"] = str(tmp_path)
    host.run("config", "set", key, *typed.split())
    row = host.json("config", "get", key)
    assert (row["value"], row["source"]) == (value.format(home=tmp_path), "file")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("ram 50", "ram takes auto, off, a share"),
        ("ram -5GB", "ram takes"),
        ("mode nvme", "mode takes off, memory or memory+nvme"),
        ("privat all", "Did you mean private?"),
    ],
)
def test_a_bad_value_is_refused_and_changes_nothing(host, words, named):
    before = host.home.settings_file.read_text()
    done = host.run("config", "set", *words.split(), check=False)
    assert (done.returncode, named in done.stderr) == (2, True), done.stderr
    assert host.home.settings_file.read_text() == before


def test_config_shows_sources_and_sizes(host):
    rows = host.json("config", PENDRA_KV_RAM="1GiB", PENDRA_OWNERSHIP="pendra")["settings"]
    assert (rows["ram"]["source"], rows["ram"]["bytes"]) == ("PENDRA_KV_RAM", GIB)
    assert (rows["disk_cap"]["source"], rows["disk_cap"]["bytes"]) == ("file", 4 * 10**9)
    assert (rows["mode"]["source"], rows["mode"]["value"]) == ("default", "memory")
    host.run("config", "unset", "disk_cap")
    assert host.run("config", "get", "disk_cap").stdout == "auto\n"


def test_a_key_that_a_variable_holds_is_refused(host):
    done = host.run("config", "set", "ttl", "1h", check=False, PENDRA_KV_TTL="2h")
    assert (done.returncode, "PENDRA_KV_TTL" in done.stderr) == (2, True)
    host.start_keeper(PENDRA_KV_RAM="1GiB")
    done = host.run("config", "set", "ram", "2GiB", check=False)
    assert (done.returncode, "PENDRA_KV_RAM" in done.stderr) == (2, True)
    assert host.home.read_file() == {"disk_cap": "4GB"}


def test_a_file_edited_by_hand_applies_and_one_that_breaks_changes_nothing(host):
    host.start_keeper()
    with Borrower(host) as engine:
        host.home.settings_file.write_text("# Ours.\r\nprivate = All\r\nram = 64 MiB  # Small.\r\n")
        eventually(lambda: host.status().tiers["ram"].limit_bytes == 64 * 2**20)
        host.home.settings_file.write_text("privat = all\n")
        assert "privat" in eventually(lambda: host.status().settings_problem)
        engine.store(keys_of("still private", 4))
        assert host.settle().tiers["ram"].limit_bytes == 64 * 2**20
        assert not host.files()
        host.run("config", "unset", "privat")
        assert host.status().settings_problem is None


@pytest.mark.parametrize("running", [True, False], ids=["with a keeper", "without"])
def test_clear_erases_one_salt_then_one_model_then_all(host, running):
    host.start_keeper()
    for model in "ab":
        with Borrower(host, model) as engine:
            for salt in ("alice", "bob"):
                engine.store(keys_of(salt, 4), salt=salt)
            host.settle()
    if not running:
        host.shut_down()
    assert "No copies match" in host.run("clear", "--model", "c").stdout
    for options, blocks, files in (
        (["--salt", "alice"], 8, 2),
        (["--model", "a"], 4, 1),
        ([], 4, 0),
    ):
        erased = host.json("clear", *options)
        assert erased["ram_bytes"] == blocks * BLOCK * running
        assert erased["disk_bytes"] // BLOCK == blocks
        assert len(host.files()) == files


def test_leaving_the_disk_with_no_keeper_deletes_the_saved_copies(host):
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys_of("saved", 4))
    host.shut_down()
    assert host.files()
    host.run("config", "set", "ownership", "pendra")
    assert not host.files()


def findings(host, *options, **variables):
    report = host.json("doctor", *options, **variables)
    return report["ok"], {check["check"]: check for check in report["checks"]}


def test_doctor_passes_a_good_install_and_leaves_nothing_behind(host):
    ok, checks = findings(host, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:False")
    assert ok and "allocator" not in checks
    assert checks["plugin"]["detail"] == "loads in vLLM"
    expected = {"vLLM", "RAM share", "memory", "lock limit", "swap", "drive", "read speed"}
    assert expected <= checks.keys()
    assert not host.cache_dir.exists()


@pytest.mark.parametrize(
    ("variables", "check", "level"),
    [
        ({"VLLM_PLUGINS": "cpu_rig"}, "plugin", "fail"),
        ({"PENDRA_KV_RAM": "50"}, "settings", "fail"),
        ({"PENDRA_KV_CACHE_DIR": "/dev/null/cache"}, "cache folder", "fail"),
        ({"PENDRA_KV_CACHE_DIR": "/dev/shm/pendra-doctor"}, "drive", "warn"),
        ({"PENDRA_KV_RAM": "100%"}, "RAM share", "warn"),
        ({"PENDRA_KV_KEEPER": "external"}, "keeper", "warn"),
        (
            {"PYTORCH_CUDA_ALLOC_CONF": "backend:native,expandable_segments:True"},
            "allocator",
            "warn",
        ),
    ],
)
def test_doctor_names_a_fault_and_its_fix(host, variables, check, level):
    ok, checks = findings(host, "--quick", **variables)
    assert (ok, checks[check]["level"]) == (level != "fail", level)
    assert checks[check]["fix"]
    assert host.run("doctor", "--quick", check=False, **variables).returncode == (not ok)


@pytest.mark.parametrize(
    ("point", "kind", "in_container", "level", "word"),
    [
        ("/", "overlay", True, "warn", "container"),
        ("/", "btrfs", True, "warn", "container"),
        ("/cache", "ext4", True, "ok", "its own"),
        ("/", "ext4", False, "ok", "shared"),
        ("/home", "nfs4", False, "warn", "network"),
    ],
)
def test_doctor_judges_the_drive(point, kind, in_container, level, word):
    finding = judge_drive(point, kind, in_container)
    assert (finding.level, word in finding.detail) == (level, True)


@pytest.mark.parametrize("command", ["status", "config", "clear", "stop", "doctor --quick"])
def test_no_command_waits_for_torch_or_vllm(host, command):
    run = [sys.executable, "-X", "importtime", "-c", "from pendra_vllm.cli.app import app; app()"]
    done = subprocess.run([*run, *command.split()], env=host.env, capture_output=True, text=True)
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "vllm", "numpy"}


def test_changes_that_leave_the_disk_in_use_erase_nothing(host, tmp_path):
    host.start_keeper()
    with Borrower(host) as engine:
        engine.store(keys_of("saved", 4))
    host.settle()
    files = host.files()
    (tmp_path / "link").symlink_to(host.cache_dir)
    (tmp_path / "file").touch()
    host.run("config", "set", "cache_dir", tmp_path / "link")
    assert host.run("config", "set", "cache_dir", tmp_path / "file", check=False).returncode == 2
    host.run("config", "set", "cache_dir", host.cache_dir)
    host.shut_down()
    host.run("config", "unset", "cache_dir")
    host.run("config", "set", "ttl", "48h", PENDRA_KV_CACHE="memory")
    assert host.files() == files


def test_a_file_that_is_empty_for_a_moment_changes_nothing(host):
    host.run("config", "set", "mode", "memory")
    host.start_keeper()
    text = host.home.settings_file.read_text()
    host.home.settings_file.write_text("")
    time.sleep(1)
    assert host.status().mode == "memory"
    host.home.settings_file.write_text(text)
