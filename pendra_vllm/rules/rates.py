"""Measured speeds, and the choice between loading from disk and computing."""

from collections.abc import Callable

HALF_LIFE_SECONDS = 5.0  # Of work done, not of time passed.
CLEAR_FACTOR, CLEAR_SECONDS = 2.0, 1.0


class Rate:
    """Amount a second while there is work, however many pieces of it overlap."""

    def __init__(self, clock: Callable[[], float], valid_seconds: float = float("inf")) -> None:
        self._clock = clock
        self._valid_seconds = valid_seconds
        self._amount = self._seconds = 0.0
        self._ended_at = float("-inf")

    def record(self, amount: int, began_at: float) -> None:
        now = self._clock()
        seconds = max(now - max(began_at, self._ended_at), 0)
        stale = began_at - self._ended_at > self._valid_seconds
        fade = 0 if stale else 0.5 ** (seconds / HALF_LIFE_SECONDS)
        self._amount, self._seconds = self._amount * fade + amount, self._seconds * fade + seconds
        self._ended_at = now

    def recent(self) -> float | None:
        """None once it is out of date, so that the work is tried, and measured, again."""
        if not self._seconds or self._clock() - self._ended_at > self._valid_seconds:
            return None
        return self._amount / self._seconds


def loading_clearly_loses(load_seconds: float, compute_seconds: float) -> bool:
    return load_seconds > max(CLEAR_FACTOR * compute_seconds, compute_seconds + CLEAR_SECONDS)
