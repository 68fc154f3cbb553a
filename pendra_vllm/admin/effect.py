"""The settings in effect, and the limits that they come to."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from .. import host
from ..ipc import protocol as p
from ..ipc.connection import OtherProtocol
from ..ipc.home import Home, own_variables
from ..rules import budgets
from ..rules.budgets import Capacity, DiskBudget, RamBudget
from ..rules.settings import DEFINITIONS, Settings, SettingsError, resolve
from . import control
from .offline import real_folders

ENGINE_KEYS = ("mode", "ownership", "private", "density")


@dataclass
class InEffect:
    home: Home
    settings: Settings
    holders: dict[str, str]  # For each key that a variable holds: in whose environment.
    status: p.Status | None
    variables: dict[str, str]
    file: dict[str, str]
    file_problem: str | None = None  # With one, `settings` lacks what the file sets.

    def changed(self, key: str, text: str | None) -> Settings:
        file = {name: value for name, value in self.file.items() if name != key}
        return resolve(self.variables, file if text is None else file | {key: text})


def in_effect(home: Home, *, broken_ok: bool = False) -> InEffect:
    """This shell's variables count, and so do those that the running keeper goes by."""
    status, variables = None, own_variables()
    with contextlib.suppress(OtherProtocol):  # It follows the same file.
        status = control.call(home, p.GetStatus(with_passwords=True), p.Status)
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
    try:
        file, problem = home.read_file() or (status.vanished_settings if status else {}), None
    except SettingsError as error:
        if not broken_ok:
            raise
        file, problem = {}, str(error)
    status = status and status.hide_passwords()
    return InEffect(home, resolve(variables, file), holders, status, variables, file, problem)


def folders_left(home: Home, before: Settings, after: Settings) -> list[Path]:
    staying = real_folders(home, after)
    return [name for real, name in real_folders(home, before).items() if real not in staying]


def drives_of(home: Home, settings: Settings) -> dict[Path, Capacity | None]:
    """By the first folder on each."""
    found: dict[object, tuple[Path, Capacity | None]] = {}
    for folder in real_folders(home, settings).values():
        drive = host.read_drive(folder)
        found.setdefault(drive.device if drive else folder, (folder, drive))
    return dict(found.values())


def keepers_memory(status: object) -> Capacity:
    """By its status if one is running, since it may be in another cgroup."""
    if isinstance(status, p.Status):
        return Capacity(status.memory_bytes, status.memory_free_bytes)
    return host.read_memory(host.memory_cgroups())


def memory(effect: InEffect) -> tuple[int, int]:
    """All that the keeper may use, and what of it the cache could take now."""
    found = keepers_memory(status := effect.status)
    return found.total, status.memory_spare_bytes if status else RamBudget().spare(found, 0, 0)


def limits(effect: InEffect, settings: Settings) -> tuple[int, dict[Path, DiskBudget]]:
    """Of RAM and of each drive, as a keeper would set them now."""
    held = {Path(x.folder): x.held_bytes for x in effect.status.drives} if effect.status else {}
    ram, drives = budgets.ram_limit(settings, *memory(effect)), drives_of(effect.home, settings)
    in_ram = [folder for folder, drive in drives.items() if drive and drive.in_memory]
    disks = {}
    for folder, drive in drives.items():
        budget = budgets.disk_budget(settings, drive, held.get(folder, 0))
        disks[folder] = budgets.within_ram(budget, drive, ram // max(len(in_ram), 1))
    taken = sum(disks[folder].limit for folder in in_ram) * (settings.mode == "memory+nvme")
    return ram - taken, disks
