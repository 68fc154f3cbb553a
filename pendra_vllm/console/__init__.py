"""The web page: memory and storage, the cache breakdown, and the settings."""
