"""For tests whose outcome depends on vLLM's release. It imports no vLLM, which is slow."""

from importlib.metadata import version

import pytest

from pendra_vllm.versions import minor_of


def since(release):
    return minor_of(version("vllm")) >= minor_of(release)


def needs(release, why):
    return pytest.mark.skipif(not since(release), reason=f"before vLLM {release}, {why}")


def before(release):
    return pytest.mark.skipif(since(release), reason=f"it is about vLLM before {release}")
