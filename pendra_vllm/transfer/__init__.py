"""Moves bytes between the KV pool and shared segments. Needs no vLLM."""
