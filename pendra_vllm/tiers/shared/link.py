"""One store's client, and whether it answers. The keeper's loop owns it, and never waits for it."""

import importlib.util
import logging
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from ...rules.addresses import Address
from ..codec import LIBRARIES
from ..context import Context, Lane, T
from .backend import Backend, Refused

logger = logging.getLogger(__name__)

PING_SECONDS, RETRY_SECONDS, PAUSE_SECONDS = 0.2, 0.5, 3.0
LATE_SECONDS, LATE_ROUND_TRIPS = 0.2, 4


def missing_client(address: Address) -> str | None:
    extra = "mooncake" if address.parts.scheme == "mooncake" else "valkey"
    if importlib.util.find_spec(extra) is None:
        return f"its client isn't installed. `pip install 'pendra-vllm[{extra}]'` adds it"
    return None


def open_backend(address: Address) -> Backend:
    """Only now is its client imported."""
    if problem := missing_client(address):
        raise OSError(problem)
    for library in LIBRARIES:  # Or the first hit would wait for them.
        importlib.import_module(library)
    if address.parts.scheme == "mooncake":
        from .mooncake import Mooncake

        return Mooncake(address)
    from .valkey import Valkey

    return Valkey(address)


class Link:
    def __init__(self, address: Address, context: Context, on_loss: Callable[[], None]) -> None:
        self.address, self.is_up = address, False
        self.problem: str | None = None
        self._backend: Backend | None = None
        self._on_loss, self._clock, self._jobs = on_loss, context.clock, context.jobs
        self._stats = context.stats
        self._round_trips: deque[float] = deque(maxlen=4)
        self._pinged_at, self._ping_due = math.inf, -math.inf  # The first while one is under way.
        self._is_expiring = self._is_closed = False

    def round_trip(self, asked_at: float) -> float | None:
        """None unless it answers just now. `asked_at` is of the oldest question that is open."""
        if not self.is_up:
            return None
        seconds = min(self._round_trips)  # A busy core only adds.
        waited = self._clock() - min(self._pinged_at, asked_at)
        return None if waited > LATE_SECONDS + LATE_ROUND_TRIPS * seconds else seconds

    def advance(self, ttl: float) -> None:
        def ping() -> float:
            self._backend = backend = self._backend or open_backend(self.address)
            if not self.is_up:
                backend.connect()
            began = self._clock()
            backend.ping(ttl)
            return self._clock() - began

        if self._pinged_at == math.inf and self._clock() >= self._ping_due:
            self._pinged_at = self._clock()
            self._jobs.run("ping", ping, self._pinged)

    def _pinged(self, seconds: float | OSError) -> None:
        self._pinged_at = math.inf
        self._ping_due = max(self._clock() + PING_SECONDS, self._ping_due)
        if self._is_closed:
            self.close()
        elif isinstance(seconds, OSError):
            self._failed(seconds, RETRY_SECONDS)
        elif self._ping_due <= self._clock() + PING_SECONDS:  # Or a transfer has failed meanwhile.
            if not self.is_up:
                logger.info("The shared store at %s answers.", self.address)
            self.is_up, self.problem = True, None
            self._round_trips.append(seconds)
            if not self._is_expiring:
                self._is_expiring = True
                self.run("shared-write", lambda backend: backend.expire(), self._expired)

    def _expired(self, _: object) -> None:
        self._is_expiring = False

    def run(
        self, lane: Lane, work: Callable[[Backend], T], then: Callable[[T | OSError], Any]
    ) -> None:
        """Only while it is up."""

        def ended(result: T | OSError) -> None:
            if isinstance(result, OSError) and not isinstance(result, Refused) and self.is_up:
                # Its master may answer a ping while the node with the bytes hangs.
                is_hung = isinstance(result, TimeoutError)
                self._failed(result, PAUSE_SECONDS if is_hung else RETRY_SECONDS)
            then(result)

        backend = self._backend
        assert backend is not None
        self._jobs.run(lane, lambda: work(backend), ended)

    def give_up(self) -> None:
        """A transfer is past its deadline."""
        self._failed(TimeoutError("it is too slow"), PAUSE_SECONDS)

    def _failed(self, error: OSError, pause: float) -> None:
        why = str(error.strerror or error).rstrip(".")
        problem = f"The shared store at {self.address} can't be used: {why}"
        if self.is_up or self.problem is None:
            logger.warning("%s.", problem)
            self._stats.shared_errors["unreachable"] += 1
        self.is_up, self.problem, self._ping_due = False, problem, self._clock() + pause
        self._round_trips.clear()
        self._on_loss()

    def close(self) -> None:
        self.is_up, self._is_closed = False, True
        if self._backend and self._pinged_at == math.inf:
            self._jobs.run("ping", self._backend.close, bool)
