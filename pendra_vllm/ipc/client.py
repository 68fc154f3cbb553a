"""Keeps an engine connected, in a thread of its own: it starts a keeper, and reconnects."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Literal

from ..rules.privacy import Reach
from ..rules.settings import SettingsError, resolve
from . import protocol as p
from .connection import Connection, KeeperError, OtherProtocol, start_keeper
from .home import NO_KEEPER, Home, locked

logger = logging.getLogger("vllm.pendra")

START_TIMEOUT_SECONDS = 3.0  # For an engine to wait. A keeper starts in under a second.
RETRY_SECONDS = 0.05
STEADY_SECONDS = 5.0
MAX_BACKOFF_SECONDS = 15.0


class KeeperClient:
    def __init__(
        self,
        home: Home,
        variables: Mapping[str, str],
        role: Literal["scheduler", "worker"],
        engine_id: str,
        on_push: Callable[[Connection, p.Map | p.Unmap, int], None] | None = None,
        on_loss: Callable[[], None] = lambda: None,
        enter_thread: Callable[[], None] = lambda: None,
        on_erase: Callable[[Connection, p.Erase], None] = lambda *_: None,
    ) -> None:
        """`on_loss` returns once no copy is in flight on the lost connection's slots."""
        self.home = home
        self._hello = p.Hello(p.VERSION, role, os.getpid(), engine_id, dict(variables))
        self._on_push, self._on_loss, self._on_erase = on_push, on_loss, on_erase
        self._attach: p.Attach | None = None
        self._connection: Connection | None = None
        self._reach = Reach.PRIVATE
        self._lock = threading.Lock()
        self._connected = threading.Event()
        self._closing = threading.Event()
        self._presence = contextlib.ExitStack()
        self._is_present = self._is_outdated = False
        self._problems: set[str] = set()  # Logged since it last had a keeper.
        self._thread = threading.Thread(
            target=self._keep_up, args=(enter_thread,), name="pendra-client", daemon=True
        )
        self._thread.start()

    @property
    def connection(self) -> Connection | None:
        """None unless the keeper is attached and answering."""
        connection = self._connection
        return connection if connection and self._attach and not connection.stalled else None

    @property
    def reach(self) -> Reach:
        """The most that the settings allow a request. Only a keeper that answers can tell."""
        return self._reach if self.connection else Reach.PRIVATE

    def wait_until_connected(self, timeout: float) -> bool:
        return self._connected.wait(timeout)

    def attach(self, attach: p.Attach) -> None:
        with self._lock:
            if self._attach is None and self._connection is not None:
                self._connection.notify(attach)
            self._attach = self._attach or attach

    def close(self) -> None:
        self._closing.set()
        if connection := self._connection:
            connection.lost.set()
        self._thread.join(2)

    def _keep_up(self, enter_thread: Callable[[], None]) -> None:
        enter_thread()  # The connection's threads, and a keeper that it starts, inherit its cores.
        backoff, start_at, down_since = 1.0, 0.0, time.monotonic()
        while not self._closing.is_set():
            tried_at = time.monotonic()
            self._visit_home()
            try:
                self._serve(Connection(self.home, self._on_push, self._on_order))
            except OSError as error:
                is_absent = not isinstance(error, KeeperError)
                # Beside another protocol's keeper, one start shows whether we could replace it.
                is_untried = isinstance(error, OtherProtocol) and not self._hello.can_replace
                if tried_at >= start_at and (is_absent or is_untried):
                    start_at, backoff = tried_at + backoff, min(2 * backoff, MAX_BACKOFF_SECONDS)
                    self._start_keeper()
                if not is_absent or (tried_at - down_since > 3 and not self._problems):
                    self._complain(error)
            else:
                down_since = time.monotonic()
                # Only a keeper that keeps crashing is backed off from.
                if down_since - tried_at > STEADY_SECONDS or not self.home.socket_file.exists():
                    backoff, start_at = 1.0, down_since + 2 * RETRY_SECONDS
            self._closing.wait(RETRY_SECONDS * (1 if time.monotonic() - down_since < 10 else 10))
        with contextlib.suppress(OSError), self._presence:
            if self._is_present:
                self.home.engine_file(self._hello.engine_id).unlink()

    def _visit_home(self) -> None:
        with contextlib.suppress(SettingsError):
            if (settings := self.home.read_file_if_any()) is not None:
                self._hello.settings = settings
        file = self.home.engine_file(self._hello.engine_id)
        with contextlib.suppress(OSError):
            if self._hello.role == "scheduler" and not (self._is_present and file.exists()):
                self._presence.close()
                self.home.create()
                self.home.running_engines()
                self._presence.enter_context(locked(file, wait=False))
                file.write_text(str(os.getpid()))
                self._is_present = True

    def _on_order(self, connection: Connection, order: p.Erase | p.SettingsUpdate) -> None:
        if isinstance(order, p.SettingsUpdate):
            self._hello.settings, self._reach = order.settings, order.reach
        else:
            self._on_erase(connection, order)

    def _start_keeper(self) -> None:
        try:
            self.home.read_file()  # A keeper refuses a broken one, but only in its own log.
            settings = resolve(self._hello.variables, self._hello.settings)
            if settings.keeper == "auto" and not self._is_outdated:
                self._hello.can_replace = start_keeper(self.home)
                self._is_outdated = not self._hello.can_replace
                if self._is_outdated:
                    raise OSError(
                        "the pendra-vllm that is now installed speaks another protocol. "
                        "Restart this engine"
                    )
        except (OSError, SettingsError) as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        absent = isinstance(error, NO_KEEPER)
        problem = f"none is running for {self.home.path}" if absent else str(error).rstrip(".")
        if problem not in self._problems and self._hello.role == "scheduler":
            logger.warning("Pendra serves uncached until it has a keeper: %s.", problem)
        self._problems.add(problem)

    def _serve(self, connection: Connection) -> None:
        with contextlib.closing(connection):
            welcome = connection.call(self._hello, p.Welcome)
            with self._lock:
                if self._attach is not None:
                    connection.notify(self._attach)
                self._connection = connection
            if self._connected.is_set() and self._hello.role == "scheduler":
                logger.info("Pendra has a keeper again, pid %d.", welcome.pid)
            self._problems.clear()
            self._hello.can_replace = self._is_outdated = False
            self._connected.set()
            if not self._closing.is_set():
                connection.lost.wait()
            self._connection = None
            if self._attach is not None:
                self._attach.again = True
            self._on_loss()
