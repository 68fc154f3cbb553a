"""The commands' terminal, and the error for what a user typed."""

from rich.console import Console


class InputError(Exception):
    """What the user gave can't be used. Its message names the cause."""


def console(*, stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)
