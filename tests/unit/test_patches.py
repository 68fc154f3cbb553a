"""The patches fit the installed vLLM."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from ..support.models import ROOT

PATCHES = sorted((ROOT / "patches").glob("*.patch"))
TABLE = [
    line for line in (ROOT / "patches/README.md").read_text().splitlines() if line.startswith("| [")
]


def touched(patches, side):
    """Side "a" has the files that must be there already, and "b" those that result."""
    text = "".join(patch.read_text() for patch in patches)
    return set(re.findall(rf"^(?:---|\+\+\+) {side}/(vllm/\S+)$", text, re.MULTILINE))


def apply_patches(patches, folder):
    for name in touched(patches, "a"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink(missing_ok=True)  # It may be a link to the installed one.
        shutil.copyfile(metadata.distribution("vllm").locate_file(name), folder / name)
    # Inside another repository, git would skip these paths and report success.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env["GIT_CEILING_DIRECTORIES"] = str(folder.parent)
    for patch in patches:
        subprocess.run(
            ["git", "apply", "--whitespace=error", patch], cwd=folder, env=env, check=True
        )


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
@pytest.mark.parametrize(
    "patches",
    [*(pytest.param([p], id=p.stem) for p in PATCHES), pytest.param(PATCHES, id="all-in-order")],
)
def test_patches_apply_and_compile(patches, tmp_path):
    vllm = metadata.distribution("vllm")
    apply_patches(patches, tmp_path)
    assert touched(patches, "b")
    for name in touched(patches, "b"):
        source, installed = (tmp_path / name).read_bytes(), Path(vllm.locate_file(name))
        assert not installed.exists() or source != installed.read_bytes(), name
        compile(source, name, "exec", dont_inherit=True)


def test_the_readme_has_a_row_for_each_patch():
    linked = [re.search(r"\]\((\S+\.patch)\)", row)[1] for row in TABLE]
    assert linked == [patch.name for patch in PATCHES]
