"""The `pendra-vllm` command. All of it runs in the main thread."""
