"""Finds the source of the vLLM that is asked for, and fetches a release that isn't here yet."""

import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_VERSION = re.compile(r"\d+\.\d+[\w.+]*")


class NoVllm(Exception):
    pass


def installed() -> Path:
    spec = importlib.util.find_spec("vllm")  # This doesn't import it.
    if spec is None or spec.origin is None:
        raise NoVllm("There is no vLLM here to compare with. Run `make setup`.")
    return Path(spec.origin).parent


def locate(target: str, downloads: Path) -> Path:
    """The package's own folder."""
    if not (folder := Path(target)).is_dir():
        if not _VERSION.fullmatch(target):
            raise NoVllm(f"{target!r} is neither a version, such as 0.37.0, nor a folder.")
        if not (folder := downloads / target).is_dir():
            _fetch(target, folder)
    for package in (folder / "vllm", folder):
        if (package / "__init__.py").is_file() and (package / "envs.py").is_file():
            return package
    raise NoVllm(f"{folder} holds no vLLM. Give a checkout, or an installed package's folder.")


def _fetch(version: str, folder: Path) -> None:
    if not (uv := shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")):
        raise NoVllm("Fetching a release takes uv. Run `make setup`, or give a folder.")
    print(f"Fetching vLLM {version} into {folder}", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Half a download must not pass for a release. A source archive would start a long build.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        whole = Path(scratch, "whole")
        command = [uv, "pip", "install", "--quiet", "--no-deps", "--only-binary", ":all:"]
        command += ["--python", sys.executable, "--target", str(whole), f"vllm=={version}"]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise NoVllm(f"Couldn't fetch vLLM {version}:\n{done.stderr.strip()}")
        whole.rename(folder)
