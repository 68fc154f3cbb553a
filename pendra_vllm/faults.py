"""Keeps our exceptions from reaching vLLM, where they would end the engine. For any thread."""

import logging
import time
from collections.abc import Callable
from types import TracebackType

logger = logging.getLogger("vllm.pendra")

LOG_SECONDS = 60.0


class Contained:
    """Like `contextlib.suppress`, so what follows a `return` inside it is the path for errors.

    It logs once a minute at most.
    """

    def __init__(self, what: str, then: Callable[[Exception], None] = lambda _: None) -> None:
        self._what = what
        self._then = then
        self._logged_at = float("-inf")

    def __enter__(self) -> None:
        return None

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        if time.monotonic() - self._logged_at > LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.warning("Pendra failed to %s. Serving goes on.", self._what, exc_info=error)
        self._then(error)
        return True
