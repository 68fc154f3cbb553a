"""Which vLLM is running. Every branch on it is in this folder, and names its release."""

import vllm

from ...versions import minor_of


def since(release: str) -> bool:
    return minor_of(vllm.__version__) >= minor_of(release)
