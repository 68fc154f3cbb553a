"""The commands. Each imports what it needs only when it runs, so that all start at once."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from .. import __version__
from ..ipc.home import Home, own_variables
from ..rules.settings import SettingsError
from ..rules.units import printable
from .output import InputError

if TYPE_CHECKING:
    from ..ipc.protocol import Clear

app = typer.Typer(
    help="Looks after the KV cache of `vllm serve MODEL --kv-connector pendra`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
config_app = typer.Typer(help="Show or change the settings.")
app.add_typer(config_app, name="config")
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask before copies are deleted.")]
ApiKey = Annotated[str | None, typer.Option(envvar="VLLM_API_KEY", help="The server's API key.")]
Model = Annotated[str | None, typer.Option(help="Only this model's, by name or path.")]
Salt = Annotated[str | None, typer.Option("--salt", "--cache-salt", help="Only this cache_salt's.")]


def _fail(message: object, code: int) -> NoReturn:
    typer.echo(printable(f"pendra-vllm: {message}"), err=True)
    raise typer.Exit(code)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    """Exit code 2 is for what the user typed, and 1 for what went wrong."""
    try:
        yield
    except (SettingsError, InputError) as error:
        _fail(error, 2)
    except OSError as error:
        _fail(error, 1)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"pendra-vllm {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", "-V", callback=_print_version, help="Print the version."),
    ] = False,
) -> None:
    pass


def _which(model: str | None, salt: str | None) -> "Clear":
    from ..ipc.protocol import Clear
    from ..rules.keys import salt_digest

    if "" in (model, salt):
        _fail("--model and --salt take a value. Leave them out to mean everything.", 2)
    names = [model, os.path.realpath(model)] if model else []
    return Clear(None, names, salt_digest(salt) if salt else None, thorough=True)


@app.command()
def status(
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh each second.")] = False,
) -> None:
    """Show what each tier holds, and what it has saved."""
    from . import status

    with _reporting_errors(), suppress(KeyboardInterrupt, BrokenPipeError):
        (status.watch if watch else status.show)(Home.from_environ(), as_json)


@app.command()
def advise(as_json: Json = False) -> None:
    """Show the reuse that more or less RAM or disk would have given, and what to change."""
    from . import advise

    with _reporting_errors():
        advise.show(Home.from_environ(), as_json)


@app.command()
def requests(
    id: Annotated[str, typer.Argument(help="A response's id, or any part of it.")] = "",
    last: Annotated[int, typer.Option("--last", "-n", min=1, max=10_000, help="How many.")] = 20,
    as_json: Json = False,
) -> None:
    """Show recent requests: the tokens from each tier, and why the rest missed."""
    from . import requests

    with _reporting_errors():
        requests.show(Home.from_environ(), id, last, as_json)


@app.command()
def ls(model: Model = None, salt: Salt = None, as_json: Json = False) -> None:
    """Show what is held, by model, tenant, tier and age, and whether an engine can use it."""
    from . import ls

    with _reporting_errors():
        ls.show(Home.from_environ(), _which(model, salt), as_json)


@app.command()
def warm(
    files: Annotated[list[Path], typer.Argument(help="Saved requests, or a text file each.")],
    url: Annotated[str, typer.Option(help="A server with Pendra.")] = "http://localhost:8000",
    keep: Annotated[str, typer.Option(help="For how long. 0 lets them go again.")] = "24h",
    model: Annotated[str | None, typer.Option(help="In place of the saved name.")] = None,
    salt: Annotated[
        str | None, typer.Option("--salt", "--cache-salt", help="In place of the saved one.")
    ] = None,
    as_system: Annotated[
        bool, typer.Option("--as-system", help="Send a text as a chat's system message.")
    ] = False,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, max=64, help="At once.")] = 4,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """Send prompts ahead of their traffic, and keep them. Exits with 1 if any isn't kept."""
    from .remote import Remote
    from .warm import Warmer, keep_seconds

    if "" in (model, salt):
        _fail("--model and --salt take a value. Leave them out to go by the files.", 2)
    with _reporting_errors():
        warmer = Warmer(Remote(url, api_key), keep_seconds(keep), model, salt, as_system)
        raise typer.Exit(0 if warmer.run(files, jobs, as_json) else 1)


@app.command()
def console(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8765,
) -> None:
    """Serve the web page on loopback: memory and storage, the breakdown, the settings."""
    from ..console import server

    with _reporting_errors(), suppress(KeyboardInterrupt):
        server.run(Home.from_environ(), port)


@app.command()
def probe(
    url: Annotated[str, typer.Option(help="Any vLLM server.")] = "http://localhost:8000",
    model: Annotated[str | None, typer.Option(help="The server's first, if left out.")] = None,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """Measure what six kinds of edit to a prompt cost on a live server."""
    from . import probe
    from .remote import Remote

    with _reporting_errors():
        probe.run(Remote(url, api_key), model, as_json)


@app.command()
def explain(
    a: Annotated[Path, typer.Argument(help="The earlier request body, or a text file.")],
    b: Annotated[Path, typer.Argument(help="The later one.")],
    url: Annotated[str | None, typer.Option(help="A vLLM server to render them.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Or a model's name or folder.")] = None,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """Show where two prompts part, the tokens that this loses, and what to move."""
    from .explain import explain, prompts, tokenizers
    from .remote import Remote

    with _reporting_errors():
        bodies = prompts.read_body(a), prompts.read_body(b)
        renderer: tokenizers.Tokenizer
        if url and not tokenizer:
            renderer = tokenizers.ServersTokenizer(Remote(url, api_key))
        elif tokenizer and not url:
            renderer = tokenizers.LocalTokenizer(tokenizer)
        else:
            raise InputError("Give one of --url SERVER and --tokenizer MODEL, to render them.")
        explain.show(explain.explain(*bodies, renderer), a, b, as_json)


@app.command()
def keeper() -> None:
    """Run the keeper in the foreground, as a service or sidecar."""
    from ..keeper import server

    with _reporting_errors():
        server.run(Home.from_environ(), own_variables())


@app.command()
def stop() -> None:
    """Finish the keeper's writes and stop it. Copies in RAM are lost."""
    from ..admin import control

    with _reporting_errors():
        typer.echo(control.stop(Home.from_environ()))


@app.command()
def clear(
    model: Model = None,
    salt: Salt = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Only what no running engine can use.")
    ] = False,
    also_shared: Annotated[
        bool, typer.Option("--shared", help="From the shared store too, for every host.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it takes.")] = False,
    as_json: Json = False,
) -> None:
    """Erase copies from RAM, disk and the engines' pools. Exits with 1 if any may be left."""
    from ..admin import shared
    from ..admin.clear import clear, namespaces_in_use
    from .clear import rehearse, show

    with _reporting_errors():
        home, request = Home.from_environ(), _which(model, salt)
        if also_shared and (stale or not shared.address(home)):
            why = "can't tell what other hosts use" if stale else "finds no `shared` setting here"
            raise InputError(f"Nothing was erased: --shared {why}.")
        request.shared = also_shared
        request.weights = shared.weights_of(home, request) if also_shared and model else []
        request.spared = namespaces_in_use(home) if stale else []
        if dry_run:
            rehearse(home, request, as_json)
            return
        result = clear(home, request)
        if also_shared:
            shared.finish_erasure(home, request, result)
        show(home, request, result, as_json)
    if result.problems:
        _fail(f"Copies may be left: {'; '.join(result.problems)}.", 1)


@app.command()
def doctor(
    as_json: Json = False,
    quick: Annotated[bool, typer.Option("--quick", help="Don't load vLLM.")] = False,
) -> None:
    """Check the install and the host. Exits with 1 if a check fails."""
    from .doctor import checks

    with _reporting_errors():
        raise typer.Exit(0 if checks.run(Home.from_environ(), as_json, quick) else 1)


@config_app.callback(invoke_without_command=True)
def show_config(context: typer.Context, as_json: Json = False) -> None:
    """Show every setting in effect, where it came from, and the sizes chosen."""
    from . import config

    if context.invoked_subcommand is None:
        with _reporting_errors():
            config.show(Home.from_environ(), as_json)


@config_app.command("get")
def get_setting(key: str, as_json: Json = False) -> None:
    """Print one setting's value."""
    from . import config

    with _reporting_errors():
        config.get(Home.from_environ(), key, as_json)


@config_app.command("set", context_settings={"ignore_unknown_options": True})
def set_setting(key: str, value: list[str], as_json: Json = False, yes: Yes = False) -> None:
    """Write a setting to the file. Running engines obey at once."""
    if options := [word for word in value if word.startswith("--")]:
        _fail(f"No such option: {options[0]}", 2)
    _change(key, " ".join(value).removeprefix("= "), as_json, yes)  # `set ttl = 8 s` works.


@config_app.command("unset")
def unset_setting(key: str, as_json: Json = False, yes: Yes = False) -> None:
    """Take a setting out of the file."""
    _change(key, None, as_json, yes)


def _change(key: str, text: str | None, as_json: bool, yes: bool) -> None:
    from ..admin.config import change
    from . import config

    def confirm(loss: str) -> None:
        typer.echo(printable(loss), err=as_json)
        if sys.stdin.isatty() and not yes:
            typer.confirm("Go on?", abort=True, err=True)

    with _reporting_errors():
        home = Home.from_environ()
        message = change(home, key, text, confirm)
        config.show(home, as_json) if as_json else print(printable(message))
