"""The settings that the page offers, shown and changed in the page's own words."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..admin import config
from ..admin.effect import InEffect, in_effect
from ..ipc.drives import show_key
from ..ipc.home import Home
from ..rules.settings import DEFINITIONS, SettingsError, parse_value
from ..rules.units import show_size


class Offer(NamedTuple):
    label: str
    help: str
    choices: Mapping[str, str] = {}  # With none, the value is typed.


_MODES = {"off": "Off", "memory": "Memory", "memory+nvme": "Memory + NVMe"}
OFFERED = {
    "mode": Offer(
        "KV cache", "Where copies are kept. Off leaves vLLM's own prefix cache alone.", _MODES
    ),
    "ram": Offer("RAM cache", "auto, off, a share (30%) or a size (64GiB)."),
    "disk_cap": Offer("Disk cap", "A size (250GB). 0 hands it back to automatic."),
    "tenant_cap": Offer(
        "Tenant cap", "off, or the share of each tier that one cache_salt may hold."
    ),
    "density": Offer(
        "Density",
        "Compact holds about twice the tokens, from each engine's next start.",
        {"standard": "Standard", "compact": "Compact (fp8)"},
    ),
}
_TIERS = {"ram": "ram", "disk_cap": "disk"}


@dataclass
class Control:
    key: str
    offer: Offer
    value: str
    limit: str
    locked_by: str | None
    notices: list[str]


def _relabelled(problem: str) -> str:
    return problem.replace("Set disk_cap", f"Set {OFFERED['disk_cap'].label}")


def _limit(key: str, effect: InEffect) -> str:
    """A running keeper's own figure. The disk's is in the units that drives are sold in."""
    status, is_disk = effect.status, key == "disk_cap"
    if key not in _TIERS or (effect.file_problem and not status):
        return ""
    mode = status.mode if status else effect.settings.mode
    if mode == "off" or (is_disk and mode == "memory"):
        return f"Now 0 B, since {OFFERED['mode'].label} is {_MODES[mode]}"
    if status is None:
        return f"At the next start: {_relabelled(config.chosen_sizes(effect)[key][1])}"
    tier = status.tiers[_TIERS[key]]
    whole = "" if is_disk else f" of {show_size(status.memory_bytes)}"
    why = f" ({tier.limit_source})" if tier.limit_source else ""
    return f"Now {show_size(tier.limit_bytes, decimal=is_disk)}{whole}{why}"


def _notices(key: str, effect: InEffect) -> list[str]:
    status, settings = effect.status, effect.settings
    engines = status.engines if status else []
    if key == "density":
        return [f"{e.model}: {e.density_note}" for e in engines if e.density_note]
    if key in _TIERS and status:
        problem = status.tiers[_TIERS[key]].problem
        lines = [x.removesuffix(".") for x in show_key(status.key) if key == "disk_cap"]
        return list(dict.fromkeys([_relabelled(problem), *lines] if problem else lines))
    if key != "mode" or effect.file_problem:
        return []
    notices = [f"{e.model} runs with {_MODES[e.mode]}" for e in engines if e.mode != settings.mode]
    if settings.ownership == "pendra":
        notices.append("Pendra operates this host: only Memory + NVMe lets prompts reach its disk")
    if settings.private == "all":
        notices.append("Every request is private, so nothing reaches the disk")
    return notices


def controls(effect: InEffect) -> list[Control]:
    found = []
    for key, offer in OFFERED.items():
        holder = effect.holders.get(key)
        is_known = holder or not effect.file_problem
        value = config.show_value(key, getattr(effect.settings, key)) if is_known else ""
        locked_by = holder and f"{DEFINITIONS[key].variable}, in the environment of {holder}"
        limit, notices = _limit(key, effect), _notices(key, effect)
        found.append(Control(key, offer, value, limit, locked_by, notices))
    return found


def change(home: Home, key: str, text: str, confirm: Callable[[str, str], None]) -> str:
    """`confirm` hears a question and what a yes deletes, and may raise. Returns what to tell."""
    label, _, choices = OFFERED[key]
    try:
        value = config.show_value(key, parse_value(key, text))
    except SettingsError as error:
        takes = DEFINITIONS[key].takes
        raise SettingsError(f"{label} takes {takes}, not {text[:80]!r}.") from error
    # This also refuses a broken file, with which nobody can say what a change deletes.
    if key in in_effect(home).holders:
        raise SettingsError(f"{label} is held by {DEFINITIONS[key].variable}.")
    shown = choices.get(value, value)
    told = config.change(home, key, text, lambda loss: confirm(f"Set {label} to {shown}?", loss))
    return told.replace(f"{key} = {value}", f"{label} is set to {shown}")
