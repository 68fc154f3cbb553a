"""Sends the keeper orders: status, reload, stop."""

import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from ..ipc import protocol as p
from ..ipc.connection import Connection, KeeperError, OtherProtocol, call_keeper
from ..ipc.home import NO_KEEPER, Home
from ..keeper.service import STOP_SECONDS

MENDING_SECONDS = 2.0  # A keeper makes a deleted socket again well within this.
T = TypeVar("T")


def _connect(home: Home, attempt: Callable[[], T]) -> T | None:
    """None if no keeper is running."""
    deadline = time.monotonic() + MENDING_SECONDS
    while True:
        with contextlib.suppress(*NO_KEEPER):
            return attempt()
        if not home.has_keeper():
            return None
        if time.monotonic() > deadline:
            raise KeeperError(f"a keeper is running, but has no socket. See {home.log_file}")
        time.sleep(0.05)


def call(home: Home, message: p.Request, expected: type[p.M], timeout: float = 5) -> p.M | None:
    """None if no keeper is running."""
    return _connect(home, lambda: call_keeper(home, message, expected, timeout))


def fetch_status(home: Home) -> p.Status | None:
    return call(home, p.GetStatus(), p.Status)


def reload(home: Home) -> bool:
    """Whether a keeper has taken the new settings."""
    try:
        return call(home, p.Reload(), p.Done) is not None
    except OtherProtocol:  # It follows the file by itself.
        return True


def stop(home: Home) -> str:
    engines: list[p.EngineStatus] = []
    with contextlib.suppress(OSError):
        engines = status.engines if (status := fetch_status(home)) else []
    running = {str(engine.pid) for engine in engines} | set(home.running_engines().values())
    # With no greeting, so that it works on any version's keeper.
    if (connection := _connect(home, lambda: Connection(home))) is None:
        return "No keeper is running."
    with contextlib.closing(connection):
        connection.request(p.Stop())
        if not connection.lost.wait(STOP_SECONDS + 5):
            raise KeeperError(f"the keeper doesn't stop. See {home.log_file}")
    message = "The keeper has finished its writes and stopped."
    if not running:
        return message
    return (
        f"{message} Engines are still attached (pid {', '.join(sorted(running))}). They start "
        "another keeper, or with keeper = external serve uncached until you do."
    )
