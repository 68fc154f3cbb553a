"""Printing. Model names and paths are users' text, and stay text."""

from rich.console import Console


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
