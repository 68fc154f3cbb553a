"""The code that moves the bytes, where vLLM has none that is quick enough."""
