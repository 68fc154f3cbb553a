"""The settings file, as editors leave it and as `config set` rewrites it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pendra_vllm
from pendra_vllm.ipc.home import Home, own_variables
from pendra_vllm.rules.settings import SettingsError


@pytest.fixture(scope="module")
def home_with(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("home"))

    def write(content):
        home.settings_file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return home

    return write


def test_where_the_home_and_the_cache_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text, path in (("", ".pendra"), ("~/x", "x"), ("'~/x'", "x")):
        assert Home.from_environ({"PENDRA_VLLM_HOME": text}).path == Path.home() / path
    home = Home.from_environ({"PENDRA_VLLM_HOME": "home"})
    assert home.cache_dirs(home.settings({})) == [tmp_path / "home/kvcache"]
    variables = own_variables({"PENDRA_KV_CACHE_DIR": "fast"})
    assert home.cache_dirs(home.settings(variables)) == [tmp_path / "fast"]
    assert not home.path.exists()  # Reading creates nothing.


@pytest.mark.parametrize(
    "text",
    [
        'mode = "off"\nram = "30%"\n',
        '\ufeffmode = "off"\r\nram = "30%"\r\n',
        "\ufeffmode = off\r\nram = 30%\r\n",
        "mode=off\n\n\tram\t=\t30%  ",
        "# mode = memory\nmode = off  # for now\nram = '30%' # of \"all\"",
        "Mode = \u201coff\u201d\nRAM = 30 %\n",
    ],
)
def test_it_is_read_as_editors_leave_it(home_with, text):
    settings = home_with(text).settings({})
    assert (settings.mode, settings.ram.percent) == ("off", 30)


def test_bare_values_keep_what_toml_would_take_for_syntax(home_with):
    home = home_with('cache_dir = /mnt/a#1\\n "b" # fast\ndisk-cap = 0\n')
    assert home.read_file() == {"cache_dir": '/mnt/a#1\\n "b"', "disk_cap": "0"}


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("mode = off\nmode = memory\n", "mode"),
        ("mode = off\nMODE = memory\n", "mode is set twice"),
        ("[cache]\nmode = off\n", "'cache' is not a setting"),
        ("[mode]\nvalue = off\n", "mode takes"),
        ("cache.mode = 'off'\n", "'cache' is not a setting"),
        ("onwership = pendra\n", "Did you mean ownership"),
        ("private = true\n", "private takes marked or all"),
        ("ram = 50\n", "ram takes"),
        ('mode = ""\n', "mode takes"),
        ("ttl = 8s\nmode =\n", "line 2"),
        ("mode: off\n", "line 1"),
        ('mode = "off\n', "line 1"),
        ("mode = off\n".encode("utf-16"), "UTF-8"),
        pytest.param("mode = off\n".ljust(64 * 1024 + 1, "#"), "64 KiB", id="too large"),
        pytest.param("a.b = " + "[" * 5000, "line", id="too deep"),
    ],
)
def test_a_broken_file_is_refused_by_name(home_with, content, says):
    home = home_with(content)
    with pytest.raises(SettingsError) as refusal:
        home.read_file()
    assert str(refusal.value).startswith(str(home.settings_file)) and says in str(refusal.value)


def test_a_file_at_the_size_limit_is_read(home_with):
    assert home_with("mode = off\n".ljust(64 * 1024, "#")).read_file() == {"mode": "off"}


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.symlink_to("unmounted/file")])
def test_an_unreadable_file_is_not_taken_for_an_absent_one(tmp_path, make):
    make(Home(tmp_path).settings_file)
    with pytest.raises(SettingsError, match="can't be read"):
        Home(tmp_path).read_file()


@given(st.lists(st.sampled_from(["mode", "off", " = ", '"""', *"\n\r\"'#[]{}.\\\0\x7f\ufeff "])))
def test_any_text_is_read_or_refused(home_with, words):
    home = home_with("".join(words))
    try:
        assert set(home.read_file()) <= {"mode"}
    except SettingsError as error:
        assert str(home.settings_file) in str(error)


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        ("# a\n\nttl = '1h'  # b\n# c\n", "8s", '# a\n\nttl = "8s"  # b\n# c\n'),
        ("ttl = '1h'\n", "it's", 'ttl = "it\'s"\n'),
        ("TTL = 1h # b", "8s", 'TTL = "8s" # b'),
        ("ttl = soon # b\n", "8s", 'ttl = "8s" # b\n'),
        ("ttl = 1h\nTTL = 2h\n", "8s", 'ttl = "8s"\n'),
        ("mode = off", "8s", 'mode = "off"\nttl = "8s"\n'),
        ("mode = off # a", "8s", 'mode = "off" # a\nttl = "8s"\n'),
        ("# a", "8s", '# a\nttl = "8s"\n'),
        ("mode = off\n# a", "8s", 'mode = "off"\n# a\nttl = "8s"\n'),
        ("\ufeff# a\r\nttl = 1h\r\n", "8s", '# a\nttl = "8s"\n'),
        ("# a\nttl = 1h\nmode = off # c\n", None, '# a\nmode = "off" # c\n'),
        ("# a\n", None, "# a\n"),
    ],
)
def test_a_write_keeps_comments_and_other_lines(home_with, before, value, after):
    home = home_with(before)
    home.write_setting("ttl", value)
    assert home.settings_file.read_text() == after


@pytest.mark.parametrize("folder", ['/a "b" #c', "/a\\n", "/it's = x", "/donn\u00e9es"])
def test_what_is_written_is_read_back(tmp_path, folder):
    home = Home(tmp_path / "new")
    home.write_setting("cache_dir", folder)
    assert home.read_file() == {"cache_dir": folder}
    assert home.path.stat().st_mode & 0o777 == 0o700


def test_a_file_that_cant_be_parsed_is_not_overwritten(home_with):
    home = home_with("ownership: pendra\n")
    with pytest.raises(SettingsError, match="line 1"):
        home.write_setting("ttl", "8s")
    assert home.settings_file.read_text() == "ownership: pendra\n"


def test_a_linked_file_is_written_through_its_link(tmp_path):
    home, target = Home(tmp_path), tmp_path / "dotfile"
    target.touch()
    home.settings_file.symlink_to(target)
    home.write_setting("mode", "off")
    assert target.read_text() == 'mode = "off"\n'


WRITERS = """
import os, sys
from pendra_vllm.ipc.home import Home
home = Home.from_environ()
for key, unit in dict(ram="MB", disk_cap="GB", disk_writes="TB", ttl="s", cache_dir="x").items():
    if os.fork() == 0:
        for count in range(1, 13):
            home.write_setting(key, f"{count}{unit}")
            assert home.read_file()[key] == f"{count}{unit}"  # No other writer has undone it.
        sys.exit()
sys.exit(any([os.wait()[1] for _ in range(5)]))
"""


def test_concurrent_writers_lose_nothing(home_with):
    home = home_with("# mine\n")
    subprocess.run(
        [sys.executable, "-c", WRITERS],
        env=os.environ | {"PENDRA_VLLM_HOME": str(home.path)},
        cwd=Path(pendra_vllm.__file__).parents[1],
        check=True,
    )
    assert sorted(home.read_file().values()) == ["12GB", "12MB", "12TB", "12s", "12x"]
    assert home.settings_file.read_text().startswith("# mine\n")
