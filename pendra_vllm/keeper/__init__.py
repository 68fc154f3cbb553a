"""The process that owns the tiers. Only its loop changes their state; threads do the I/O."""
