"""The RAM tier: shared segments, their index, and eviction."""
