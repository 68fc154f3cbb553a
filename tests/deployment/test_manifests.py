"""The deployment examples, each before its own tool. Nothing here runs a container."""

import io
import json
import shutil
import subprocess
from importlib import metadata

import pytest
import yaml
from dockerfile_parse import DockerfileParser

from pendra_vllm import __version__
from pendra_vllm.ipc.home import own_variables
from pendra_vllm.rules.settings import resolve

from ..support.host import BIN
from ..support.models import ROOT
from ..support.server import PENDRA
from .test_install import SOURCES

DEPLOY = ROOT / "examples" / "deploy"


def run(tool, *words):
    if not (path := shutil.which(tool) or shutil.which(tool, path=BIN)):
        pytest.skip(f"needs {tool}")
    done = subprocess.run([path, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def dockerfile():
    return DockerfileParser(fileobj=io.BytesIO((DEPLOY / "Dockerfile").read_bytes())).structure


def test_the_dockerfile_makes_a_home_that_any_user_can_write_to(tmp_path):
    *_, variable, step, _ = (s for s in dockerfile() if s["instruction"] != "COMMENT")
    assert (variable["instruction"], step["instruction"]) == ("ENV", "RUN")
    name = variable["value"].partition("=")[0]
    run("env", f"{name}={tmp_path}/lib/pendra", "sh", "-c", step["value"])
    assert (tmp_path / "lib/pendra").stat().st_mode & 0o7777 == 0o1777


def test_the_dockerfile_copies_what_the_install_test_builds_from():
    steps = dockerfile()
    words = {s["instruction"]: s["value"] for s in steps}
    copied = [name for s in steps if s["instruction"] == "COPY" for name in s["value"].split()[:-1]]
    assert sorted(copied) == sorted(SOURCES)
    assert words["FROM"] == f"vllm/vllm-openai:v{metadata.version('vllm')}"
    assert json.loads(words["ENTRYPOINT"]) == ["vllm", "serve", *PENDRA]


def test_compose():
    shown = run("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json")
    keeper, vllm = (json.loads(shown.stdout)["services"][name] for name in ("keeper", "vllm"))
    assert keeper["volumes"][0] in vllm["volumes"]
    assert resolve(own_variables(keeper["environment"]), {}).ram.percent == 85
    assert resolve(own_variables(vllm["environment"]), {}).keeper == "external"


def test_kubernetes():
    pod = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))["spec"]["template"]
    for container in (*pod["spec"]["initContainers"], *pod["spec"]["containers"]):
        assert container["image"].endswith(__version__)
        assert resolve(own_variables({v["name"]: v["value"] for v in container["env"]}), {}).origins
    run("kubernetes-validate", "--strict", DEPLOY / "kubernetes.yaml")


def test_systemd(tmp_path):
    for unit in DEPLOY.glob("*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/vllm/bin", str(BIN)))
    assert run("systemd-analyze", "verify", *tmp_path.iterdir()).stderr == ""
