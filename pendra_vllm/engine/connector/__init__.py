"""vLLM's KV connector: a side in the scheduler, and one in each worker."""
