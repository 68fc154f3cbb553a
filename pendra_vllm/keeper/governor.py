"""Keeps the tiers in step with the settings and the host's memory. The keeper's loop owns it."""

import logging
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..ipc.protocol import SettingsUpdate
from ..rules import budgets
from ..rules.addresses import Address
from ..rules.budgets import BufferBudget, Capacity, RamBudget
from ..rules.keys import SlotLayout
from ..rules.privacy import Policy, Reach, policy_for
from ..rules.settings import DEFINITIONS, Settings, resolve
from ..tiers.base import Erasure
from ..tiers.disk.store import DiskStore
from ..tiers.ram.pool import NamespacePool
from .cache.cache import Cache
from .cache.peer import Peer
from .settings_file import SettingsFile

logger = logging.getLogger(__name__)

IDLE_SECONDS = 2.0  # Before a pool's spare segments go back.
BACKLOG_SECONDS = 0.5  # How long unwritten copies may keep memory that is to go back.
# A new keeper deletes nothing by settings that an engine on its way here may override.
ARRIVAL_SECONDS = 20.0


class Readings(NamedTuple):
    """The host, passed in so that a simulation can stand in for it."""

    home: Path
    read_memory: Callable[[], Capacity]
    read_settings_file: Callable[[], Mapping[str, str] | None]
    running_engines: int = 0  # As this keeper started.


def _place(shared: Address | str) -> str:
    return shared.place if isinstance(shared, Address) else shared


class Governor:
    def __init__(
        self, cache: Cache, disk: DiskStore, host: Readings, own_variables: Mapping[str, str] | None
    ) -> None:
        """`own_variables` are those of `pendra-vllm keeper`; a self-started keeper has none."""
        self.self_started = own_variables is None
        self.host_variables = dict(own_variables or {})
        self.memory = Capacity(0, 0)
        self.spare = 0  # What the cache could take, whatever its share.
        self.buffer_wanted = 0
        self.folders = disk.folders
        self.file = SettingsFile(host.read_settings_file, cache.clock, cache.jobs, self._follow)
        self._own_variables = dict(own_variables or {})
        self._cache, self._disk, self._host = cache, disk, host
        self._started_at, self._engines_due = cache.clock(), host.running_engines
        self._is_due = False  # Housekeeping is.
        self._ram_budget, self._buffer_budget = RamBudget(), BufferBudget()
        self._within_budget_at = cache.clock()
        self._was_indexed = False
        self._leaving_disk: list[Callable[[SlotLayout], bool]] = []
        self._configured = not self.self_started  # Otherwise the first engine brings the sizes.
        self._has_met_engine = False
        self.settings: Settings = resolve(self.host_variables, self.file.entries)
        self.default_policy = self._policy_for(self._own_variables)
        self.folders.on_change = self.govern_ram
        if not self.self_started and self.default_policy.mode != "memory+nvme":
            self._leaving_disk.append(lambda _: True)
        self._govern()

    @property
    def cache_dirs(self) -> list[Path]:
        return [self._host.home / folder for folder in self.settings.cache_dir]

    @property
    def _key_path(self) -> Path | None:
        own = self.settings.key_file
        return self._host.home / own if isinstance(own, Path) else None

    @property
    def has_work(self) -> bool:
        return self._is_due or self._cache.has_work

    @property
    def _is_new(self) -> bool:
        return self._cache.clock() - self._started_at < ARRIVAL_SECONDS

    @property
    def _ttl(self) -> float:
        return math.inf if self._is_new and not self._configured else self.settings.ttl

    def settings_of(self, variables: Mapping[str, str]) -> Settings:
        return resolve(variables, self.file.entries)

    def _policy_for(self, variables: Mapping[str, str]) -> Policy:
        policy = policy_for(variables, self._own_variables, self.file.entries)
        most = Reach.RAM if self.key_conflict(variables) else Reach.ANY
        return policy._replace(reach=min(policy.reach, most))

    def _set_policy(self, peer: Peer) -> None:
        assert peer.hello is not None
        peer.policy = self._policy_for(variables := peer.hello.variables)
        is_its_own = DEFINITIONS["shared"].variable in variables
        asked = self.settings_of(variables).shared
        peer.stays_apart = is_its_own and _place(asked) != _place(self.settings.shared)

    def key_conflict(self, variables: Mapping[str, str]) -> str | None:
        """For an engine that asks for a key which isn't this keeper's."""
        name, own = DEFINITIONS["key_file"].variable, self.settings.key_file
        asked = self.settings_of(variables).key_file if name in variables else None
        if not isinstance(asked, Path) or asked == self._key_path:
            return None
        return (
            f"An engine's {name} is {asked}, but the keeper's key_file is {own}, so that engine's "
            "copies stay in RAM. Give both the same"
        )

    def admit(self, peer: Peer, first: bool) -> None:
        hello = peer.hello
        assert hello is not None
        resolve(hello.variables, hello.settings)  # So that bad ones change nothing.
        self.file.recall(hello.settings)
        self._engines_due -= peer.is_scheduler
        if first and self.self_started:
            self.host_variables, self._configured = dict(hello.variables), True
            self.settings = self.settings_of(hello.variables)
        self._set_policy(peer)
        peer.send(0, SettingsUpdate(dict(self.file.entries), peer.policy.reach), None)
        if conflict := self.key_conflict(hello.variables):
            logger.warning("%s.", conflict)
        self._govern()

    def attached(self, peer: Peer, layout: SlotLayout, starting: bool) -> None:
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
        entries, cache_dirs, before = self.file.entries, self.cache_dirs, self.default_policy.mode
        if self.self_started and not self._cache.engines:  # Their engine has gone.
            for key in {key for key, _ in entries.items() ^ earlier.items()}:
                self.host_variables.pop(DEFINITIONS[key].variable, None)
        self.settings = self.settings_of(self.host_variables)
        if self.cache_dirs != cache_dirs:
            self.folders.empty_if_moved()
        self.default_policy = self._policy_for(self._own_variables)
        changes: list[tuple[str | None, str, str]] = [(None, before, self.default_policy.mode)]
        for peer in self._cache.engines:
            before = peer.policy.mode
            self._set_policy(peer)
            peer.send(0, SettingsUpdate(dict(entries), peer.policy.reach), None)
            if peer.pool is not None:
                changes.append((peer.pool.layout.weights, before, peer.policy.mode))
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
        unattached = {x.engine_id for x in users} - {x.engine_id for x in users if x.pool}
        if unattached or (self._engines_due > 0 and self._is_new):
            return
        kept = {peer.pool.layout.namespace for peer in users if peer.pool}
        leaving, self._leaving_disk, told = self._leaving_disk, [], set[str]()

        def matches(layout: SlotLayout, _: bytes) -> bool:
            if layout.namespace in kept or not any(leaves(layout) for leaves in leaving):
                return False
            # With a key, no file may name a model.
            if (name := layout.namespace if self._disk.keyring.path else layout.name) not in told:
                told.add(name)
                logger.info("Deleting the disk copies of %r, whose mode has no disk tier.", name)
            return True

        takes_all = not kept and any(leaves(SlotLayout("", "", "", ())) for leaves in leaving)
        self._cache.erase_saved(Erasure(matches, "mode", takes_all=takes_all))

    def _leave_ram(self, leaves: Callable[[SlotLayout], bool]) -> None:
        users = self._engines_in("memory", "memory+nvme")
        kept = {peer.pool.layout.namespace for peer in users if peer.pool}
        self._cache.ram.erase(Erasure(lambda x, _: x.namespace not in kept and leaves(x), "mode"))

    def tick(self) -> None:
        self.file.follow()
        self._govern()

    def _govern(self) -> None:
        path, keyring = self._key_path, self._disk.keyring
        if keyring.path not in (None, path):  # These were handed over to be saved under that key.
            for writer in self._cache.writers:
                writer.drop_backlog()
        keyring.follow(path)
        as_service = not self.self_started and self.default_policy.mode == "memory+nvme"
        wanted = as_service or bool(self._engines_in("memory+nvme"))
        settings = replace(self.settings, ttl=self._ttl)
        is_writing = self._cache.write_behind.pending_blocks > 0
        self.folders.govern(settings, self.cache_dirs, wanted, keep_open=is_writing)
        self._cache.shared.govern(self.settings)
        if self._leaving_disk:
            self._leave_disk()
        self.govern_ram()

    def govern_ram(self, wanted: int = 0) -> None:
        """Sets the limits. `wanted`: bytes that something else is about to take."""
        cache, ram, folders, now = self._cache, self._cache.ram, self.folders, self._cache.clock()
        resident, ram.unreturned = cache.sharing.leaving_bytes(), cache.sharing.overdue_bytes()
        resident += sum(s.resident_bytes() for h in ram.pools.values() for s in h.owners)
        memory = self.memory = self._host.read_memory()
        files = folders.bytes_in_ram
        if files and not self._was_indexed:  # Till now they passed for another program's.
            self._ram_budget = RamBudget()
        self._was_indexed = folders.is_scanned
        self.spare = self._ram_budget.spare(memory, resident + files, now, wanted)
        budget = budgets.ram_limit(self.settings, memory.total, self.spare)
        if self._configured:
            folders.size(budget)
        ram.limit = max(budget - folders.ram_taken, 0)
        ram.tenant_share = self.settings.tenant_share
        share = budgets.ram_share(self.settings, memory.total)
        ram.cause = "pressure" if budget < share else "full"

        users = self._engines_in("memory+nvme") if folders.serving or cache.shared.link else []
        buffer = budgets.BUFFER_PER_WORKER * sum(peer.shard is not None for peer in users)
        is_writing = any(writer.pending_blocks for writer in cache.writers)
        self.buffer_wanted = max(buffer, self.buffer_wanted * is_writing)
        ram.buffer = self._buffer_budget.size(self.buffer_wanted, memory, resident, now)
        if ram.mapped <= ram.capacity:
            self._within_budget_at = now
        elif now - self._within_budget_at > BACKLOG_SECONDS and not ram.is_shrinking:
            for writer in cache.writers:
                writer.drop_backlog()
        self._is_due = True

    def housekeep(self) -> None:
        """A slice of each chore."""
        cache = self._cache
        cache.store.advance()
        cache.shared.advance()
        if self.folders.is_scanned and not self._was_indexed:
            self.govern_ram()
        is_expiring = cache.expire(self._ttl)
        cache.keeps.chores.run()
        cache.ram.advance()
        self._is_due = any([is_expiring, *map(self._keep_spare, list(cache.ram.pools.values()))])

    def _keep_spare(self, pool: NamespacePool) -> bool:
        """A pool in use has slots faulted in ahead of need. Any others go back, in slices."""
        cache, ram = self._cache, self._cache.ram
        modes = {peer.policy.mode for peer in cache.sharing.workers_of(pool)} - {"off"}
        expected = pool.intake.next_second(cache.clock())
        spare = max(ram.segment_slots(pool) // 4, expected, 1) if modes else 0
        idle = cache.clock() - pool.wanted_at > IDLE_SECONDS
        if idle and "memory+nvme" in modes:
            # Fresh pages are slower than the drive, so saved copies get room before their hit.
            absent = self._disk.count(pool.layout.namespace) - len(pool.blocks)
            absent = sys.maxsize if cache.shared.limit else absent  # It may hold any amount.
            spare = max(spare, min(absent, budgets.READY_PER_SHARD // max(pool.layout.slot_bytes)))
        while pool.free_slots < spare and ram.grow(pool):
            pass
        # Not while copies are still leaving: moving them first would be wasted.
        more = not ram.has_work and (idle or not modes) and ram.shed_spare(pool, spare)
        if not pool.owners and not any(peer.pool is pool for peer in cache.peers):
            cache.jobs.run("release", ram.pools.pop(pool.layout.namespace).blocks.free, bool)
        return more
