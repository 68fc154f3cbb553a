"""What the keeper holds: RAM segments, disk files, their indexes and eviction."""
