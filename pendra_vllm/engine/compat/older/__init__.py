"""What differs before the newest vLLM. A release's classes go once it is no longer supported."""
