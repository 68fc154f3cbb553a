"""Commands for maintainers. They are not shipped."""
