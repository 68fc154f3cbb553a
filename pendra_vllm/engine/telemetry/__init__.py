"""Metrics, KV events and the divergence finder. A failure here can't reach a request."""
