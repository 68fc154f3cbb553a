"""`pendra-vllm config`: the settings in effect, and changes to the file."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.table import Table

from ..keeper import host
from ..keeper import protocol as p
from ..keeper.home import Home, own_variables
from ..rules import budgets
from ..rules import settings as rules
from ..rules.settings import DEFINITIONS, Settings, SettingsError, Share
from ..rules.units import show_duration, show_exact_size, show_size
from . import control
from .output import console, printable

ENGINE_KEYS = ("mode", "ownership", "private", "density")


@dataclass
class InEffect:
    home: Home
    settings: Settings
    holders: dict[str, str]  # For each key that a variable holds: in whose environment.
    status: p.Status | None


def in_effect(home: Home) -> InEffect:
    """This shell's variables count, and so do those that the running keeper goes by."""
    status, variables = control.fetch_status(home), own_variables()
    places = dict.fromkeys(variables, "this shell")
    if status is not None:
        running = dict(status.host_variables) if status.engines or not status.self_started else {}
        for key in ENGINE_KEYS:
            name = DEFINITIONS[key].variable
            values = {engine.variables.get(name) for engine in status.engines}
            if status.self_started:
                running.pop(name, None)
            if len(values) == 1 and (value := values.pop()):  # Every engine has it.
                running.setdefault(name, value)
        variables |= running
        places |= dict.fromkeys(running, "the running engine or keeper")
    holders = {key: places[d.variable] for key, d in DEFINITIONS.items() if d.variable in places}
    return InEffect(home, home.settings(variables), holders, status)


def show_value(key: str, value: object) -> str:
    """In a form that reads back as the same value."""
    match value:
        case Share():
            return f"{value.percent:f}".rstrip("0").removesuffix(".") + "%"
        case int() | float() if key == "ttl":
            return show_duration(value)
        case 0 if key == "ram":
            return "off"
        case int():
            return show_exact_size(value)
    return str(value)


def chosen_sizes(effect: InEffect) -> dict[str, tuple[int | None, str]]:
    """For each size: its bytes, and those in words."""
    settings = effect.settings
    total = host.read_memory(host.memory_cgroups()).total
    drive = host.read_drive(effect.home.cache_dir(settings))
    held = 0
    if (status := effect.status) is not None:  # The keeper may be in another cgroup.
        total, held = status.memory_bytes, status.tiers["disk"].held_bytes or 0
    ram = budgets.ram_share(settings, total)
    disk = budgets.disk_budget(settings, drive, held)
    daily = budgets.daily_writes(settings, drive)
    writes = None if settings.disk_writes == "unlimited" else int(daily)
    cap = disk.problem or f"{show_size(disk.limit, decimal=True)} ({disk.label})"
    return {
        "ram": (ram, f"{show_size(ram)} of {show_size(total)}"),
        "disk_cap": (disk.limit, cap),
        "disk_writes": (writes, f"{show_size(writes, decimal=True)} a day" if writes else ""),
    }


def describe(effect: InEffect) -> dict[str, dict[str, object]]:
    settings, sizes = effect.settings, chosen_sizes(effect)
    rows: dict[str, dict[str, object]] = {}
    for key in DEFINITIONS:
        value = effect.home.cache_dir(settings) if key == "cache_dir" else getattr(settings, key)
        origin = settings.origins.get(key, "default")
        rows[key] = {
            "value": show_value(key, value),
            "source": "file" if origin == rules.FROM_FILE else origin,
            "locked": key in effect.holders,
        }
        if key in sizes:
            rows[key] |= {"bytes": sizes[key][0], "chosen": sizes[key][1]}
    return rows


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


def _readable_settings(home: Home) -> Settings | None:
    try:
        return home.settings({})
    except SettingsError:
        return None  # This change may be what mends the file.


def change(home: Home, name: str, text: str | None) -> str:
    """None unsets it. Returns what to tell the user."""
    key = rules.key_named(name) if text is not None else _key_to_unset(home, name)
    before = _readable_settings(home)
    if text is not None:
        text = _checked_text(home, key, text, file_is_readable=before is not None)
    home.write_setting(key, text)
    try:
        after = home.settings({})
    except SettingsError as error:
        raise SettingsError(f"Saved, but not in effect until this is mended: {error}") from error
    if not control.reload(home):
        _leave_folder(home, before, after)
    if key not in DEFINITIONS:
        return f"{key} is no longer in the settings file."
    now = in_effect(home).settings
    message = f"{key} = {show_value(key, getattr(now, key))}."
    if key == "density":
        return f"{message} It applies from each engine's next start."
    if before is not None and _has_moved(home, before, after):
        return f"{message} The copies in {home.cache_dir(before)} are erased."
    return message


def _checked_text(home: Home, key: str, text: str, file_is_readable: bool) -> str:
    value, variable = rules.parse_value(key, text), DEFINITIONS[key].variable
    own = {key: "this shell"} if variable in own_variables() else {}
    if holder := (in_effect(home).holders if file_is_readable else own).get(key):
        raise SettingsError(
            f"{key} is held by {variable} in the environment of {holder}, which beats the "
            "settings file. Change or unset that variable instead."
        )
    if isinstance(value, Path):
        existing = host.nearest_existing(value := value.absolute())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise SettingsError(
                f"{key} takes a folder that can be written to; {existing} isn't one."
            )
    rules.parse_value(key, text := show_value(key, value))
    return text


def _has_moved(home: Home, before: Settings, after: Settings) -> bool:
    return os.path.realpath(home.cache_dir(before)) != os.path.realpath(home.cache_dir(after))


def _leave_folder(home: Home, before: Settings | None, after: Settings) -> None:
    """What a keeper would do, had one been running."""
    here = home.settings(own_variables())
    used_disk = before is None or before.mode == "memory+nvme"
    if used_disk and "memory+nvme" not in (after.mode, here.mode):
        control.erase_folder(home.cache_dir(here), p.Clear())
    if before is not None and _has_moved(home, before, after):
        control.erase_folder(home.cache_dir(before), p.Clear())


def _key_to_unset(home: Home, name: str) -> str:
    """A misspelt key in the file can be unset too."""
    key = rules.normal_name(name)
    return key if key in home.names_in_file() else rules.key_named(name)
