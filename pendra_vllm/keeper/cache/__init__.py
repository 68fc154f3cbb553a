"""RAM and the store below it as one cache: lookups, leases, reads and write-behind."""
