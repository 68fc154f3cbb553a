"""Pure functions and records, for any thread. None does I/O, or imports the other folders."""
