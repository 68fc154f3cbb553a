"""Pure functions and records. Nothing here does I/O or imports the rest of the package."""
