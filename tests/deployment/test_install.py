"""Installing as a user does: outside the checkout, into an environment that has vLLM."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest

from ..insight.test_console import console
from ..support.host import BIN
from ..support.models import ROOT, model
from ..support.server import Server, prompt

SOURCES = ("pyproject.toml", "README.md", "LICENSE", "pendra_vllm")


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in SOURCES[:-1]:
        shutil.copy(ROOT / name, folder)
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "pendra_vllm", folder / "pendra_vllm", ignore=caches)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    (wheel,) = folder.iterdir()
    return wheel


def test_the_wheel_is_pure_and_holds_every_file_of_the_package(source, wheel):
    files = {str(p.relative_to(source)) for p in source.glob("pendra_vllm/**/*") if p.is_file()}
    assert "pendra_vllm/console/static/console.js" in files
    assert {n for n in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in n} == files
    assert wheel.name.endswith("py3-none-any.whl")


def environment_with_vllm(folder):
    """It sees this one's packages but ours through links, which pip would never write through."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)  # It borrows that too.
    (links := folder / "borrowed").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith("pendra"):
            (links / entry.name).symlink_to(entry)
    next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(str(links))
    (folder / "lib/vllm-cpu-rig").symlink_to(BIN.parent / "lib/vllm-cpu-rig")
    script = (BIN / "vllm").read_text().split("\n", 1)[1]
    (folder / "bin/vllm").write_text(f"#!{folder}/bin/python\n{script}")
    (folder / "bin/vllm").chmod(0o755)
    return folder / "bin"


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_beside_vllm_and_does_its_job(
    route, source, wheel, host, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    host.env.pop("PYTHONPATH", None)
    monkeypatch.setenv("PIP_CONSTRAINT", os.devnull)  # A host's own could rule this vLLM out.
    programs = host.programs = environment_with_vllm(tmp_path / "environment")
    if route == "git":
        clone = shutil.copytree(source, tmp_path / "clone")
        for words in ("init -q", "add -A", "-c user.name=t -c user.email=t@localhost commit -qm t"):
            run("git", *words.split(), cwd=clone)
    pip = programs / "python", "-m", "pip"
    before = set(run(*pip, "list", "--format=freeze").split())
    assert f"vllm=={version('vllm')}" in before
    place = wheel.as_uri() if route == "wheel" else f"git+file://localhost{clone}"
    run(*pip, "install", f"pendra-vllm[vllm,valkey,mooncake] @ {place}")
    (added,) = set(run(*pip, "list", "--format=freeze").split()) ^ before
    assert added.replace("_", "-").startswith("pendra-vllm==")

    with Server(host, model("llama"), plain=True) as server:
        assert host.keeper().cmdline()[0].startswith(str(programs))
        cold = server.complete(prompt(route))
        for tier in ("ram", "disk"):
            host.settle()
            server.reset_pool()
            answer, tiers = server.complete_from(prompt(route))
            assert (tiers, answer.agrees_with(cold)) == ({tier: 1024}, True)
            host.restart_keeper()
        with console(host) as url:
            assert "Cache breakdown" in httpx.get(url, trust_env=False).text
            assert httpx.get(url.split("#")[0] + "static/console.css", trust_env=False).is_success
