"""Asks the keeper about a whole request at once, and never waits long for it."""

import time
from collections.abc import Callable, Container
from concurrent.futures import wait

from ..keeper import protocol as p
from ..keeper.link import Answer, Link
from ..keeper.protocol import Tier
from ..rules.keys import copy_keys
from .counts import Counts
from .grid import Grid
from .pace import Pace
from .requests import Question, Tracked

BLOCKING_SECONDS = 0.0025  # All that the scheduler waits in a step: under 3 ms, with its waking.
GIVE_UP_SECONDS = 1.0  # All that a request waits for one.
FRESH_SECONDS = 2.0
# Of a much longer prompt, only these are asked about first, so that a miss costs next to nothing.
OPENING_BLOCKS = 64


def is_patient(tracked: Tracked) -> bool:
    return time.monotonic() - (tracked.waiting_since or 0) < GIVE_UP_SECONDS


def forget_answer(tracked: Tracked) -> None:
    tracked.asked_at, tracked.waiting_since = float("-inf"), None
    tracked.question, tracked.tiers = None, {}


class Lookups:
    def __init__(
        self,
        grid: Grid,
        link_for: Callable[[Tracked], Link | None],
        storing: Container[bytes],
        pace: Pace,
        counts: Counts,
    ) -> None:
        self._grid = grid
        self._link_for = link_for
        self._storing = storing
        self._pace = pace
        self._counts = counts
        self._opening = OPENING_BLOCKS * max(grid.block_tokens.values())
        self._blocked_seconds = 0.0
        self.ram_blocks = 0  # How many the RAM tier may hold, by the latest answer.

    def step_ended(self) -> None:
        self._blocked_seconds = 0.0

    def ask(self, tracked: Tracked, whole: bool = False) -> None:
        tracked.found, tracked.tiers = None, {}
        self._send(tracked, whole)

    def _send(self, tracked: Tracked, whole: bool) -> None:
        tracked.asked_at, tracked.awaited_store, tracked.question = time.monotonic(), None, None
        if link := self._link_for(tracked):
            request, grid = tracked.request, self._grid
            whole = whole or not grid.needs_opening or request.num_tokens < 8 * self._opening
            tokens = request.num_tokens if whole else self._opening
            keys = grid.keys(request, tokens, grid.has_partial_tails)
            answer = link.ask(p.Lookup(copy_keys(keys), tracked.private))[1]
            tracked.question = Question(keys, answer, whole)
            answer.add_done_callback(lambda _: tracked.learn_privacy(answer.result()))

    def has_answer(self, tracked: Tracked) -> bool:
        """Call before vLLM looks a request's keys up. If not, the request waits a step."""
        now = time.monotonic()
        block = tracked.waiting_since is None
        tracked.waiting_since = tracked.waiting_since or now
        if tracked.awaited_store in self._storing and is_patient(tracked):
            return False
        # An answer that the request has already waited for is used however old: it is its turn.
        stale = now - tracked.asked_at > FRESH_SECONDS and (block or not tracked.question)
        if tracked.awaited_store or stale:
            if tracked.found is not None and not is_patient(tracked):
                self._send(tracked, whole=True)
            else:
                self.ask(tracked)
            block = True
        while (question := tracked.question) is not None:
            if block and not question.answer.done():
                self._block_on(question.answer, tracked)
            if question.answer.done():
                self._read(tracked, question)
                block = True
            elif tracked.found is not None:
                break  # It goes by the older answer, or later requests would take its turn.
            elif self._link_for(tracked) and now - tracked.asked_at < GIVE_UP_SECONDS:
                return False
            else:
                tracked.question = None
        if self._link_for(tracked) is None:
            tracked.tiers = {}
        return True

    def _block_on(self, answer: Answer, tracked: Tracked) -> None:
        if (seconds := BLOCKING_SECONDS - self._blocked_seconds) > 0 and self._link_for(tracked):
            began = time.monotonic()
            wait([answer], seconds)
            self._blocked_seconds += time.monotonic() - began

    def _read(self, tracked: Tracked, question: Question) -> None:
        tracked.question = None
        if not isinstance(found := question.answer.result(), p.Found):
            return
        tracked.learn_privacy(found)
        self.ram_blocks = found.ram_blocks
        storing = (key in self._storing for key in question.keys)
        if not question.whole and (any(found.tiers) or tracked.pool_tokens or any(storing)):
            self.ask(tracked, whole=True)
            return
        tiers, tokens = found.tiers, tracked.request.num_tokens
        past_pool = tiers[len(tiers) * tracked.pool_tokens // tokens :]
        if self._pace.should_compute(past_pool, tokens - tracked.pool_tokens, found.disk_rate):
            self._counts.declined(tracked)
            tiers = tiers.replace(bytes([Tier.DISK]), bytes([Tier.NONE]))
        tracked.found, tracked.tiers = found, dict(zip(question.keys, tiers, strict=True))
