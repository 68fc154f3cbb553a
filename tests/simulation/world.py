"""A seeded run of the real keeper's logic against a model of what must hold.

python -m tests.simulation.world OPERATIONS [FIRST_SEED]
"""

import contextlib
import gc
import hashlib
import logging
import os
import random
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path
from unittest.mock import patch

from pendra_vllm.ipc import protocol as p
from pendra_vllm.keeper.cache.cache import Cache
from pendra_vllm.keeper.cache.leases import GRACE_SECONDS
from pendra_vllm.keeper.cache.write_behind import GATHER_SECONDS
from pendra_vllm.keeper.governor import Governor, Readings
from pendra_vllm.keeper.service import Service
from pendra_vllm.rules import budgets
from pendra_vllm.rules.budgets import BufferBudget, Capacity, RamBudget
from pendra_vllm.rules.privacy import Reach
from pendra_vllm.rules.reasons import Reason
from pendra_vllm.rules.units import GIB, KIB
from pendra_vllm.tiers.codec import Packing
from pendra_vllm.tiers.context import Context, TierStats
from pendra_vllm.tiers.disk import runfile
from pendra_vllm.tiers.disk.index import FolderIndex
from pendra_vllm.tiers.disk.store import DiskStore
from pendra_vllm.tiers.keyring import read_key

from .audit import audit, values_of
from .engines import LAYOUTS, Worker, content
from .fakes import DISK_FAULTS, UNREADABLE, Drive, Jobs, Killed

OPERATIONS_PER_SEED = 5000
MEMORY = 10 * GIB
FAST = ("memory", "release", "home")  # The lanes that a slow drive leaves alone.
SETTINGS = {
    "mode": ["memory+nvme"] * 8 + ["memory", "off"],
    "private": ["marked"] * 8 + ["all"],
    "ram": ["off", "100KiB", "400KiB", "1MiB", "auto"],
    "disk_cap": ["200KiB", "600KiB", "2MiB"],
    "disk_writes": ["unlimited"] * 4 + ["4MiB"],
    "tenant_cap": ["off", "off", "50%", "20%"],
    "ttl": ["20s", "1h", "1h"],
}
ENGINE_VARIABLES = [{}] * 4 + [{"PENDRA_OWNERSHIP": "pendra"}, {"PENDRA_KV_PRIVATE": "all"}]
WEIGHTS = {
    "store": 140,
    "load": 140,
    "finish_loan": 300,
    "end_request": 60,
    "spill": 80,
    "start_request": 20,
    "end_pool": 4,
    "run_job": 250,
    "tick": 80,
    "housekeep": 60,
    "answer_order": 10,
    "get_status": 5,
    "get_changes": 10,
    "keep": 12,
    "unkeep": 6,
    "ask_why": 10,
    "make_room": 1,
    "invalidate": 1,
    "step_the_clock": 1,
    "lose_the_settings": 1,
    "change_setting": 6,
    "change_pressure": 6,
    "change_drive": 6,
    "damage_a_file": 3,
    "start_engine": 6,
    "kill_engine": 3,
    "clear": 2,
    "reset": 1,
    "kill_keeper": 1,
    "come_to_rest": 2,
}


class World:
    def __init__(self, seed, home, counts):
        self.random = random.Random(seed)
        self.home, self.counts = home, counts
        self.now, self.wall_ahead = 1e3, 1e9
        self.spare = 4 * 1024 * KIB
        self.file = {"disk_cap": "600KiB", "ram": "400KiB"}
        self.folders = [home / "kvcache", home / "kvcache2"][: 1 + (seed % 8 in (2, 5, 6))]
        if len(self.folders) > 1:
            self.file["cache_dir"] = ",".join(map(str, self.folders))
        self.gets_a_key, self.key = seed % 4 == 1, None  # Part of the way through.
        self.file_is_lost = self.is_invalidating = False
        self.erasures = Counter()  # By family. Its requests in flight end with each.
        self.gone = set()  # Namespace and key of all that is erased, and not sent since.
        self.sent_since = []  # For each `clear` under way.
        self.schedulers, self.told = {}, {}
        self.numbers = {}  # Of the files, by name.
        self.public = set()  # Namespace and key of all that a request allowed on disk has named.
        self.drive = Drive(self.random, self.check_write)
        self.slow_until = 0
        self.disk_used = {}
        self.engines, self.dying = [], []
        self.start_keeper()

    def start_keeper(self):
        self.jobs = Jobs()
        context = Context(
            lambda: self.now, lambda: self.now + self.wall_ahead, self.jobs, TierStats()
        )
        self.disk = DiskStore(context, self.drive, self.folders)
        self.ended, self.banned = deque(maxlen=20), set()
        self.cache, self.written_at = Cache(context, self.disk), {}
        host = Readings(self.home, lambda: self.read_memory(), self.read_settings_file)
        self.service = Service(self.cache, Governor(self.cache, self.disk, host, {}))
        self.start_engine()

    def read_settings_file(self):
        return None if self.file_is_lost else dict(self.file)

    def read_memory(self):
        segments = (s for pool in self.cache.ram.pools.values() for s in pool.owners)
        taken = sum(s.resident_bytes() for s in segments) + self.cache.sharing.leaving_bytes()
        return Capacity(MEMORY, budgets.ram_margin(MEMORY) + self.spare - taken)

    # The model of what must hold.

    def allows_disk(self, worker, private):
        default = "memory" if "PENDRA_OWNERSHIP" in worker.variables else "memory+nvme"
        everything = "PENDRA_KV_PRIVATE" in worker.variables or self.file.get("private") == "all"
        return self.file.get("mode", default) == "memory+nvme" and not everything and not private

    def named(self, worker, keys, private):
        if self.allows_disk(worker, private):
            self.public.update((worker.layout.namespace, key) for key in keys)

    def check_write(self, run, shards):
        layout, keys, is_new = run.layout, run.keys, not run.checksums
        self.counts["files encrypted later"] += not is_new
        for position, key in enumerate(keys):
            assert (layout.namespace, key) in self.public, "a private copy went to disk"
            assert (layout.namespace, key) not in self.gone, "an erased copy went to disk"
            for shard, blocks in enumerate(shards):
                assert blocks[position] == content(layout, shard, key), "wrong bytes went to disk"
        self.counts["blocks written"] += len(keys)

    def check_eviction(self, runs, cause):
        for run in runs:
            if cause == "damaged" and not self.is_invalidating:
                assert run.name in self.drive.damaged, "a good file was taken for damaged"
            if cause == "expired":
                age = self.now - self.written_at.get(run.name, -1e9)
                assert age >= self.service.governor.settings.ttl, "a file expired early"

    def check_gone(self, files=False):
        for namespace, pool in self.cache.ram.pools.items():
            held = {(namespace, block.key) for block in values_of(pool.blocks) if not block.missing}
            assert not held & self.gone, "an erased copy is in RAM"
        for path in self.files() if files else ():
            with path.open("rb") as file, contextlib.suppress(runfile.Damaged):
                header, _ = runfile.read_header(file.fileno(), path.stat().st_size, self.key)
                saved = {(header.layout.namespace, key) for key in header.keys}
                assert not saved & self.gone, "an erased copy is on disk"

    def sent(self, worker, keys):
        names = {(worker.layout.namespace, key) for key in keys}
        self.gone -= names
        for since in self.sent_since:
            since |= names

    def files(self):
        return sorted(self.home.glob("kvcache*/*/*/*/*"), key=self._steady_order)

    def _steady_order(self, path):
        """Names and seeds are random, so a replay goes by when each file was begun."""
        return (
            self.numbers[f"{path.parent.name}/{path.stem}.kv"]
            if self.key
            else path.read_bytes()[:24]
        )

    def check_disk_use(self):
        before, self.disk_used = self.disk_used, {x: _bytes_under(x) for x in self.folders}
        cap, places = self.service.governor.settings.disk_cap, self.disk.folders.places.values()
        # A write that began under a higher cap may still land.
        is_writing = any(x.writer.writing for x in places)
        is_writing |= any(index.encrypting for index in self.disk.folders.indexes)
        self.highest_cap = max(cap, self.highest_cap if is_writing else 0)
        for folder, used in self.disk_used.items():
            assert used <= max(before.get(folder, 0), self.highest_cap), "it grew past the cap"

    highest_cap = 0

    # The operations.

    def request(self):
        """Prompts share openings. Those of the last family are only ever private."""
        family, branch = self.random.randrange(7), self.random.randrange(3)
        length = self.random.randint(1, 24)
        tag = 100 * self.erasures[family] + 10 * family + branch
        return _keys(family, branch, length), family == 6 or self.random.random() < 0.15, tag

    def store(self):
        """Of several requests at once, which may share blocks."""
        engine, spans = self.random.choice(self.engines), []
        for _ in range(self.random.choice((1, 1, 3))):
            keys, private, tag = self.request()
            first = self.random.choice((0, 0, self.random.randrange(len(keys))))
            reach = Reach.PRIVATE if private else Reach.ANY
            spans.append((keys[first:], reach, tag, first, bytes([tag % 100 // 10])))
            self.sent(engine[0], keys)
        for worker in engine:
            worker.borrow(p.Reserve([p.Span(*span) for span in spans]))

    def spill(self):
        """With no request: of one that has ended, long ago perhaps, or been erased since."""
        if self.ended:
            engine, (keys, private, tag) = (
                self.random.choice(self.engines),
                self.random.choice(self.ended),
            )
            first, cause = self.random.randrange(len(keys)), self.random.choice(list(p.Cause)[1:])
            family = tag % 100 // 10
            if tag // 100 == self.erasures[family]:
                self.sent(engine[0], keys)
            elif tag not in self.banned:  # An engine forgets it, or has had this keeper ban it.
                return
            reach = Reach.PRIVATE if private else Reach.ANY
            self.counts["spills"] += 1
            for worker in engine:
                worker.borrow(
                    p.Reserve([p.Span(keys[first:], reach, tag, first, bytes([family]), cause)])
                )

    def start_request(self):
        keys, _, tag = self.request()
        self.schedulers[self.random.choice(self.engines)[0]].call(p.RequestStarted(keys, tag))

    def end_pool(self):
        tags = [tag for *_, tag in self.ended]
        order = self.schedulers[self.random.choice(self.engines)[0]].call(p.PoolEnding(tags))
        assert sorted(order.places) == list(range(len(tags)))

    def load(self):
        engine, (keys, private, tag) = self.random.choice(self.engines), self.request()
        lookup = p.Lookup(keys, Reach.PRIVATE if private else Reach.ANY, tag)
        lookup.read_from = self.random.choice((None, None, 0, 3))
        tiers = engine[0].call(lookup).tiers
        self.sent(
            engine[0], [key for key in keys if (engine[0].layout.namespace, key) not in self.gone]
        )
        assert self.allows_disk(engine[0], private) or p.Tier.DISK not in tiers
        self.counts["disk hits"] += tiers.count(p.Tier.DISK)
        # Sometimes more than was found, as after an eviction since the lookup.
        hit = len(tiers.split(b"\0")[0]) + (self.random.random() < 0.05)
        for worker in engine if hit else ():
            reads = self.reads_asked()
            ahead = self.cache.read_ahead
            alone = not (
                self.cache.leases.waiting or ahead._unread or ahead._restarts or ahead.placed
            )
            worker.borrow(p.Fetch(keys[:hit], Reach.PRIVATE if private else Reach.ANY))
            if alone and not self.allows_disk(worker, private):
                assert self.reads_asked() == reads, "a private request read the disk"

    def reads_asked(self):
        return sum(lane == "read" for lane, *_ in self.jobs.unstarted)

    def finish(self, worker, loan, succeed=True, lost=()):
        if isinstance(loan.request, p.Reserve):
            for span in loan.request.spans:
                self.named(worker, span.keys, span.reach < Reach.ANY)
        worker.finish(loan, succeed, lost)

    def loans(self):
        return [(w, loan) for engine in self.engines for w in engine for loan in w.loans.values()]

    def finish_loan(self):
        call_off = self.random.random() < 0.03
        if loans := [(w, loan) for w, loan in self.loans() if call_off or loan.slots is not None]:
            lost = self.random.sample(range(24), 6 * (self.random.random() < 0.05))
            self.finish(*self.random.choice(loans), self.random.random() > 0.03, lost)

    def end_request(self):
        engine, (keys, private, tag) = self.random.choice(self.engines), self.request()
        self.named(engine[0], keys, private)
        self.sent(engine[0], keys)
        self.ended.append((keys, private, tag))
        reach, reused = Reach.PRIVATE if private else Reach.ANY, self.random.randint(0, len(keys))
        ended = p.RequestEnded(keys, reach, tag, reused, self.random.random() < 0.5)
        ended.pooled = b"\1" * self.random.randint(0, len(keys))
        ended.prompt_keys, ended.tokens = self.random.randint(0, 30), 200 * len(keys)
        places = self.schedulers[engine[0]].call(ended).places
        assert not places or self.allows_disk(engine[0], private), "a private block is wanted"
        wanted, salt = [keys[place] for place in places], bytes([tag % 100 // 10])
        for worker in engine if places else ():
            worker.borrow(p.Reserve([p.Span(wanted, reach, tag, places[0], salt, p.Cause.WRITE)]))

    def run_job(self):
        jobs = self.jobs
        slow = self.now < self.slow_until
        ready = [i for i, job in enumerate(jobs.unstarted) if not slow or job[0] in FAST]
        if ready:
            index = self.random.choice(ready)
            lane = jobs.unstarted[index][0]
            jobs.start(index)
            if lane == "write":
                self.check_disk_use()
        if jobs.unreported and (not ready or self.random.random() < 0.9):
            jobs.report(self.random.randrange(len(jobs.unreported)))
            self.service.advance()

    def tick(self):
        self.now += self.random.choice((0.01, 0.2, 0.2, 1))
        for died_at, worker in list(self.dying):
            if self.now - died_at >= GRACE_SECONDS:
                self.dying.remove((died_at, worker))
                worker.close()
            else:  # Its copies are still landing.
                for loan in worker.loans.values():
                    if loan.slots and isinstance(loan.request, p.Reserve):
                        worker.scribble(loan)
        for worker in (worker for engine in self.engines for worker in engine):
            while worker.to_acknowledge:
                worker.call(p.Unmapped(worker.to_acknowledge.pop()))
        self.service.tick()
        self.housekeep()
        audit(self.cache, self.disk)
        self.check_gone()

    def housekeep(self):
        if self.service.governor.has_work:
            self.service.housekeep()

    def run_jobs_of(self, lane):
        jobs = self.jobs
        while lane in (lanes := [job[0] for job in jobs.unstarted]):
            jobs.start(lanes.index(lane))
            jobs.report(-1)
        self.service.advance()

    def get_status(self):
        status, cache = self.engines[0][0].call(p.GetStatus()), self.cache
        assert status.tiers["ram"].held_bytes == cache.ram.held
        assert status.tiers["disk"].held_bytes == sum(x.held for _, x in self.disk.folders.serving)
        assert not status.unreadable_files or status.tiers["disk"].problem
        self.counts["statuses with unreadable files"] += bool(status.unreadable_files)

    def get_changes(self):
        """What a follower has been told in all must be what the tiers hold."""
        scheduler = self.schedulers[self.random.choice(self.engines)[0]]
        told, namespace, more = (
            self.told.setdefault(scheduler, {}),
            scheduler.layout.namespace,
            True,
        )
        while more:
            changes = scheduler.call(p.GetChanges(False))
            if changes.afresh:
                told.clear()
            told |= zip(changes.keys, changes.tiers, strict=True)
            more = changes.more
        assert not any(told.get(key) for key in _keys(6, 0, 24)), "a private block was announced"
        parts = range(256 if self.allows_disk(scheduler, private=False) else 0)
        saved = {key for part in parts for key in self.disk.keys(namespace, part)}
        if not self.disk.has_work:  # An erasure is told of as its slices go.
            assert {key for key, tiers in told.items() if tiers & p.Tier.DISK} == saved
        in_ram = (key for key, tiers in told.items() if tiers & p.Tier.RAM)
        assert all(key in scheduler.peer.pool.blocks for key in in_ram)

    def keep(self):
        engine, (keys, private, tag) = self.random.choice(self.engines), self.request()
        name, salt = str(self.random.randrange(6)), bytes([tag % 100 // 10])
        reach, seconds = Reach.PRIVATE if private else Reach.ANY, self.random.choice((3, 3000))
        kept = self.schedulers[engine[0]].call(p.Keep(name, keys, reach, salt, seconds))
        if isinstance(kept, p.Kept):
            assert not kept.saved or self.allows_disk(engine[0], private)
            self.counts["blocks kept"] += kept.in_ram

    def unkeep(self):
        name, drops = str(self.random.randrange(6)), self.random.random() < 0.5
        self.schedulers[self.random.choice(self.engines)[0]].call(p.Unkeep(name, Reach.ANY, drops))

    def ask_why(self):
        engine, (keys, private, tag) = self.random.choice(self.engines), self.request()
        reach, salt = Reach.PRIVATE if private else Reach.ANY, bytes([tag % 100 // 10])
        reads, others = self.reads_asked(), {layout.namespace: keys[:9] for layout in LAYOUTS}
        why = self.cache.misses.why(engine[0].peer, p.WhyMissed([keys], others, reach, salt), 20)
        assert (len(why.reasons), self.reads_asked()) == (len(keys), reads)
        assert Reason.PRIVATE not in why.reasons or not self.allows_disk(engine[0], private)
        self.counts.update(f"missed: {Reason(reason).label}" for reason in why.reasons)

    def make_room(self):
        self.engines[0][0].call(p.MakeRoom(self.random.choice((100, 4000)) * KIB))

    def invalidate(self):
        self.is_invalidating = True
        self.random.choice(self.engines)[0].call(p.Invalidate(self.request()[0]))
        self.is_invalidating = False

    def step_the_clock(self):
        self.wall_ahead += self.random.choice((-600, 600, -1e5, 1e5))

    def lose_the_settings(self):
        self.file_is_lost = True

    def change_setting(self):
        key = self.random.choice(list(SETTINGS))
        self.file[key] = self.random.choice(SETTINGS[key])
        self.check_disk_use()
        self.reload()

    def reload(self):
        self.file_is_lost = False
        self.engines[0][0].call(p.Reload())
        self.run_jobs_of("home")

    def change_pressure(self):
        self.spare = self.random.choice((0, 60, 300, 4096, 4096, 4096, 100 - GIB // KIB)) * KIB

    def change_drive(self):
        self.drive.fault = self.random.choice([None] * 8 + [*DISK_FAULTS, "short"])
        if self.random.random() < 0.1:
            self.slow_until = self.now + self.random.choice((3, 12))

    def damage_a_file(self):
        if files := self.files():
            path, how = self.random.choice(files), self.random.randrange(3)
            self.drive.damaged.add(f"{path.parent.name}/{path.stem}.kv")
            if how == 0 or not path.stat().st_size:
                path.unlink()
                return
            with path.open("r+b") as file:
                file.seek(self.random.randrange(path.stat().st_size))
                file.write(b"damage") if how == 1 else file.truncate()

    def start_engine(self):
        if len(self.engines) < 3:
            layout, variables = self.random.choice(LAYOUTS), self.random.choice(ENGINE_VARIABLES)
            shards = range(len(layout.slot_bytes))
            scheduler, *workers = (
                Worker(self.service, layout, shard, variables, self.counts, dict(self.file))
                for shard in (None, *shards)
            )
            self.engines.append(workers)
            self.schedulers[workers[0]] = scheduler

    def kill_engine(self):
        for worker in self.engines.pop(self.random.randrange(len(self.engines))):
            self.service.disconnect(worker.peer)
            self.dying.append((self.now, worker))
            if scheduler := self.schedulers.pop(worker, None):
                self.service.disconnect(scheduler.peer)
        if not self.engines:
            self.start_engine()

    def clear(self):
        """Of one tenant, or of all. Its schedulers answer when `answer_order` says."""
        family = self.random.choice((None, *range(7)))
        self.sent_since.append(since := set())

        def cleared(result):
            self.sent_since = [other for other in self.sent_since if other is not since]
            self.counts["clears that failed" if result.problems else "clears"] += 1
            self.banned.update(result.tags)
            if not result.problems:
                families = range(7) if family is None else [family]
                keys = {
                    key for f in families for branch in range(3) for key in _keys(f, branch, 24)
                }
                self.gone |= {(of.namespace, key) for of in LAYOUTS for key in keys} - since
                self.check_gone(files=True)

        salt = None if family is None else bytes([family])
        self.engines[0][0].ask(p.Clear(salt=salt, thorough=True), cleared)

    def answer_order(self):
        for scheduler in list(self.schedulers.values()):
            while scheduler.orders:
                salt = (order := scheduler.orders.pop()).request.salt
                families = range(7) if salt is None else salt
                tags = [100 * self.erasures[f] + 10 * f + n for f in families for n in range(3)]
                self.erasures.update(families)
                scheduler.call(p.Erased(order.order, p.Cleared(0, 0, tags=tags)))

    def reset(self):
        worker = self.random.choice(self.engines)[0]
        worker.call(p.Clear(namespace=worker.layout.namespace))
        for _ in range(100):  # RAM is erased in slices.
            self.service.housekeep()
        assert not any(worker.call(p.Lookup(self.request()[0], Reach.ANY)).tiers)

    def kill_keeper(self):
        """In the middle of its writes, if it has any."""
        self.drive.fault = "killed"
        for lane, work, _ in self.jobs.unstarted:
            with contextlib.suppress(Killed, OSError):
                lane == "write" and work()
        self.check_disk_use()
        self.drive.fault = self.random.choice((None, None, *UNREADABLE))  # For its first scan.
        self.close()
        self.start_keeper()

    def close(self):
        """What the system does for processes that have ended."""
        leaving = [leaving.segment for leaving in self.cache.sharing.leaving.values()]
        for segment in (*leaving, *(s for h in self.cache.ram.pools.values() for s in h.owners)):
            segment.close()
        for folder in list(self.drive.folders):
            folder.close()
        for worker in (
            *(w for engine in self.engines for w in engine),
            *(w for _, w in self.dying),
        ):
            worker.close()
        self.engines, self.dying, self.schedulers, self.sent_since = [], [], {}, []

    def come_to_rest(self):
        """With a healthy drive and no new work, everything must end, and the budgets hold."""
        self.drive.fault, self.slow_until, until = None, 0, self.now + 15
        while self.now < until or self.jobs.unstarted or self.jobs.unreported:
            for worker, loan in self.loans():
                if loan.slots is not None:
                    self.finish(worker, loan)
                    until = max(until, self.now + 2 * GATHER_SECONDS)  # Its blocks may be written.
            self.answer_order()
            while self.jobs.unstarted or self.jobs.unreported or self.service.governor.has_work:
                self.run_job()
                self.housekeep()
            if self.now < until:
                self.now += 0.5
                self.tick()
        cache, ram = self.cache, self.cache.ram
        assert not (self.loans() or cache.leases.held or cache.leases.orphans), "a lease is stuck"
        assert not cache.write_behind.pending_blocks, "a write is stuck"
        assert ram.buffer <= max(budgets.ram_margin(MEMORY) + self.spare, 0) // 2
        self.check_gone(files=True)
        assert not cache.write_behind._finished and not self.service._deferred
        assert not any(s.leases for pool in ram.pools.values() for s in pool.owners)
        assert ram.held <= ram.limit <= max(self.spare, 0) and ram.mapped <= ram.capacity
        assert max(ram.held_by.values(), default=0) <= ram.tenant_limit
        kept = sum(each.size for each in ram.holdings() if each.is_kept)
        assert kept <= ram.limit / 4
        mode = self.file.get("mode")
        assert mode != "off" or not ram.mapped
        assert mode in (None, "memory+nvme") or not self.files()
        assert not [path for path in self.files() if path.suffix != ".kv"]
        for place, index in self.disk.folders.serving:
            assert index.in_flux == 0
            assert max(index._held_by.values(), default=0) <= index.tenant_limit
            assert {path.name for path in self.files() if place.path in path.parents} <= {
                Path(run.name).name for run in index._by_use
            }
            assert _bytes_under(place.path) <= self.service.governor.settings.disk_cap
            self.counts[f"files at rest in {place.path.name}"] += len(list(index.all_runs()))
            if self.key and place.writer.budget.share(self.now) == 1:
                assert all(run.is_encrypted for run in index.all_runs()), "a file stays readable"

    def set_a_key(self):
        (path := self.home / "key").write_text("k" * 32)
        self.key, self.file["key_file"] = read_key(path), str(path)
        self.reload()

    def run(self, operations):
        for name in self.random.choices(list(WEIGHTS), WEIGHTS.values(), k=operations):
            if (
                self.gets_a_key
                and not self.key
                and sum(x.held for x in self.disk.folders.indexes) > 200 * KIB
            ):
                self.set_a_key()
            mapped = self.cache.ram.mapped
            capacity = self.cache.ram.capacity
            getattr(self, name)()
            if name not in ("kill_keeper", "come_to_rest"):
                assert self.cache.ram.mapped <= max(mapped, capacity, self.cache.ram.capacity)
        self.come_to_rest()


def _keys(family, branch, length):
    names = [f"{family}/{branch if i > 4 else 0}/{i}" for i in range(length)]
    return [hashlib.sha256(name.encode()).digest()[:24] for name in names]


def _bytes_under(folder):
    return sum(
        os.path.getsize(f"{at}/{name}") for at, _, names in os.walk(folder) for name in names
    )


def _descriptors():
    links = {os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
    return {link for link in links if "memfd" in link or "kvcache" in link}


def simulate(seed, operations=OPERATIONS_PER_SEED):
    """Returns counts of what happened. A failure names its seed."""

    def evict(disk, runs, cause, real=FolderIndex.evict):
        world.check_eviction(gone := real(disk, runs, cause), cause)
        return gone

    def move(disk, run, new, real=FolderIndex.move):
        real(disk, run, new)
        world.written_at[run.name] = world.written_at.get(new.name, -1e9)

    def begin_file(disk, size, real=FolderIndex.begin_file):
        world.written_at[name := real(disk, size)] = world.now
        world.numbers[name] = len(world.numbers)
        return name

    counts = Counter()
    gc.collect()
    descriptors = _descriptors()
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as home,
        patch("pendra_vllm.tiers.ram.tier.segment_bytes", lambda *_: 64 * KIB),
        patch.object(budgets, "BUFFER_PER_WORKER", 160 * KIB),
        patch("pendra_vllm.keeper.cache.reads.SHARED_FROM_BUFFERS", 1),
        patch.object(RamBudget, "SLACK", 16 * KIB),
        patch.object(BufferBudget, "SLACK", 0),
        patch.object(budgets, "LAST_RESERVE", 0),
        patch.multiple("pendra_vllm.tiers.ram.tier", SLICE=24, SEGMENT_COST=8),
        patch("pendra_vllm.tiers.disk.index.SLICE", 48),
        patch("pendra_vllm.tiers.disk.order.PIECE_RUNS", 3),
        patch("pendra_vllm.keeper.cache.changes.KEYS_AT_ONCE", 64),
        patch.multiple(FolderIndex, evict=evict, begin_file=begin_file, move=move),
        patch.object(Packing, "pays", lambda *_: False),  # It goes by the real clock.
        patch.object(budgets, "READY_PER_SHARD", 64 * KIB),
        patch("pendra_vllm.rules.worth.LEAST_RETURNS", 20),
        patch("pendra_vllm.tiers.history.REFRESH_REQUESTS", (8, 8)),
        patch("pendra_vllm.tiers.history.USES", 64),
    ):
        try:
            world = World(seed, Path(home), counts)
            world.run(operations)
            world.close()
            world = None
            gc.collect()
            assert _descriptors() <= descriptors, "a descriptor leaked"
        except BaseException as error:
            error.add_note(f"Replay: python -m tests.simulation.world {operations} {seed}")
            raise
    return counts


if __name__ == "__main__":
    logging.disable()
    total, first = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    began, counts = time.monotonic(), Counter()
    for done in range(0, total, OPERATIONS_PER_SEED):
        counts += simulate(
            first + done // OPERATIONS_PER_SEED, min(OPERATIONS_PER_SEED, total - done)
        )
    print(f"{total:,} operations in {time.monotonic() - began:.0f} s, with no failure.")
    for name, count in sorted(counts.items()):
        print(f"{count:>12,}  {name}")
