"""The shared tier: a client of a store that the operator runs."""
