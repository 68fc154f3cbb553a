"""`pendra-vllm advise`: the reuse that other sizes would have given, and what to change."""

import json

import msgspec
from rich import box
from rich.table import Table

from ..admin import advice, breakdown
from ..ipc.home import Home
from .output import console

NO_KEEPER = advice.Note("no_keeper", "No keeper is running, so there is no traffic to advise on.")


def show(home: Home, as_json: bool) -> None:
    seen, out = advice.fetch_advice(home), console()
    rows, notes = (advice.rows(seen), advice.notes(seen)) if seen else ([], [NO_KEEPER])
    if as_json:
        facts = seen and {k: v for k, v in msgspec.structs.asdict(seen).items() if k != "forecasts"}
        listed = {"rows": [x._asdict() for x in rows], "notes": [x._asdict() for x in notes]}
        print(json.dumps({"seen": facts, **listed}, indent=2))
        return
    if seen and rows:
        length = breakdown.show_seconds(seen.seconds)
        out.print(f"Prompt tokens reused, over {seen.requests:,} requests in {length}:")
        table = Table("Tier", "", box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in ("Size", "Reused", "From the pool and RAM"):
            table.add_column(heading, justify="right")
        for row in rows:
            names = breakdown.NAMES[row.tier], advice.TIMES[row.factor]
            table.add_row(*names, row.size, f"{row.reuse:.1%}", f"{row.from_memory:.1%}")
        out.print(table)
    for note in notes:
        out.print(note.text, soft_wrap=True)
