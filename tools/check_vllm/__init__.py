"""Lists what has moved in a vLLM, of all that we rely on. It reads source, and runs none."""
