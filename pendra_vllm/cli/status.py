"""`pendra-vllm status`: the breakdown by tier."""

import json
import time
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from ..admin import breakdown, reasons
from ..admin.control import fetch_status
from ..admin.offline import NoKeeper, without_keeper
from ..ipc import protocol as p
from ..ipc.connection import KeeperError
from ..ipc.drives import show_drive, show_key
from ..ipc.home import Home
from ..rules.units import printable, show_size
from .output import console

WATCH_SECONDS = 1.0
TOP_REASONS = 3


def _as_json(status: p.Status | NoKeeper) -> dict[str, Any]:
    return {name: msgspec.to_builtins(getattr(status, name)) for name in status.__struct_fields__}


def _print(status: p.Status | NoKeeper, out: Console) -> None:
    if isinstance(status, NoKeeper):
        out.print(f"Mode {status.mode}. No keeper is running.")
    else:
        since = breakdown.show_time(status.since)
        out.print(f"Mode {status.mode}. Keeper pid {status.keeper_pid}, up since {since}.")
    table = Table("Tier", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in breakdown.HEADINGS:
        table.add_column(heading, justify="right")
    notes = []
    for _, name, cells, tier in breakdown.rows(status.tiers, bool(status.unified_memory)):
        table.add_row(name, *cells)
        notes += [f"{name} limit: {tier.limit_source}."] if tier.limit_source else []
        notes += [f"{name}: {tier.problem}."] if tier.problem else []
    out.print(table)
    if status.token_hit_rate is not None:
        rate = f"{status.token_hit_rate:.1%} of {status.prompt_tokens:,} prompt tokens"
        out.print(f"Token hit rate: {rate}. The most missed, by reason:", soft_wrap=True)
        for row in reasons.rows(status.missed_tokens, status.prompt_tokens)[:TOP_REASONS]:
            out.print(f"  {row.share:6.1%} {row.reason}: {row.meaning}", soft_wrap=True)
    several = [f"Cache folder {show_drive(x)}" for x in status.drives if len(status.drives) > 1]
    notes += several or [f"Cache folder: {status.cache_dir}"]
    notes += [line for line in show_key(status.key) if f"Disk: {line}" not in notes]
    for folder, size in status.other_folders.items():
        notes.append(f"An earlier one still holds {show_size(size)}: {folder}")
    if status.pending_writes:
        notes.append(f"{status.pending_writes:,} blocks are waiting to be written.")
    if lost := status.divergence_lost_tokens:
        notes.append(f"{lost:,} tokens were lost to early divergences: see `pendra-vllm explain`.")
    if problem := status.settings_problem:
        notes.append(f"The settings file is ignored until this is mended: {problem}")
    for engine in status.engines:
        density = ", ".join(filter(None, (engine.density, engine.density_note)))
        name = f"{engine.model} ({breakdown.whereabouts(engine)})"
        notes.append(f"Engine {name}: {engine.mode}, density {density}.")
        notes += [f"It serves uncached: {engine.problem}."] if engine.problem else []
    for note in notes:
        out.print(printable(note), soft_wrap=True)


def show(home: Home, as_json: bool) -> None:
    status = fetch_status(home) or without_keeper(home)
    print(json.dumps(_as_json(status), indent=2)) if as_json else _print(status, console())


def watch(home: Home, as_json: bool) -> None:
    """Until Ctrl-C, through a keeper's restarts. As JSON, it prints a line each time."""
    out = console()
    while True:
        try:
            status = fetch_status(home) or without_keeper(home)
        except (KeeperError, ConnectionError, TimeoutError) as error:
            console(stderr=True).print(printable(f"No status just now: {error}."))
        else:
            if as_json:
                print(json.dumps(_as_json(status)), flush=True)
            else:
                with out:  # One write, so that it doesn't flicker.
                    out.clear()
                    _print(status, out)
        time.sleep(WATCH_SECONDS)
