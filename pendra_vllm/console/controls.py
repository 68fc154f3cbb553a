"""The settings that the page offers, with their notices."""

from dataclasses import dataclass

from ..admin import config
from ..admin.effect import InEffect
from ..rules.settings import DEFINITIONS

LABELS = {"mode": "KV cache", "ram": "RAM cache", "disk_cap": "Disk cap", "density": "Density"}
_CHOICES = {
    "mode": {"off": "Off", "memory": "Memory", "memory+nvme": "Memory + NVMe"},
    "density": {"standard": "Standard", "compact": "Compact (fp8)"},
}
_HELP = {
    "mode": "Where copies are kept. Off leaves vLLM's own prefix cache alone.",
    "ram": "auto, off, a share (30%) or a size (64GiB).",
    "disk_cap": "A size (250GB). 0 hands it back to automatic.",
    "density": "Compact holds about twice the tokens, from the next start.",
}


@dataclass
class Control:
    key: str
    label: str
    value: str
    choices: dict[str, str] | None
    help: str
    comes_to: str
    locked_by: str | None
    notices: list[str]


def _notices(key: str, effect: InEffect) -> list[str]:
    status, settings = effect.status, effect.settings
    engines = status.engines if status else []
    if key == "density":
        return [f"{e.model}: {e.density_note}" for e in engines if e.density_note]
    if key != "mode":
        problem = status and status.tiers[key.removesuffix("_cap")].problem
        return [problem] if problem else []
    notices = [f"{e.model} runs in mode {e.mode}" for e in engines if e.mode != settings.mode]
    if settings.ownership == "pendra":
        notices.append(
            "Pendra operates this worker: only Memory + NVMe lets prompts reach its disk"
        )
    if settings.private == "all":
        notices.append("Every request is private, so nothing reaches the disk")
    return notices


def controls(effect: InEffect) -> list[Control]:
    described, found = config.describe(effect), []
    for key, label in LABELS.items():
        holder, notices = effect.holders.get(key), _notices(key, effect)
        value, comes_to = str(described[key]["value"]), str(described[key].get("chosen", ""))
        locked_by = holder and f"{DEFINITIONS[key].variable}, in the environment of {holder}"
        comes_to = "" if comes_to in notices else comes_to
        choices = _CHOICES.get(key)
        found.append(Control(key, label, value, choices, _HELP[key], comes_to, locked_by, notices))
    return found
