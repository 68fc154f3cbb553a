"""The `pendra-vllm` command."""
