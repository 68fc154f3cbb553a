"""Measures whether the weights are still those that were loaded. For the scheduler's thread."""

import contextlib
import secrets
from collections.abc import Callable, Iterator

from vllm.logger import init_logger

from ....faults import Contained
from ....rules.keys import digest_of
from ...identity.weights import live_fingerprint
from .engine_core import Core
from .requests import Requests

logger = init_logger("vllm.pendra")


class LiveWeights:
    def __init__(
        self, requests: Requests, on_change: Callable[[], None], on_doubt: Callable[[], None]
    ) -> None:
        """`on_doubt`: some of what was cached under the present keys may be of other weights."""
        self._requests, self._on_change, self._on_doubt = requests, on_change, on_doubt
        self._core: Core | None = None
        self._loaded: str | None = None  # None if they can't be measured.
        self._last: str | None = None  # None if they are to be measured before the next request.
        self._secret = secrets.token_hex(16)
        self._is_in_callers_hands = False
        self._has_computed = False  # Since the last measurement.
        self._is_updating = False  # They have changed since the last request.
        self._measuring = Contained("measure the weights")

    def start(self, core: Core) -> None:
        self._core, self._is_in_callers_hands = core, core.is_in_callers_hands()
        self._loaded = self._last = self._measure(core)

    def _measure(self, core: Core) -> str | None:
        with self._measuring:
            ranks = core.call_workers(live_fingerprint)
            return digest_of({"ranks": ranks}) if all(ranks) else None
        return None

    def before_request(self) -> None:
        if self._last is None or (self._is_in_callers_hands and not self._requests.any_running()):
            self.check()
        self._has_computed, self._is_updating = True, False

    def after_request(self) -> None:
        if self._is_in_callers_hands and not self._requests.any_running():
            self.check()

    def _before_change(self) -> None:
        """Or an earlier edit, which requests have run on, would be put down to this one."""
        if self._has_computed and self._last:
            self.check()
        self._has_computed = False

    def before_load(self) -> None:
        self._before_change()
        self.assume_changed()

    @contextlib.contextmanager
    def worker_call(self) -> Iterator[None]:
        self._before_change()
        # One update may take a call for each tensor, so those after the first aren't measured.
        follow = self.assume_changed if self._is_updating or not self._loaded else self.check
        try:
            yield
        except TimeoutError:  # It may still be running.
            follow = self.assume_changed
            raise
        finally:
            follow()

    def at_pool_reset(self, asked_for: bool) -> None:
        if asked_for:
            self.assume_changed_if_unmeasured()
        self.check()

    def assume_changed_if_unmeasured(self) -> None:
        if self._loaded is None:
            self.assume_changed()

    def assume_changed(self) -> None:
        self._last = None
        self._enter(secrets.token_hex(16))

    def check(self) -> None:
        if self._core is None or self._loaded is None or self._core.weights_are_away():
            return
        if (now := self._measure(self._core)) is None:
            self.assume_changed()
            return
        if now != self._last:
            if self._last and self._has_computed:  # The change may have come at any time since.
                self._secret = secrets.token_hex(16)
                self._on_doubt()
            self._is_updating = True
            self._enter(None if now == self._loaded else digest_of({self._secret: now}))
        self._last, self._has_computed = now, self._requests.any_running()

    def _enter(self, epoch: str | None) -> None:
        if epoch is None:
            logger.info("Pendra finds the weights as they were loaded, and uses their copies.")
        elif self._requests.epoch is None:
            how = "have changed" if self._loaded else "may have changed, and can't be measured"
            logger.warning("Pendra starts afresh, in RAM alone: the weights %s.", how)
        self._requests.change_epoch(epoch)
        self._on_change()
