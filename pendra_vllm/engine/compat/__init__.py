"""The only code that wraps vLLM or uses its private names. It checks each of them at the start."""
