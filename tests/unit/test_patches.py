"""The patches fit the installed vLLM, and their README accounts for each run-time wrap."""

import ast
import re
import shutil
from importlib import metadata
from pathlib import Path

import pytest

from ..support.models import ROOT
from ..support.patches import PATCHES, apply_patches, touched

TABLE = [
    line for line in (ROOT / "patches/README.md").read_text().splitlines() if line.startswith("| [")
]


def wrapped_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "wrap":
            yield ast.literal_eval(node.args[1])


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


def test_the_readme_names_each_wrap_beside_its_file():
    wraps = {
        (path.name, name)
        for path in (ROOT / "pendra_vllm/engine").rglob("*.py")
        for name in wrapped_names(path.read_text())
    }
    assert wraps
    missing = [
        (file, name)
        for file, name in sorted(wraps)
        if not any(f"`{file}`" in row and re.search(rf"[`.]{name}`", row) for row in TABLE)
    ]
    assert missing == []
