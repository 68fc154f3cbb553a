"""`pendra-vllm requests`: where each recent request's tokens came from, and why the rest missed."""

import json
import time

import msgspec
from rich import box
from rich.table import Column, Table

from ..admin import breakdown, reasons
from ..ipc import protocol as p
from ..ipc.home import Home
from ..rules.settings import unquote
from ..rules.units import printable
from .output import console

MOST_IN_FULL = 4


def _print_in_full(request: p.Served) -> None:
    print(f"{printable(request.id)}, for {printable(request.model)}")
    print(f"  First token at {breakdown.show_time(request.time)}.")
    print(f"  {request.prompt_tokens:>9,} prompt tokens")
    for tier, tokens in request.reused_tokens.items():
        print(f"  {tokens:>9,} reused from {reasons.TIERS[tier]}")
    for row in reasons.rows(request.missed_tokens, request.prompt_tokens):
        print(f"  {row.tokens:>9,} {row.reason}: {row.meaning}")


def _print_table(requests: list[p.Served]) -> None:
    columns = Column("Request", overflow="fold"), Column("Prompt", justify="right")
    table = Table("Time", *columns, "Reused", "Missed", box=box.SIMPLE_HEAD, pad_edge=False)
    for each in requests:
        clock = time.strftime("%H:%M:%S", time.localtime(each.time))
        parts = map(reasons.show_parts, (each.reused_tokens, each.missed_tokens))
        table.add_row(clock, printable(each.id), f"{each.prompt_tokens:,}", *parts)
    console().print(table)


def show(home: Home, id: str, most: int, as_json: bool) -> None:
    """The oldest first, so that the newest is next to the prompt."""
    found = reasons.recent_requests(home, id := unquote(id), most)
    requests = (found or [])[::-1]
    if as_json:
        print(json.dumps({"requests": msgspec.to_builtins(requests)}, indent=2))
    elif id and len(requests) <= MOST_IN_FULL:
        for request in requests:
            _print_in_full(request)
    elif requests:
        _print_table(requests)
    absent = "No keeper is running, and only it remembers requests." if found is None else None
    if id and not requests:
        known = f"the last {p.REMEMBERED_REQUESTS:,} that reached a first token"
        raise OSError(absent or f"No request has {id[:80]!r} in its id, among {known}.")
    if not (requests or as_json):
        print(absent or "No request has reached its first token since the keeper started.")
