"""Applies `patches/` to copies of the installed vLLM's files."""

import os
import re
import shutil
import subprocess
from importlib import metadata

from .models import ROOT

PATCHES = sorted((ROOT / "patches").glob("*.patch"))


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
