"""Stores, on the scheduler's side: whose each pool block is, and which go to RAM when."""
