"""Values as people type them, and the refusals that keep a typo from writing to disk."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pendra_vllm.rules.settings import SettingsError, Share, key_named, pick_variables, resolve
from pendra_vllm.rules.units import show_duration, show_size

VARIABLES = {
    "mode": "PENDRA_KV_CACHE",
    "ownership": "PENDRA_OWNERSHIP",
    "ram": "PENDRA_KV_RAM",
    "disk_cap": "PENDRA_KV_DISK_CAP",
    "disk_writes": "PENDRA_KV_DISK_WRITES",
    "cache_dir": "PENDRA_KV_CACHE_DIR",
    "ttl": "PENDRA_KV_TTL",
    "density": "PENDRA_KV_DENSITY",
    "private": "PENDRA_KV_PRIVATE",
    "keeper": "PENDRA_KV_KEEPER",
}

SPELLINGS = [
    ("mode", "off", ["off", "OFF", " Off\r\n", '"off"', "'off'", "\u201coff\u201d"]),
    ("mode", "memory", ["memory", "Memory"]),
    ("mode", "memory+nvme", ["memory+nvme", "Memory + NVMe", "memory\u00a0+\tnvme"]),
    ("ownership", "self", ["self"]),
    ("ownership", "rented", ["Rented"]),
    ("ownership", "pendra", ["PENDRA"]),
    ("ram", "auto", ["auto", "Automatic"]),
    ("ram", 0, ["off", "OFF", "0%", "0 GiB"]),
    ("ram", Share(50), ["50%", "50 %", "50.0%", "50 percent"]),
    ("ram", Share(100), ["100%"]),
    ("ram", 64 * 2**30, ["64GiB", "64 gib", "64Gi", "65536 MiB"]),
    ("ram", 3 * 2**29, ["1.5gib"]),
    ("disk_cap", "auto", ["auto", "Automatic", "0", "0 GB"]),
    ("disk_cap", 250 * 10**9, ["250 GB", "250gb", "0.25TB", ".25 TB"]),
    ("disk_cap", 8_200_000_000, ["8.2GB"]),  # One byte short in floating point.
    ("disk_writes", "auto", ["AUTO"]),
    ("disk_writes", "unlimited", ["Unlimited"]),
    ("disk_writes", 2 * 10**12, ["2TB", "2 TB/day", "2TB / d", "2 TB a day", "2TB per day"]),
    ("cache_dir", (Path("/mnt/My Drive"),), ["/mnt/My Drive", '"/mnt/My Drive/"']),
    ("cache_dir", (Path.home() / "fast",), ["~/fast"]),
    ("cache_dir", (Path("off"),), ["./off"]),
    ("cache_dir", (Path("/mnt/pci:/kv"),), ["/mnt/pci://kv"]),
    ("cache_dir", (Path("/a"), Path.home() / "b"), ["/a,~/b", " /a/ , ~/b ", "/a,~/b,"]),
    ("cache_dir", (Path("/a,b"),), ["/a,,b"]),
    ("cache_dir", (Path("/a,"), Path("/b")), ["/a,,,/b"]),
    ("ttl", 8, ["8s", "8 S", "8 seconds"]),
    ("ttl", 86_400, ["24h", "24 Hours", "1d", "1 day"]),
    ("ttl", 5400, ["90m", "1.5h", "1h30m", "1 hr 30 min"]),
    ("density", "standard", ["standard"]),
    ("density", "compact", ["Compact"]),
    ("private", "marked", ["marked"]),
    ("private", "all", ["ALL"]),
    ("keeper", "auto", ["Automatic"]),
    ("keeper", "external", ["External"]),
]

REFUSED = [  # The key, a word of what it takes, and values that are ambiguous or unknown.
    ("mode", "memory+nvme", ["memroy", "of", "nvme", "on", "0", "false", "memory+"]),
    ("ownership", "rented", ["pendar", "pendra-operated", "auto"]),
    ("private", "marked", ["al", "true", "1", "yes"]),
    ("ram", "30%", ["50", "0.5", "64G", "101%", "-5%", "1,5GB", "1e3GB", "nan%", "GiB"]),
    ("disk_cap", "size", ["250", "off", "20%", "-1GB", "1,000 GB", "9" * 5000 + "GB"]),
    ("disk_writes", "unlimited", ["2", "0", "2TB/week", "off"]),
    ("cache_dir", "folder", ["$HOME/x", "a\0b", "a\nb", "~nobody-at-all/x", "OFF", "none", "auto"]),
    ("cache_dir", "twice", ["/mnt/a,b", "a,/b", "/a,", ",", "/a,s3://b", "/a, ,/b"]),
    ("cache_dir", "not a URL", ["s3://bucket/kv", "'GS://b'", "file:///mnt/kv", "s3:/bucket"]),
    ("cache_dir", "not a URL", ["hdfs://name:8020/kv", "git+ssh://h/kv", "simplecache::s3://b"]),
    ("ttl", "24h", ["24", "0s", "-1h", "1h30", "5ms", "1 month", "never", "1.2.3h", "inf"]),
    ("density", "compact", ["fp8"]),
    ("keeper", "external", ["off"]),
]


def from_environ(environ, file=None):
    return resolve(pick_variables(environ), file or {})


def test_defaults():
    settings = from_environ({})
    assert {key: getattr(settings, key) for key in VARIABLES} == {
        "mode": "memory+nvme",
        "ownership": "self",
        "ram": "auto",
        "disk_cap": "auto",
        "disk_writes": "auto",
        "cache_dir": (Path("kvcache"),),
        "ttl": 24 * 3600,
        "density": "standard",
        "private": "marked",
        "keeper": "auto",
    }


@pytest.mark.parametrize(("key", "value", "texts"), SPELLINGS)
def test_spellings(key, value, texts):
    for text in texts:
        assert getattr(from_environ({VARIABLES[key]: text}), key) == value, text
        assert getattr(from_environ({}, {key: text}), key) == value, text


@pytest.mark.parametrize(("key", "takes", "texts"), REFUSED)
def test_a_refusal_names_the_setting_its_source_and_what_it_takes(key, takes, texts):
    for text in texts:
        for source, environ, file in (
            (VARIABLES[key], {VARIABLES[key]: text}, {}),
            ("settings file", {}, {key: text}),
        ):
            with pytest.raises(SettingsError) as refusal:
                from_environ(environ, file)
            before, _, after = str(refusal.value).partition(f"{key} takes")
            assert source in before and takes in after and len(before) < 200, text


@given(
    st.sampled_from(list(VARIABLES)),
    st.lists(st.sampled_from([*"019.,%~/ '-es\0\u0663\u00b2\udce9", "GB", "off"])).map("".join),
)
def test_any_text_is_read_or_refused_by_name(key, text):
    try:
        assert key in resolve({}, {key: text}).origins
    except SettingsError as error:
        assert f"{key} takes" in str(error)


@pytest.mark.parametrize("empty", ["", "  ", '""', "\r"])
def test_an_empty_variable_is_unset(empty):
    environ = dict.fromkeys(VARIABLES.values(), empty)
    assert from_environ(environ, {"mode": "off"}) == from_environ({}, {"mode": "off"})


def test_a_variable_beats_the_file_which_beats_the_default():
    settings = from_environ({"PENDRA_KV_TTL": "1s"}, {"ttl": "2s", "mode": "off"})
    assert (settings.ttl, settings.mode, settings.ram) == (1, "off", "auto")
    assert settings.origins == {"ttl": "PENDRA_KV_TTL", "mode": "the settings file"}


@pytest.mark.parametrize(
    ("environ", "file", "mode"),
    [
        ({"PENDRA_OWNERSHIP": "pendra"}, {}, "memory"),
        ({}, {"ownership": "pendra"}, "memory"),
        ({"PENDRA_OWNERSHIP": "pendra"}, {"mode": "memory+nvme"}, "memory+nvme"),
        ({"PENDRA_KV_CACHE": "off"}, {"ownership": "pendra"}, "off"),
        ({"PENDRA_OWNERSHIP": "rented"}, {"ownership": "pendra"}, "memory+nvme"),
    ],
)
def test_pendras_workers_keep_off_the_disk_unless_told(environ, file, mode):
    assert from_environ(environ, file).mode == mode


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("PENDRA_KV_CAHCE", "off", "PENDRA_KV_CACHE"),
        ("PENDRA_KVCACHE", "off", "PENDRA_KV_CACHE"),
        ("PENRDA_KV_CACHE", "off", "PENDRA_KV_CACHE"),
        ("pendra_kv_cache", "off", "PENDRA_KV_CACHE"),
        ("PENDRA_KV_MODE", "memory", "PENDRA_KV_CACHE"),
        ("PENDRA_MODE", "memory", "PENDRA_KV_CACHE"),
        ("PENDRA_KV_NO_DISK", "1", "PENDRA_KV_CACHE"),
        ("PENDRA_OWNERSHP", "pendra", "PENDRA_OWNERSHIP"),
        ("PENDRA_OWNER", "pendra", "PENDRA_OWNERSHIP"),
        ("PENDRA_KV_OWNERSHIP", "pendra", "PENDRA_OWNERSHIP"),
        ("PENDRA_PRIVATE", "all", "PENDRA_KV_PRIVATE"),
        ("PENDRA_KV_PRIVACY", "all", "PENDRA_KV_PRIVATE"),
    ],
)
def test_a_misspelt_variable_is_refused(name, value, meant):
    with pytest.raises(SettingsError, match=f"{name}.*{meant}"):
        pick_variables({name: value})


def test_other_programs_variables_are_left_alone():
    others = {
        "PENDRA_API_KEY": "k",
        "PENDRA_HOME": "/srv",
        "PENDRA_MODE": "production",
        "PENDRA_OWNER": "alice",
        "PENDRA_KV_SERVICE_HOST": "x",  # Kubernetes sets these for a service named pendra-kv.
        "PENDRA_KV_PORT_80_TCP": "x",
        "VLLM_CACHE_ROOT": "/srv",
    }
    assert pick_variables(others | {"PENDRA_KV_TTL": "8s"}) == {"PENDRA_KV_TTL": "8s"}


def test_keys_are_forgiven_their_case_but_not_their_spelling():
    assert {key_named(name) for name in ("disk-cap", "Disk Cap", " DISK_CAP ")} == {"disk_cap"}
    for typo, meant in (("mdoe", "mode"), ("owner", "ownership"), ("privat", "private")):
        with pytest.raises(SettingsError, match=f"{typo}.*{meant}"):
            key_named(typo)


def test_what_is_shown():
    assert [show_size(size) for size in (None, 0, 3 * 2**29)] == ["-", "0 B", "1.5 GiB"]
    assert show_size(250 * 10**9, decimal=True) == "250 GB"
    assert [show_duration(seconds) for seconds in (8, 5400, 86_400)] == ["8s", "90m", "24h"]


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("shared", "mooncake://127.0.0..1:50051"),
        ("shared", "valkey://:SECRET@host:port"),
        ("key_file", "SECRETq3Zr8/XkP0aLm+7vBnYt5WcDfGh2JsUe9OiRz4TyKxNb6MwVl1CpAd8EgH"),
    ],
)
def test_a_bad_address_or_a_key_given_as_a_path_is_refused_and_not_shown(key, text):
    with pytest.raises(SettingsError, match=key) as refusal:
        resolve({}, {key: text})
    assert "SECRET" not in str(refusal.value)
