"""Printing. Model names and paths are users' text, and stay text."""

from rich.console import Console


class InputError(Exception):
    """What the user gave can't be used. Its message names the cause."""


def console(*, stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def show_count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"
