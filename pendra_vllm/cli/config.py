"""`pendra-vllm config`: prints the settings in effect."""

import json

from rich import box
from rich.table import Table

from ..admin.config import describe
from ..admin.effect import in_effect
from ..ipc.home import Home
from ..rules import settings as rules
from ..rules.units import printable
from .output import console


def show(home: Home, as_json: bool) -> None:
    rows = describe(in_effect(home))
    if as_json:
        print(json.dumps({"file": str(home.settings_file), "settings": rows}, indent=2))
        return
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("Setting", "Value", "From", "Comes to"):
        table.add_column(heading, overflow="fold")
    for key, row in rows.items():
        cells = (row["value"], row["source"], row.get("chosen", ""))
        table.add_row(key, *(printable(str(cell)) for cell in cells))
    console().print(table)
    print(printable(f"Settings file: {home.settings_file}"))


def get(home: Home, name: str, as_json: bool) -> None:
    row = describe(in_effect(home))[rules.key_named(name)]
    print(json.dumps(row, indent=2) if as_json else row["value"])
