"""One connection to the keeper, with a reading and a writing thread. Any thread may call it."""

import contextlib
import itertools
import os
import queue
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from subprocess import DEVNULL, run

import msgspec

from ..rules.settings import HOME_VARIABLE
from ..rules.units import MIB
from . import protocol as p
from .home import Home

STALLED_SECONDS = 1.0
MAX_UNSENT_MESSAGES = 20_000
Answer = Future[p.Reply]


class KeeperError(OSError):
    pass


class OtherProtocol(KeeperError):
    pass


def start_keeper(home: Home) -> bool:
    """Returns at once: False if the installed package now speaks another protocol.

    If a keeper is running already, the new one just exits.
    """
    home.create()
    too_long = home.log_file.exists() and home.log_file.stat().st_size > MIB
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if too_long else 0)
    # With these, the OpenMP library that vLLM preloads would bind the keeper to the model's core.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_", "KMP_"))}
    env[HOME_VARIABLE] = str(home.path)
    command = [sys.executable, "-P", "-m", "pendra_vllm.keeper", p.VERSION]
    with open(os.open(home.log_file, flags, 0o600), "wb") as log:
        done = run(command, env=env, stdin=DEVNULL, stdout=log, stderr=log, start_new_session=True)
    return done.returncode != p.OTHER_PROTOCOL


class Connection:
    def __init__(
        self,
        home: Home,
        on_push: Callable[["Connection", p.Map | p.Unmap, int], None] | None = None,
        on_order: Callable[["Connection", p.Erase | p.SettingsUpdate], None] = lambda *_: None,
    ) -> None:
        """Both run in the reading thread. `on_push` owns the descriptor of a `Map`."""
        self._socket = home.connect(STALLED_SECONDS)
        self.lost = threading.Event()
        self._on_push, self._on_order = on_push, on_order
        self._ids = itertools.count(1)
        self._awaited: dict[int, Answer] = {}
        self._lock = threading.Lock()
        self._heard_at = time.monotonic()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._unsent = 0  # Frames that the writing thread has yet to finish.
        self._sending = threading.Lock()
        self._threads = [
            threading.Thread(target=target, name="pendra-socket", daemon=True)
            for target in (self._read, self._write)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def stalled(self) -> bool:
        """Lost, or silent for long although it owes an answer. It may yet come back."""
        silent = bool(self._awaited) and time.monotonic() - self._heard_at > STALLED_SECONDS
        return silent or self.lost.is_set()

    def request(self, message: p.Request | msgspec.Raw) -> tuple[int, Answer]:
        """It may be encoded already. The answer is `Refused` if the connection is lost first."""
        id, answer = next(self._ids), Answer()
        with self._lock:
            if self.lost.is_set():
                answer.set_result(p.Refused("the keeper has gone"))
                return id, answer
            if not self._awaited:
                self._heard_at = time.monotonic()
            self._awaited[id] = answer
        self._send(p.encode_frame(id, message))
        return id, answer

    def notify(self, message: p.Request) -> None:
        if self._unsent > MAX_UNSENT_MESSAGES:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)  # Gives the connection up.
        elif not self.lost.is_set():
            self._send(p.encode_frame(0, message))

    def _send(self, frame: bytes) -> None:
        """Waking the writing thread takes longer than the keeper does, so it gets only the rest."""
        with self._sending:
            if not self._unsent:
                with contextlib.suppress(OSError):
                    frame = frame[self._socket.send(frame, socket.MSG_DONTWAIT) :]
            if frame:
                self._unsent += 1
                self._outbox.put(frame)

    def call(self, message: p.Request, expected: type[p.M], timeout: float = 5.0) -> p.M:
        """Waits for the answer."""
        try:
            reply = self.request(message)[1].result(timeout)
        except TimeoutError:
            raise KeeperError(f"the keeper didn't answer within {timeout:g} s") from None
        if isinstance(reply, p.Refused) and reply.other_protocol:
            raise OtherProtocol(f"{reply.reason}. `pendra-vllm stop` ends it")
        if not isinstance(reply, expected):
            raise KeeperError(getattr(reply, "reason", "the keeper's answer makes no sense"))
        return reply

    def close(self) -> None:
        """This ends our leases, so no copy may be in flight. Waits for the threads."""
        self._outbox.put(None)
        self._threads[1].join(0.2)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        with self._sending:
            self._socket.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (frame := self._outbox.get()) is not None:
                self._socket.sendall(frame)
                with self._sending:
                    self._unsent -= 1

    def _read(self) -> None:
        frames = p.FrameReader(p.REPLIES)
        fds: deque[int] = deque()
        try:
            while True:
                data, received, flags, _ = socket.recv_fds(self._socket, 64 * 1024, 16)
                fds += received
                if not data or flags & socket.MSG_CTRUNC:
                    return
                self._heard_at = time.monotonic()
                for id, message in frames.feed(data):
                    if isinstance(message, p.Map | p.Unmap) and self._on_push:
                        fd = fds.popleft() if isinstance(message, p.Map) else -1
                        self._on_push(self, message, fd)
                    elif isinstance(message, p.Erase | p.SettingsUpdate):
                        self._on_order(self, message)
                    elif answer := self._awaited.pop(id, None):
                        answer.set_result(message)
        except (OSError, p.ProtocolError):
            return
        finally:
            for fd in fds:
                os.close(fd)
            with self._lock:
                self.lost.set()
            while self._awaited:
                self._awaited.popitem()[1].set_result(p.Refused("the keeper has gone"))


@contextlib.contextmanager
def open_connection(home: Home) -> Iterator[Connection]:
    """For a tool, which only looks or gives orders."""
    with contextlib.closing(Connection(home)) as connection:
        connection.call(p.Hello(p.VERSION, "tool", os.getpid()), p.Welcome)
        yield connection


def call_keeper(home: Home, message: p.Request, expected: type[p.M], timeout: float = 5.0) -> p.M:
    with open_connection(home) as connection:
        return connection.call(message, expected, timeout)
