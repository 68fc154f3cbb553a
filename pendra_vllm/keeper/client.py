"""An engine's standing connection: it starts the keeper, and comes back after a loss."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Literal

from ..rules.settings import SettingsError
from . import protocol as p
from .home import Home
from .link import KeeperError, Link, start_keeper

logger = logging.getLogger("vllm.pendra")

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
        on_push: Callable[[Link, p.Map | p.Unmap, int], None] | None = None,
        on_loss: Callable[[], None] = lambda: None,
        enter_thread: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_loss` returns once no copy is in flight on the lost link's slots."""
        self.home = home
        self._hello = p.Hello(p.VERSION, role, os.getpid(), engine_id, dict(variables))
        self._on_push = on_push
        self._on_loss = on_loss
        self._attach: p.Attach | None = None
        self._link: Link | None = None
        self._lock = threading.Lock()
        self._connected = threading.Event()
        self._closing = threading.Event()
        self._problem: str | None = None
        self._thread = threading.Thread(
            target=self._keep_up, args=(enter_thread,), name="pendra-client", daemon=True
        )
        self._thread.start()

    @property
    def link(self) -> Link | None:
        """None unless the keeper is attached and answering."""
        link = self._link
        return link if link and self._attach and not link.stalled else None

    def wait_until_connected(self, timeout: float) -> bool:
        return self._connected.wait(timeout)

    def attach(self, attach: p.Attach) -> None:
        with self._lock:
            if self._attach is None and self._link is not None:
                self._link.tell(attach)
            self._attach = self._attach or attach

    def close(self) -> None:
        self._closing.set()
        if link := self._link:
            link.lost.set()
        self._thread.join(2)

    def _keep_up(self, enter_thread: Callable[[], None]) -> None:
        enter_thread()  # The link's threads, and a keeper that it starts, inherit its cores.
        backoff, start_at, down_since = 1.0, 0.0, time.monotonic()
        while not self._closing.is_set():
            tried_at = time.monotonic()
            try:
                self._serve(Link(self.home, self._on_push))
            except OSError as error:
                if isinstance(error, KeeperError) or tried_at - down_since > 3:
                    self._complain(error)
                if not isinstance(error, KeeperError) and tried_at >= start_at:
                    start_at, backoff = tried_at + backoff, min(2 * backoff, MAX_BACKOFF_SECONDS)
                    self._start_keeper()
            else:
                down_since = time.monotonic()
                # Only a keeper that keeps crashing is backed off from.
                if down_since - tried_at > STEADY_SECONDS or not self.home.socket_file.exists():
                    backoff, start_at = 1.0, down_since + 2 * RETRY_SECONDS
            self._closing.wait(RETRY_SECONDS * (1 if time.monotonic() - down_since < 10 else 10))

    def _start_keeper(self) -> None:
        try:
            if self.home.settings(self._hello.variables).keeper == "auto":
                start_keeper(self.home)
        except (OSError, SettingsError) as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        absent = isinstance(error, FileNotFoundError | ConnectionRefusedError)
        problem = f"none is running for {self.home.path}" if absent else str(error)
        if problem != self._problem and self._hello.role == "scheduler":
            logger.warning("Pendra serves uncached until it has a keeper: %s.", problem)
        self._problem = problem

    def _serve(self, link: Link) -> None:
        with contextlib.closing(link):
            welcome = link.call(self._hello, p.Welcome)
            with self._lock:
                if self._attach is not None:
                    link.tell(self._attach)
                self._link = link
            if self._connected.is_set() and self._hello.role == "scheduler":
                logger.info("Pendra has a keeper again, pid %d.", welcome.pid)
            self._problem = None
            self._connected.set()
            if not self._closing.is_set():
                link.lost.wait()
            self._link = None
            if self._attach is not None:
                self._attach.again = True
            self._on_loss()
