"""The vLLM releases that this one supports, and what to install on any other."""

import re

from . import __version__

SUPPORTED_VLLM = ("0.34", "0.35", "0.36")  # The three newest minors, oldest first.


def minor_of(version: str) -> tuple[int, ...]:
    """(0, 36) for 0.36.1rc1.dev7+g1a2b3c.cu130, and () for a build with no number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_supported(version: str) -> bool:
    return minor_of(version) in map(minor_of, SUPPORTED_VLLM)


def describe_support() -> str:
    *older, newest = SUPPORTED_VLLM
    return f"pendra-vllm {__version__} supports vLLM {', '.join(older)} and {newest}"


def what_to_install(version: str | None) -> str:
    """In place of an unsupported vLLM, or of none."""
    command = f"`pip install 'vllm=={SUPPORTED_VLLM[-1]}.*'`"
    if version and minor_of(version) > minor_of(SUPPORTED_VLLM[-1]):
        return f"Upgrade pendra-vllm, or go back with {command}."
    return f"Install one of those, for example with {command}."
