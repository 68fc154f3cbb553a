"""The keeper process: its lock, socket and clock."""

import asyncio
import contextlib
import fcntl
import gc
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

from ..rules.budgets import WriteBudget
from . import host
from .cache import Cache
from .connection import Connection
from .governor import Governor, Host
from .home import NO_KEEPER, Home, locked, write_atomically
from .service import Service
from .threads import ThreadJobs, threads_for

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.2
RECORD_SECONDS = 60.0
THREADS = threads_for(len(os.sched_getaffinity(0)))


class AlreadyRunning(OSError):
    pass


def _crash(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> NoReturn:
    """After a bug the books can't be trusted. A dead keeper is a miss, and is started again."""
    logger.critical("%s", context["message"], exc_info=context.get("exception"))
    os._exit(1)


def _listen(home: Home) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    home.socket_file.unlink(missing_ok=True)
    with home.socket_address() as address:
        listener.bind(address)
        os.chmod(address, 0o600)
    listener.listen(256)
    listener.setblocking(False)
    return listener


async def _accept(listener: socket.socket, service: Service) -> None:
    while True:
        try:
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError as error:
            logger.warning("Can't accept a client: %s", error)
            await asyncio.sleep(1)
            continue
        credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] in (0, os.geteuid()):
            Connection(client, service)
        else:
            client.close()


async def _serve(
    home: Home, listener: socket.socket, own_variables: Mapping[str, str] | None
) -> NoReturn:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(_crash)
    jobs = ThreadJobs(THREADS)
    cache = Cache(time.time, jobs)
    record = home.state / "disk-writes.json"  # So that a restart doesn't refill the day's budget.
    with contextlib.suppress(OSError, ValueError):
        async with aiofiles.open(record, "rb") as file:
            spent = msgspec.json.decode(await file.read(), type=tuple[float, float])
        cache.saver.budget = WriteBudget(0, *spent)
    read_memory = partial(host.read_memory, host.memory_cgroups())
    readings = Host(home.path, home.read_file, read_memory, host.read_drive)
    service = Service(cache, Governor(cache, readings, own_variables))
    jobs.after_some = service.advance
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, service.stop)
    accepting = asyncio.create_task(_accept(listener, service))
    accepting.add_done_callback(lambda task: task.result())
    logger.info("The keeper for %s is up, as pid %d.", home.path, os.getpid())

    def save_record() -> None:
        budget = cache.saver.budget
        write_atomically(record, f"[{budget.spent}, {budget.spent_at}]")

    recorded_bytes, recorded_at = 0, 0.0
    while not service.has_stopped():
        await asyncio.sleep(TICK_SECONDS if service.stop_by is None else 0.01)
        service.tick()
        written = cache.tally.disk_written_bytes
        if written > recorded_bytes and time.time() - recorded_at > RECORD_SECONDS:
            recorded_bytes, recorded_at = written, time.time()
            jobs.run("chores", save_record, lambda _: None)
    with contextlib.suppress(OSError):
        home.socket_file.unlink()
        if cache.tally.disk_written_bytes:
            save_record()
    logger.info("Stopped.")
    os._exit(0)  # A thread stuck on a dead drive must not keep the process, and its RAM.


def run(home: Home, own_variables: Mapping[str, str] | None) -> NoReturn:
    """`own_variables` are those of `pendra-vllm keeper`; a self-started keeper has none."""
    home.settings(own_variables or {})
    home.create()
    try:
        lock = os.open(home.lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # One with another host_id has another lock, so only its socket shows that it runs here.
        with locked(home.state / "start.lock"):
            with contextlib.suppress(*NO_KEEPER), home.connect(timeout=1):
                raise BlockingIOError
            listener = _listen(home)
    except BlockingIOError:
        raise AlreadyRunning(f"A keeper is already running for {home.path}.") from None
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    # Shared memory counts against all who map it. A dead keeper is a miss; a dead engine isn't.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    gc.freeze()  # Or each full collection walks all that was imported.
    asyncio.run(_serve(home, listener, own_variables))
