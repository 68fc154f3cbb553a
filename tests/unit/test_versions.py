"""Which vLLM releases are accepted, and that every place that lists them agrees."""

import re
import tomllib
from unittest.mock import patch

import pytest

from pendra_vllm import versions
from pendra_vllm.cli.doctor import checks
from pendra_vllm.versions import SUPPORTED_VLLM

from ..support.models import ROOT


@pytest.mark.parametrize(
    "version", ["0.34.0", "0.35.2", "0.36.0+cu129", "0.36.1rc1.dev7+g1a2b3c", "0.34.0.post1"]
)
def test_any_build_of_a_supported_minor_is_accepted(version):
    assert versions.is_supported(version)


@pytest.mark.parametrize(
    ("version", "fix"),
    [
        ("0.37.0rc1", "Upgrade pendra-vllm, or go back with"),
        ("1.34.0", "Upgrade pendra-vllm, or go back with"),
        ("0.33.0", "Install one of those"),
        ("0.3.6", "Install one of those"),
        ("dev", "Install one of those"),
    ],
)
def test_doctor_says_what_to_install_in_place_of_another(version, fix):
    with patch.object(checks.metadata, "version", return_value=version):
        (finding,) = checks._check_install(quick=True)
    assert (finding.level, finding.detail.startswith(version)) == ("fail", True)
    assert "0.34, 0.35 and 0.36" in finding.detail
    assert finding.fix.startswith(fix) and "pip install 'vllm==0.36.*'" in finding.fix


def test_the_makefile_the_extra_and_the_manual_name_the_same_releases():
    pinned = re.findall(r"^(?:OLDER|NEWEST)_VLLM := (.*)", (ROOT / "Makefile").read_text(), re.M)
    assert tuple(x.rpartition(".")[0] for x in " ".join(pinned).split()) == SUPPORTED_VLLM
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    major, minor = versions.minor_of(SUPPORTED_VLLM[-1])
    assert extras["vllm"] == [f"vllm>={SUPPORTED_VLLM[0]},<{major}.{minor + 1}"]
    rows = re.findall(r"^\| (\d\.\d+) \|", (ROOT / "docs/versions.md").read_text(), re.M)
    assert tuple(sorted(rows)) == SUPPORTED_VLLM
