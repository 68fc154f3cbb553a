"""Keeps vLLM's KV cache in pinned host RAM and on NVMe."""

__version__ = "0.3.0"
SUPPORTED_VLLM = "0.36"  # Its offloading interfaces change in most releases.
