"""Keeps vLLM's KV cache in pinned host RAM and on NVMe."""

__version__ = "0.3.0"
