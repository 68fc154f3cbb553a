"""Measures whether the weights are still those that were loaded. For the scheduler's thread."""

import secrets
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger

from ..rules.keys import digest_of
from ..transfer.faults import Contained
from .requests import Requests
from .weights import live_fingerprint

logger = init_logger("vllm.pendra")


class LiveWeights:
    def __init__(
        self, requests: Requests, on_change: Callable[[], None], on_doubt: Callable[[], None]
    ) -> None:
        """`on_doubt`: some of what was cached under the present keys may be of other weights."""
        self.is_due = False  # They may have changed, and are measured before the next request.
        self.is_in_callers_hands = False  # Their code runs between our steps, beside the model.
        self._requests, self._on_change, self._on_doubt = requests, on_change, on_doubt
        self._core: Callable[[], Any] = lambda: None
        self._loaded: str | None = None  # None if they can't be measured.
        self._last: str | None = None
        self._secret = secrets.token_hex(16)
        self._has_computed = False  # Since the last measurement.
        self._is_updating = False  # They have changed since the last request.
        self._measuring = Contained("measure the weights")

    def start(self, core: Callable[[], Any], holds_model: bool) -> None:
        if self._core() is None:  # vLLM comes here again after each wake-up.
            self._core = core
            self._loaded = self._last = self._measure()
            self.is_in_callers_hands = holds_model and not hasattr(core(), "input_queue")

    def _measure(self) -> str | None:
        with self._measuring:
            ranks = self._core().model_executor.collective_rpc(live_fingerprint)
            return digest_of({"ranks": ranks}) if all(ranks) else None
        return None

    def before_request(self) -> None:
        if self.is_due or (self.is_in_callers_hands and not self._requests.any_running()):
            self.check()
        self._has_computed, self._is_updating = True, False

    def after_request(self) -> None:
        if self.is_in_callers_hands and not self._requests.any_running():
            self.check()

    def after_worker_call(self) -> None:
        if self._is_updating or self._loaded is None:  # One update may take a call for each tensor.
            self.assume_changed()
        else:
            self.check(has_cause=True)

    def at_pool_reset(self, asked_for: bool) -> None:
        if self._loaded is None and asked_for:
            self.assume_changed()
        self.check()

    def before_discard(self) -> None:
        if self._loaded is None:
            self.assume_changed()

    def assume_changed(self) -> None:
        self.is_due, self._last = self._loaded is not None, None
        self._enter(secrets.token_hex(16))

    def check(self, has_cause: bool = False) -> None:
        """With no cause to date it by, a change may have come at any time since the last check."""
        if self._loaded is None or "weights" in self._core().model_executor.sleeping_tags:
            return
        if (now := self._measure()) is None:
            self.assume_changed()
            return
        if now != self._last:
            if self._last and self._has_computed and not has_cause:
                self._secret = secrets.token_hex(16)
                self._on_doubt()
            self._is_updating = True
            self._enter(None if now == self._loaded else digest_of({self._secret: now}))
        self._last, self.is_due, self._has_computed = now, False, self._requests.any_running()

    def _enter(self, epoch: str | None) -> None:
        if epoch is None:
            logger.info(
                "Pendra finds the weights as they were loaded, and uses their copies again."
            )
        elif self._requests.epoch is None:
            logger.warning(
                "Pendra starts afresh, in RAM alone: the weights %s.",
                "have changed" if self._loaded else "may have changed, and can't be measured",
            )
        self._requests.change_epoch(epoch)
        self._on_change()
