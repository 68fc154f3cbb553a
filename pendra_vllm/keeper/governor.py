"""Keeps the tiers in step with the settings, and with the host's memory."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from ..rules import budgets
from ..rules.budgets import BufferBudget, Capacity, RamBudget
from ..rules.keys import Layout
from ..rules.privacy import Policy, policy_for
from ..rules.settings import DEFINITIONS, Settings, resolve
from ..tiers.shelf import Shelf
from .cache import Cache
from .drives import Drives
from .peer import Peer
from .protocol import Remember
from .readings import Readings
from .settings_file import SettingsFile

logger = logging.getLogger(__name__)

IDLE_SECONDS = 2.0  # Before a shelf's spare segments go back.
BACKLOG_SECONDS = 0.5  # How long unwritten copies may keep memory that is to go back.


class Governor:
    def __init__(
        self, cache: Cache, readings: Readings, own_variables: Mapping[str, str] | None
    ) -> None:
        """`own_variables` are those of `pendra-vllm keeper`; a self-started keeper has none."""
        self.self_started = own_variables is None
        self.host_variables = dict(own_variables or {})
        self.memory = Capacity(0, 0)
        self.spare = 0  # What the cache could take, whatever its share.
        self.buffer_wanted = 0
        self.drives = Drives(cache, readings)
        self.file = SettingsFile(readings.read_settings_file, cache.clock, cache.jobs, self._follow)
        self._own_variables = dict(own_variables or {})
        self._cache = cache
        self._readings = readings
        self._ram_budget, self._buffer_budget = RamBudget(), BufferBudget()
        self._within_budget_at = cache.clock()
        self._was_indexed = False
        self._cause = "full"
        self._leaving_disk: list[Callable[[Layout], bool]] = []
        self._configured = not self.self_started  # Otherwise the first engine brings the sizes.
        self._has_met_engine = False
        self.settings: Settings = resolve(self.host_variables, self.file.entries)
        self.default_policy = self._policy_for(self._own_variables)
        cache.on_disk_change = self.govern_ram
        if not self.self_started and self.default_policy.mode != "memory+nvme":
            self._leaving_disk.append(lambda _: True)
        self._govern()

    @property
    def cache_dir(self) -> Path:
        return self._readings.home / self.settings.cache_dir

    def settings_of(self, variables: Mapping[str, str]) -> Settings:
        return resolve(variables, self.file.entries)

    def _policy_for(self, variables: Mapping[str, str]) -> Policy:
        return policy_for(variables, self._own_variables, self.file.entries)

    def admit(self, peer: Peer, first: bool) -> None:
        hello = peer.hello
        assert hello is not None
        resolve(hello.variables, hello.settings)  # So that bad ones change nothing.
        self.file.recall(hello.settings)
        peer.policy = self._policy_for(hello.variables)
        peer.send(0, Remember(dict(self.file.entries)), None)
        if first and self.self_started:
            self.host_variables, self._configured = dict(hello.variables), True
            self.settings = self.settings_of(hello.variables)
        self._govern()

    def attached(self, peer: Peer, layout: Layout, starting: bool) -> None:
        if peer.policy.mode != "memory+nvme":
            if not self._has_met_engine and self.default_policy.mode != "memory+nvme":
                self._leaving_disk.append(lambda _: True)  # The file said so while no keeper ran.
            elif starting:
                self._leaving_disk.append(lambda saved: saved.weights == layout.weights)
        if starting and peer.policy.mode == "off":
            self._leave_ram(lambda held: held.weights == layout.weights)
        self._has_met_engine = True
        self._govern()

    def _follow(self, earlier: Mapping[str, str]) -> None:
        entries, cache_dir, before = self.file.entries, self.cache_dir, self.default_policy.mode
        if self.self_started and not self._cache.engines:  # Their engine has gone.
            for key in {key for key, _ in entries.items() ^ earlier.items()}:
                self.host_variables.pop(DEFINITIONS[key].variable, None)
        self.settings = self.settings_of(self.host_variables)
        if self.cache_dir != cache_dir:
            self.drives.empty_if_moved()
        self.default_policy = self._policy_for(self._own_variables)
        changes: list[tuple[str | None, str, str]] = [(None, before, self.default_policy.mode)]
        for peer in self._cache.engines:
            assert peer.hello is not None
            before, peer.policy = peer.policy.mode, self._policy_for(peer.hello.variables)
            peer.send(0, Remember(dict(entries)), None)
            if peer.shelf is not None:
                changes.append((peer.shelf.layout.weights, before, peer.policy.mode))
        logger.info("The settings have changed. The mode is %s.", self.default_policy.mode)
        left_disk = {who for who, old, new in changes if old == "memory+nvme" != new}
        left_ram = {who for who, old, new in changes if old != "off" == new}
        if left_disk:
            self._leaving_disk.append(lambda of: None in left_disk or of.weights in left_disk)
        if left_ram:
            self._leave_ram(lambda layout: None in left_ram or layout.weights in left_ram)
        self._govern()

    def _engines_in(self, *modes: str) -> list[Peer]:
        return [peer for peer in self._cache.engines if peer.policy.mode in modes]

    def _leave_disk(self) -> None:
        """An engine that may still use the disk keeps its copies, so wait until each is known."""
        users = self._engines_in("memory+nvme")
        if {peer.engine_id for peer in users} - {peer.engine_id for peer in users if peer.shelf}:
            return
        kept = {peer.shelf.layout.namespace for peer in users if peer.shelf}
        leaving, self._leaving_disk, told = self._leaving_disk, [], set[str]()

        def doomed(layout: Layout) -> bool:
            if layout.namespace in kept or not any(leaves(layout) for leaves in leaving):
                return False
            if (name := layout.model.split("\n")[0]) not in told:
                told.add(name)
                logger.info("Deleting the disk copies of %r, whose mode has no disk tier.", name)
            return True

        self._cache.saver.cancel(lambda copy: doomed(copy.shelf.layout))
        self.drives.erase(lambda run: doomed(run.header.layout), "mode", thorough=False)

    def _leave_ram(self, leaves: Callable[[Layout], bool]) -> None:
        users = self._engines_in("memory", "memory+nvme")
        kept = {peer.shelf.layout.namespace for peer in users if peer.shelf}
        shelves = self._cache.ram.shelves.items()
        doomed = {shelf for name, shelf in shelves if name not in kept and leaves(shelf.layout)}
        self._cache.slices.add(self._cache.ram.erase(lambda copy: copy.shelf in doomed, "mode"))

    def tick(self) -> None:
        self.file.follow()
        self._govern()

    def _govern(self) -> None:
        as_service = not self.self_started and self.default_policy.mode == "memory+nvme"
        wanted = as_service or bool(self._engines_in("memory+nvme"))
        self.drives.govern(self.settings, self._configured, wanted)
        if self._leaving_disk:
            self._leave_disk()
        self.govern_ram()

    def govern_ram(self, wanted: int = 0) -> None:
        """Sets the limits. `wanted`: bytes that something else is about to take."""
        cache, ram, drives, now = self._cache, self._cache.ram, self.drives, self._cache.clock()
        resident, ram.unreturned = cache.sharing.leaving_bytes(), cache.sharing.overdue_bytes()
        resident += sum(s.resident_bytes() for h in ram.shelves.values() for s in h.owners)
        memory = self.memory = self._readings.read_memory()
        files = drives.bytes_in_ram
        if files and not self._was_indexed:  # Till now they passed for another program's.
            self._ram_budget = RamBudget()
        self._was_indexed = bool(cache.disk and cache.disk.indexed)
        self.spare = self._ram_budget.spare(memory, resident + files, now, wanted)
        budget = budgets.ram_limit(self.settings, memory.total, self.spare)
        drives.size(budget)
        ram.limit = max(budget - drives.ram_taken, 0)
        self._cause = (
            "pressure" if budget < budgets.ram_share(self.settings, memory.total) else "full"
        )

        users = self._engines_in("memory+nvme") if cache.disk else []
        buffer = budgets.BUFFER_PER_WORKER * sum(peer.shard is not None for peer in users)
        self.buffer_wanted = max(buffer, self.buffer_wanted if cache.saver.pending_blocks else 0)
        ram.buffer = self._buffer_budget.size(self.buffer_wanted, memory, resident, now)
        if ram.mapped <= ram.capacity:
            self._within_budget_at = now
        elif now - self._within_budget_at > BACKLOG_SECONDS and not ram.is_shrinking:
            cache.saver.drop_backlog()
        cache.needs_housekeeping = True

    def housekeep(self) -> bool:
        """A slice of each kind. Returns whether more is due."""
        cache, ram = self._cache, self._cache.ram
        due = [cache.slices.run(), cache.expire(self.settings.ttl)]
        for disk in cache.disks:
            disk.advance()
        if cache.disk is not None and cache.disk.indexed:
            if not self._was_indexed:
                self.govern_ram()
            due.append(cache.disk.is_sized and cache.disk.shrink())
        ram.give_back(self._cause)
        due += [self._keep_spare(shelf) for shelf in list(ram.shelves.values())]
        return any(due) or ram.is_shrinking

    def _keep_spare(self, shelf: Shelf) -> bool:
        """A shelf in use has slots faulted in ahead of need. Any others go back, in slices."""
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
        # Not while copies are still leaving: moving them first would be wasted.
        at_rest = not (cache.slices or ram.is_shrinking)
        more = at_rest and (idle or not modes) and ram.shed_spare(shelf, spare)
        if not shelf.owners and not any(peer.shelf is shelf for peer in cache.peers):
            del ram.shelves[shelf.layout.namespace]
        return more
