"""Describes and changes the settings, for `config` and the console. It blocks its caller."""

import os
from collections.abc import Callable
from pathlib import Path

from .. import host
from ..ipc import protocol as p
from ..ipc.home import Home, own_variables
from ..rules import budgets
from ..rules import settings as rules
from ..rules.addresses import Address
from ..rules.settings import DEFINITIONS, Settings, SettingsError, Share
from ..rules.units import show_duration, show_exact_size, show_size
from ..tiers.keyring import read_key
from . import control, offline
from .effect import InEffect, drives_of, folders_left, in_effect, limits, memory
from .losses import what_it_deletes


def show_value(key: str, value: object) -> str:
    """In a form that reads back as the same value."""
    match value:
        case Share():
            return f"{value.percent:f}".rstrip("0").removesuffix(".") + "%"
        case int() | float() if key == "ttl":
            return show_duration(value)
        case tuple() | list() if key == "cache_dir":
            return rules.show_folders(value)
        case 0 if key == "ram":
            return "off"
        case int():
            return show_exact_size(value)
    return str(value)


def show_cap(disk: budgets.DiskBudget) -> str:
    return disk.problem or f"{show_size(disk.limit, decimal=True)} ({disk.label})"


def chosen_sizes(effect: InEffect) -> dict[str, tuple[int | None, str]]:
    """For each size: its bytes, and those in words."""
    settings, (total, spare) = effect.settings, memory(effect)
    (ram, disks), share = limits(effect, settings), budgets.ram_share(settings, total)
    words = f"{show_size(ram)} of {show_size(total)}"
    if ram < share:
        why = "memory is short" if spare < share else "the cache folder is in RAM"
        words += f", not {show_size(share)}, since {why}"
    daily = sum(
        budgets.daily_writes(settings, x) for x in drives_of(effect.home, settings).values()
    )
    writes = None if settings.disk_writes == "unlimited" else int(daily)
    caps = [show_cap(disk) + f" in {at}" * (len(disks) > 1) for at, disk in disks.items()]
    return {
        "ram": (ram, words),
        "disk_cap": (sum(disk.limit for disk in disks.values()), "; ".join(caps)),
        "disk_writes": (writes, f"{show_size(writes, decimal=True)} a day" if writes else ""),
    }


def describe(effect: InEffect) -> dict[str, dict[str, object]]:
    settings, sizes = effect.settings, chosen_sizes(effect)
    rows: dict[str, dict[str, object]] = {}
    for key in DEFINITIONS:
        value = effect.home.cache_dirs(settings) if key == "cache_dir" else getattr(settings, key)
        origin = settings.origins.get(key, "default")
        rows[key] = {
            "value": show_value(key, value),
            "source": "file" if origin == rules.FROM_FILE else origin,
            "locked": key in effect.holders,
        }
        if key in sizes:
            rows[key] |= {"bytes": sizes[key][0], "chosen": sizes[key][1]}
    return rows


def _readable_effect(home: Home) -> InEffect | None:
    try:
        home.read_file()
    except SettingsError:
        return None  # This change may be what mends the file.
    return in_effect(home)


def change(home: Home, name: str, text: str | None, confirm: Callable[[str], None]) -> str:
    """None unsets it. `confirm` hears what it deletes, and may raise. Returns what to tell."""
    key = rules.key_named(name) if text is not None else _key_to_unset(home, name)
    effect = _readable_effect(home)
    if text is not None:
        text = _checked_text(key, text, effect)
    is_for_sharing = key in ("shared", "key_file")
    if effect and is_for_sharing and (problem := effect.changed(key, text).shared_problem):
        raise SettingsError(f"{problem}.")
    if loss := effect and what_it_deletes(effect, effect.changed(key, text)):
        confirm(loss)
    home.write_setting(key, text, effect.file if effect else {})
    try:
        after = home.settings({})
    except SettingsError as error:
        raise SettingsError(f"Saved, but not in effect until this is mended: {error}") from error
    if not control.reload(home):
        _leave_folders(home, rules.resolve({}, effect.file) if effect else None, after)
        if effect and loss and key in ("ttl", "disk_cap", "ram", "tenant_cap"):
            here = home.settings(own_variables())
            offline.trim_folders(home, here, key, budgets.ram_limit(here, *memory(effect)))
    if key not in DEFINITIONS:
        return f"{key} is no longer in the settings file."
    message = f"{key} = {show_value(key, getattr(in_effect(home).settings, key))}."
    return f"{message} It applies from each engine's next start." if key == "density" else message


def _checked_text(key: str, text: str, effect: InEffect | None) -> str:
    value, variable = rules.parse_value(key, text), DEFINITIONS[key].variable
    own = {key: "this shell"} if variable in own_variables() else {}
    if holder := (effect.holders if effect else own).get(key):
        raise SettingsError(
            f"{key} is held by {variable} in the environment of {holder}, which beats the "
            "settings file. Change or unset that variable instead."
        )
    if key == "key_file" and isinstance(value, Path):
        try:
            read_key(value := value.absolute())
        except OSError as error:
            raise SettingsError(f"{error}.") from error
    for folder in (value := [x.absolute() for x in value]) if key == "cache_dir" else ():
        existing = host.nearest_existing(folder)
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise SettingsError(
                f"{key} takes a folder that can be written to; {existing} isn't one."
            )
    if isinstance(value, Address):  # What is shown of it lacks its password.
        return value.url
    rules.parse_value(key, text := show_value(key, value))
    return text


def _leave_folders(home: Home, before: Settings | None, after: Settings) -> None:
    """What a keeper would do, had one been running."""
    here = home.settings(own_variables())
    folders = [] if "memory+nvme" in (after.mode, here.mode) else offline.known_folders(home)
    folders += folders_left(home, before, after) if before else []
    if problems := offline.erase_folders(home, folders, p.Clear()).problems:
        raise OSError(f"The setting is saved, but copies are left: {'; '.join(problems)}.")


def _key_to_unset(home: Home, name: str) -> str:
    """A misspelt key in the file can be unset too."""
    key = rules.normal_name(name)
    return key if key in home.names_in_file() else rules.key_named(name)
