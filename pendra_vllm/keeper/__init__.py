"""The process that owns both tiers, and the client that talks to it."""
