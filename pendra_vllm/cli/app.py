"""The commands. Each imports what it needs only when it runs, so that all start at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer

from ..keeper.home import Home, own_variables
from ..rules.settings import SettingsError

app = typer.Typer(
    help="Looks after the KV cache of `vllm serve MODEL --kv-connector pendra`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _fail(message: object, code: int) -> NoReturn:
    typer.echo(f"pendra-vllm: {message}", err=True)
    raise typer.Exit(code)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    """Exit code 2 is for what the user typed, and 1 for what went wrong."""
    try:
        yield
    except SettingsError as error:
        _fail(error, 2)
    except OSError as error:
        _fail(error, 1)


@app.command()
def status(as_json: Json = False) -> None:
    """Show what each tier holds, and what it has saved."""
    from . import status

    with _reporting_errors():
        status.show(Home.from_environ(), as_json)


@app.command()
def keeper() -> None:
    """Run the keeper in the foreground, as a service or sidecar."""
    from ..keeper import server

    with _reporting_errors():
        server.run(Home.from_environ(), own_variables())


@app.command()
def stop() -> None:
    """Finish the keeper's writes and stop it. Copies in RAM are lost."""
    from . import control

    with _reporting_errors():
        typer.echo(control.stop(Home.from_environ()))
