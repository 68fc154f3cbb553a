"""Keeps the tiers in step with the settings, and with the host's memory and drive."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..rules import budgets
from ..rules.budgets import Capacity, DiskBudget, RamBudget
from ..rules.keys import Layout
from ..rules.privacy import Policy, policy_for
from ..rules.settings import DEFINITIONS, Settings, SettingsError, resolve
from ..tiers.disk import DiskTier
from ..tiers.folder import SUBFOLDER, Folder
from ..tiers.shelf import Shelf
from .cache import Cache
from .peer import Peer

logger = logging.getLogger(__name__)

IDLE_SECONDS = 2.0  # Before a shelf's spare segments go back.
CHORES_SECONDS = 1.0
STEADY_SECONDS = 0.15
EMPTY_SECONDS = 5.0


@dataclass(frozen=True)
class Host:
    """The readings, passed in so that tests can drive them."""

    home: Path
    read_settings_file: Callable[[], Mapping[str, str]]
    read_memory: Callable[[], Capacity]
    read_drive: Callable[[Path], Capacity | None]
    open_folder: Callable[[Path], Folder] = Folder


class Governor:
    def __init__(self, cache: Cache, host: Host, own_variables: Mapping[str, str] | None) -> None:
        """`own_variables` are those of `pendra-vllm keeper`; a self-started keeper has none."""
        self.self_started = own_variables is None
        self.host_variables = dict(own_variables or {})
        self.settings_problem: str | None = None
        self.memory = Capacity(0, 0)
        self.ram_share = 0
        self.disk_budget = DiskBudget(0, "")
        self.folder_problem: str | None = None
        self.retiring: list[DiskTier] = []
        self._own_variables = dict(own_variables or {})
        self._cache = cache
        self._host = host
        self._file = self._last_read = host.read_settings_file()
        self._read_since = cache.clock()
        self._look_for_folder = True
        self._ram_budget = RamBudget()
        self._chores_at = float("-inf")
        self._checking_drive = False
        self._configured = not self.self_started  # Otherwise the first engine brings the sizes.
        self.settings: Settings = resolve(self.host_variables, self._file)
        self.default_policy = self._policy_for(self._own_variables)
        self._govern()
        if not self.self_started and self.default_policy.mode != "memory+nvme":
            self._leave_disk(lambda _: True)

    @property
    def cache_dir(self) -> Path:
        return self._host.home / self.settings.cache_dir

    def settings_of(self, variables: Mapping[str, str]) -> Settings:
        return resolve(variables, self._file)

    def _policy_for(self, variables: Mapping[str, str]) -> Policy:
        return policy_for(variables, self._own_variables, self._file)

    def admit(self, peer: Peer, variables: Mapping[str, str], first: bool) -> None:
        self.follow_file()
        peer.policy = self._policy_for(variables)
        if first and self.self_started:
            self.host_variables, self._configured = dict(variables), True
            self.settings, self._look_for_folder = resolve(variables, self._file), True
            self._size_disk(self._host.read_drive(self.cache_dir))
        self._govern()

    def attached(self, peer: Peer, layout: Layout, starting: bool) -> None:
        if starting and peer.policy.mode != "memory+nvme":
            self._leave_disk(lambda saved: saved.weights == layout.weights)
        if starting and peer.policy.mode == "off":
            self._leave_ram(lambda held: held.weights == layout.weights)
        self._govern()

    def follow_file(self, *, at_once: bool = False) -> None:
        try:
            file = self._host.read_settings_file()
        except SettingsError as error:
            if self.settings_problem != str(error):
                logger.warning("Nothing changes until this is mended: %s", error)
            self.settings_problem = str(error)
            return
        self.settings_problem = None
        now = self._cache.clock()
        if file != self._last_read:
            self._last_read, self._read_since = file, now
        # An editor's save passes through a short or empty file, which would read as the defaults.
        steady = now - self._read_since >= (STEADY_SECONDS if file else EMPTY_SECONDS)
        if file == self._file or not (steady or at_once):
            return
        if self.self_started and not self._cache.engines:  # Their engine has gone.
            for key in {key for key, _ in file.items() ^ self._file.items()}:
                self.host_variables.pop(DEFINITIONS[key].variable, None)
        self._file, before, self._look_for_folder = file, self.default_policy.mode, True
        self.settings = resolve(self.host_variables, file)
        if self._folder_has_moved():  # Left behind, its copies would never expire.
            self._cache.erase_disk(lambda *_: True, "moved")
        self.default_policy = self._policy_for(self._own_variables)
        changes: list[tuple[str | None, str, str]] = [(None, before, self.default_policy.mode)]
        for peer in self._cache.engines:
            assert peer.hello is not None
            before, peer.policy = peer.policy.mode, self._policy_for(peer.hello.variables)
            if peer.shelf is not None:
                changes.append((peer.shelf.layout.weights, before, peer.policy.mode))
        logger.info("The settings have changed. The mode is %s.", self.default_policy.mode)
        left_disk = {who for who, old, new in changes if old == "memory+nvme" != new}
        left_ram = {who for who, old, new in changes if old != "off" == new}
        if left_disk:
            self._leave_disk(lambda layout: None in left_disk or layout.weights in left_disk)
        if left_ram:
            self._leave_ram(lambda layout: None in left_ram or layout.weights in left_ram)
        if (disk := self._cache.disk) and self.settings.disk_cap != "auto":
            disk.limit = min(disk.limit, self.settings.disk_cap)  # Before the next write begins.
        self._chores_at = float("-inf")

    def _namespaces_in(self, *modes: str) -> set[str]:
        engines = (peer for peer in self._cache.engines if peer.policy.mode in modes)
        return {peer.shelf.layout.namespace for peer in engines if peer.shelf}

    def _leave_disk(self, leaves: Callable[[Layout], bool]) -> None:
        """A running engine that may still use the disk keeps its copies."""
        kept = self._namespaces_in("memory+nvme")
        self.open_disk(create=False)
        self._cache.erase_disk(lambda of, _: leaves(of) and of.namespace not in kept, "mode")

    def _leave_ram(self, leaves: Callable[[Layout], bool]) -> None:
        kept = self._namespaces_in("memory", "memory+nvme")
        self._cache.erase_ram(lambda of, _: leaves(of) and of.namespace not in kept, "mode")

    def tick(self) -> None:
        self.follow_file()
        self._cache.expire(self.settings.ttl)
        self._govern()

    def _govern(self) -> None:
        self._govern_disk()
        self.govern_ram()

    def _disk_users(self) -> list[Peer]:
        return [peer for peer in self._cache.engines if peer.policy.mode == "memory+nvme"]

    def govern_ram(self, wanted: int = 0) -> None:
        """`wanted`: bytes that something else is about to take."""
        cache, ram, now = self._cache, self._cache.ram, self._cache.clock()
        resident, ram.unreturned = cache.sharing.leaving_bytes(), cache.sharing.overdue_bytes()
        resident += sum(s.resident_bytes() for h in ram.shelves.values() for s in h.owners)
        memory = self.memory = self._host.read_memory()
        self.ram_share = budgets.ram_share(self.settings, memory.total)
        limit = ram.limit = self._ram_budget.limit(self.settings, memory, resident, now, wanted)
        workers = sum(peer.shard is not None for peer in self._disk_users()) if cache.disk else 0
        if workers * budgets.BUFFER_PER_WORKER > ram.buffer or not cache.saver.pending_blocks:
            ram.buffer = workers * budgets.BUFFER_PER_WORKER
        ram.give_back("pressure" if limit < self.ram_share else "full")
        for shelf in list(ram.shelves.values()):
            self._keep_spare(shelf)

    def _keep_spare(self, shelf: Shelf) -> None:
        """A shelf in use has slots faulted in ahead of need. Any others go back."""
        cache, ram = self._cache, self._cache.ram
        modes = {peer.policy.mode for peer in cache.sharing.workers_of(shelf)} - {"off"}
        expected = shelf.intake.next_second(cache.clock())
        spare = max(ram.segment_slots(shelf) // 4, expected, 1) if modes else 0
        idle = cache.clock() - shelf.wanted_at > IDLE_SECONDS
        if idle and cache.disk is not None and "memory+nvme" in modes:
            # Fresh pages are slower than the drive, so saved copies get room before their hit.
            absent = len(cache.disk.runs_of(shelf.layout.namespace)) - len(shelf.copies)
            spare = max(spare, min(absent, budgets.READY_PER_SHARD // max(shelf.layout.slot_bytes)))
        while shelf.free_slots < spare and ram.grow(shelf):
            pass
        if idle or not modes:
            ram.shed_spare(shelf, spare)
        if not shelf.owners and not any(peer.shelf is shelf for peer in cache.peers):
            del ram.shelves[shelf.layout.namespace]

    def open_disk(self, *, create: bool) -> None:
        """With `create` false, only a folder that is there: its copies must still be erased."""
        cache = self._cache
        if cache.disk is not None:
            return
        try:
            if create or (self.cache_dir / SUBFOLDER).is_dir():
                folder = self._host.open_folder(self.cache_dir)
                cache.saver.disk = DiskTier(folder, cache.clock, cache.jobs, cache.tally)
                self._size_disk(self._host.read_drive(self.cache_dir))
            self.folder_problem = None
        except OSError as error:
            problem = f"Can't use {self.cache_dir}: {error.strerror or error}"
            if problem != self.folder_problem:
                logger.warning("%s. Trying on, without the disk tier.", problem)
            self.folder_problem = problem

    def _folder_has_moved(self) -> bool:
        disk = self._cache.disk
        if disk is None or (held := disk.folder.root.parent) == self.cache_dir:
            return False
        return os.path.realpath(held) != os.path.realpath(self.cache_dir)

    def _close_disk(self, disk: DiskTier) -> None:
        logger.info("Leaving %s, with %d bytes in it.", disk.folder.root, disk.held)
        self._cache.saver.cancel(lambda _: True)
        self._cache.saver.disk = None
        self.retiring.append(disk)
        self._let_go_of_folders()

    def _let_go_of_folders(self) -> None:
        for disk in list(self.retiring):
            if not disk.busy and not self._cache.saver.is_writing_to(disk):
                disk.folder.close()
                self.retiring.remove(disk)

    def _govern_disk(self) -> None:
        cache, now = self._cache, self._cache.clock()
        self._let_go_of_folders()
        if cache.disk is not None and self._folder_has_moved():
            self._close_disk(cache.disk)
        as_service = not self.self_started and self.default_policy.mode == "memory+nvme"
        wanted = as_service or bool(self._disk_users())
        if cache.disk is None and self._configured and (wanted or self._look_for_folder):
            self._size_disk(self._host.read_drive(self.cache_dir))
            self.open_disk(create=wanted and self.disk_budget.limit > 0)
            self._look_for_folder = self.folder_problem is not None
        elif (idle := cache.disk) and not (wanted or idle.held or idle.in_flux or idle.busy):
            self._close_disk(idle)  # With nothing to expire, another keeper may have it.
        if cache.disk is not None and self._configured:
            cache.disk.shrink()
        due = now - self._chores_at >= CHORES_SECONDS
        if cache.disk is not None and due and not self._checking_drive:
            self._chores_at, self._checking_drive = now, True
            cache.disk.retry_deletions()
            cache.disk.stamp()
            check = partial(self._check_drive, cache.disk, self.cache_dir)
            checked = partial(self._drive_checked, cache.disk, cache.disk.held)
            cache.jobs.run("chores", check, checked)

    def _check_drive(self, disk: DiskTier, folder: Path) -> tuple[bool, Capacity | None]:
        """In a thread: a network drive may take its time."""
        return disk.folder.is_intact(), self._host.read_drive(folder)

    def _drive_checked(
        self, disk: DiskTier, held_then: int, found: tuple[bool, Capacity | None] | OSError
    ) -> None:
        self._checking_drive = False
        if disk is self._cache.disk and not isinstance(found, OSError):
            intact, drive = found
            if intact:
                self._size_disk(drive, held_then)
            else:
                self._close_disk(disk)

    def _size_disk(self, drive: Capacity | None, held_then: int = 0) -> None:
        """Our own files must never pass for another program's: they would be evicted for it."""
        disk = self._cache.disk
        held = max(disk.held + disk.in_flux, held_then) if disk else 0
        if disk and drive and not disk.indexed:  # Any of it may be ours, so look again soon.
            held, self._chores_at = drive.total - drive.free, float("-inf")
        self.disk_budget = budgets.disk_budget(self.settings, drive, held)
        self._cache.saver.budget.daily = budgets.daily_writes(self.settings, drive)
        if disk is not None and self._configured:
            disk.limit = self.disk_budget.limit
