"""The keeper process: its socket, its records, and its loop, which runs in the main thread."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import resource
import signal
import socket
import struct
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import aiofiles
import msgspec

from .. import host
from ..ipc import descriptions
from ..ipc.home import Home, write_atomically
from ..tiers.context import Context, TierStats
from ..tiers.disk.store import DiskStore
from ..tiers.shared.store import SharedStore
from .cache.cache import Cache
from .doorway import AlreadyRunning, Doorway
from .drives import HomeDrives
from .governor import Governor, Readings
from .peer_socket import PeerSocket
from .service import Service
from .threads import ThreadJobs, threads_for

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.2
RECORD_SECONDS = 60.0
COLLECTED_BLOCKS = 200_000  # With more, a full garbage collection would hold lookups up.
THREADS = threads_for(len(os.sched_getaffinity(0)))
_Spent = tuple[float, float]  # Of a write budget, and when by the wall clock.


def _crash(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> NoReturn:
    """After a bug its state can't be trusted. A dead keeper is a miss, and is started again."""
    logger.critical("%s", context["message"], exc_info=context.get("exception"))
    os._exit(1)


async def _accept(listener: socket.socket, service: Service) -> None:
    with listener:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                logger.warning("Can't accept a client: %s", error)
                await asyncio.sleep(1)
                continue
            credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] in (0, os.geteuid()):
                PeerSocket(client, service)
            else:
                client.close()


class _Process:
    def __init__(self, home: Home, doorway: Doorway, variables: Mapping[str, str] | None) -> None:
        self._home, self._doorway = home, doorway
        self._record = home.state / "disk-writes.json"  # So that a restart refills no budget.
        self._loop = asyncio.get_running_loop()
        self._jobs = ThreadJobs(THREADS)
        context = Context(host.steady_time, time.time, self._jobs, TierStats())
        self._drives = HomeDrives(home, will_write=True)
        used = self._drives.used_folders()
        self._disk = DiskStore(context, self._drives, used, self._jobs.for_a_folder)
        shared = SharedStore(context, self._disk.keyring, *home.shared_record())
        self._cache = Cache(context, self._disk, shared)
        read_memory = partial(host.read_memory, host.memory_cgroups())
        running = len(home.running_engines())
        readings = Readings(home.path, read_memory, home.read_file_if_any, running)
        self._service = Service(self._cache, Governor(self._cache, self._disk, readings, variables))
        self._service.on_housekeeping_due = self._plan_housekeeping
        self._jobs.after_some = self._service.advance
        self._accepting: asyncio.Task[None] | None = None
        self._is_mending = self._is_planned = False

    def _plan_housekeeping(self) -> None:
        """A timer runs after the sockets that are ready, so each slice lets lookups in."""

        def housekeep() -> None:
            self._is_planned = False
            self._service.housekeep()

        if not self._is_planned:
            self._is_planned = True
            self._loop.call_later(0, housekeep)

    def _mend(self, folders: list[Path]) -> socket.socket | None:
        """In a thread."""
        listener = self._doorway.mend()
        with contextlib.suppress(OSError):
            for folder in folders:
                self._drives.note(folder)
        return listener

    def _listen(self, listener: socket.socket | OSError | None) -> None:
        self._is_mending = False
        if isinstance(listener, AlreadyRunning):  # `clear` would reach only the other one.
            self._service.stop()
        elif isinstance(listener, socket.socket):
            if self._accepting is not None:
                logger.warning("The socket had been deleted, and is made again.")
                self._accepting.cancel()
            self._accepting = asyncio.create_task(_accept(listener, self._service))
            self._accepting.add_done_callback(lambda task: task.cancelled() or task.result())

    async def _load_record(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            async with aiofiles.open(self._record, "rb") as file:
                record = msgspec.json.decode(await file.read(), type=dict[str, _Spent] | _Spent)
            for path, place in self._disk.folders.places.items():
                # An earlier release kept one figure, for its one drive.
                spent, at = record.get(str(path), (0, 0)) if isinstance(record, dict) else record
                place.writer.budget.recall(spent, self._cache.clock() - max(time.time() - at, 0))

    def _save_record(self) -> None:
        ahead, places = time.time() - self._cache.clock(), list(self._disk.folders.places.values())
        budgets = {str(place.path): place.writer.budget for place in places}
        record = {path: (each.spent, each.spent_at + ahead) for path, each in budgets.items()}
        write_atomically(self._record, json.dumps(record))

    def _leave(self) -> None:
        self._doorway.close()
        if self._cache.stats.disk_written_bytes:
            self._save_record()

    def _is_small(self) -> bool:
        indexes, pools = self._disk.folders.indexes, self._cache.ram.pools.values()
        blocks = sum(len(runs) for index in indexes for runs in index.runs.values())
        blocks += sum(len(pool.blocks) + pool.free_slots for pool in pools)
        return blocks < COLLECTED_BLOCKS and not any(index.backlog for index in indexes)

    async def serve(self, listener: socket.socket | None) -> NoReturn:
        cache, service = self._cache, self._service
        await self._load_record()
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, service.stop)
        self._listen(listener)
        logger.info("The keeper for %s is up, as pid %d.", self._home.path, os.getpid())
        recorded_bytes, recorded_at, collected_at = 0, float("-inf"), cache.clock()
        concealed_at = float("-inf")
        while not service.has_stopped():
            await asyncio.sleep(TICK_SECONDS if service.stop_by is None else 0.01)
            service.tick()
            if not self._is_mending and service.stop_by is None:
                folders = [index.folder.root.parent for index in self._disk.folders.indexes]
                self._is_mending = True
                self._jobs.run("home", partial(self._mend, folders), self._listen)
            now, written = cache.clock(), cache.stats.disk_written_bytes
            if written > recorded_bytes and now - recorded_at > RECORD_SECONDS:
                recorded_bytes, recorded_at = written, now
                self._jobs.run("chores", self._save_record, bool)
            if self._disk.keyring.path and now - concealed_at > RECORD_SECONDS:
                concealed_at = now
                self._jobs.run("chores", partial(descriptions.conceal, self._home), bool)
            if now - collected_at > RECORD_SECONDS and self._is_small():
                collected_at = now
                gc.collect()
            gc.collect(1)  # Often, so that each new segment's lists are walked alone, and once.
        with contextlib.suppress(OSError):  # A timeout too.
            await asyncio.wait_for(asyncio.to_thread(self._leave), 5)
        logger.info("Stopped.")
        os._exit(0)  # A thread stuck on a dead drive must not keep the process, and its RAM.


def run(home: Home, own_variables: Mapping[str, str] | None) -> NoReturn:
    """`own_variables` are those of `pendra-vllm keeper`; a self-started keeper has none."""

    async def serve() -> NoReturn:
        asyncio.get_running_loop().set_exception_handler(_crash)
        await _Process(home, doorway, own_variables).serve(listener)

    home.settings(own_variables or {})
    listener = (doorway := Doorway(home)).mend()
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    # Shared memory counts against all who map it. A dead keeper is a miss; a dead engine isn't.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    gc.freeze()  # Or each full collection walks all that was imported.
    gc.set_threshold(*gc.get_threshold()[:2], 2**30)
    asyncio.run(serve())
