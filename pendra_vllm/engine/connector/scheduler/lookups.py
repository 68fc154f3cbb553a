"""Asks the keeper about a whole request at once, on the scheduler's thread."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import wait

from vllm.v1.kv_offload.base import OffloadKey

from ....ipc import protocol as p
from ....ipc.connection import Answer, Connection
from ....ipc.protocol import Tier
from ....rules.keys import block_keys_of
from ...telemetry.stats import EngineStats
from .block_keys import BlockKeys
from .load_cost import LoadCostModel
from .requests import Question, RequestState
from .stores.spills import Spills

BLOCKING_SECONDS = 0.0025  # All that the scheduler waits in a step: under 3 ms, with its waking.
GIVE_UP_SECONDS = 1.0  # All that a request waits for one.
FRESH_SECONDS = 2.0
# Of a much longer prompt, only these are asked about first, so that a miss costs next to nothing.
OPENING_BLOCKS = 64


def may_still_wait(state: RequestState) -> bool:
    return time.monotonic() - (state.waiting_since or 0) < GIVE_UP_SECONDS


def forget_answer(state: RequestState) -> None:
    state.asked_at, state.waiting_since = float("-inf"), None
    state.question, state.tiers = None, {}


class Lookups:
    def __init__(
        self,
        block_keys: BlockKeys,
        connection_for: Callable[[RequestState], Connection | None],
        spills: Spills,
        load_cost: LoadCostModel,
        stats: EngineStats,
    ) -> None:
        self._block_keys, self._connection_for = block_keys, connection_for
        self._spills, self._storing = spills, spills.storing
        self._load_cost, self._stats = load_cost, stats
        self._opening = OPENING_BLOCKS * max(block_keys.block_tokens.values())
        self._blocked_seconds = 0.0
        self._openings: list[RequestState] = []  # Of those that may queue.

    def step_ended(self) -> None:
        """A long prompt that queues is asked about in whole, if its opening is held."""
        self._blocked_seconds = 0.0
        openings, self._openings = self._openings, []
        for state in openings:
            if (question := state.question) is None or question.whole or state.finished:
                continue
            if not question.answer.done():
                self._openings.append(state)
            elif self._is_known(state, question):
                self._send(state, whole=True)

    def _is_known(self, state: RequestState, question: Question) -> bool:
        found, storing = question.answer.result(), (key in self._storing for key in question.keys)
        is_held = (isinstance(found, p.Found) and any(found.tiers)) or any(storing)
        return bool(
            is_held or state.pool_hit_tokens or self._spills.owners.held_tokens(state.request)
        )

    def ask(self, state: RequestState, whole: bool = False, may_queue: bool = False) -> None:
        state.found, state.tiers = None, {}
        state.reads_ahead |= may_queue and not state.request.skip_reading_external_kv
        self._send(state, whole)
        self._openings += [state] * may_queue

    def _send(
        self, state: RequestState, whole: bool, shared: tuple[int, float] | None = None
    ) -> None:
        """`shared`: from which key on to ask that store too, and how long to wait for it."""
        state.asked_at, state.awaited_store, state.question = time.monotonic(), None, None
        if connection := self._connection_for(state):
            request, block_keys = state.request, self._block_keys
            whole = whole or not block_keys.needs_opening or request.num_tokens < 8 * self._opening
            tokens = request.num_tokens if whole else self._opening
            keys = block_keys.keys(request, tokens, block_keys.has_partial_tails)
            lookup = p.Lookup(block_keys_of(keys), state.reach, state.owner.tag)
            if state.reads_ahead and state.reused_tokens is None and not state.declined:
                lookup.read_from = block_keys.keys_before(self._spills.owners.held_tokens(request))
            until = None
            if shared:
                lookup.shared_from, lookup.salt = shared[0], state.owner.salt
                until, state.has_asked_shared = state.asked_at + shared[1], True
            state.question = Question(keys, connection.request(lookup)[1], whole, until)

    def started(self, state: RequestState) -> None:
        """Call as it first runs. What it has from RAM is in the pool now, so may leave first."""
        is_news = state.reads_ahead or self._spills.room <= 0
        if is_news and state.found and any(state.found.tiers):
            keys = [key for key, tier in state.tiers.items() if tier] * (self._spills.room <= 0)
            pooled = itertools.compress(keys, self._spills.owners.will_spill(keys))
            if connection := self._connection_for(state):
                connection.notify(p.RequestStarted(block_keys_of(pooled), state.owner.tag))

    def poll(self, state: RequestState) -> bool:
        """Sends, waits a little, and reads. True once it has an answer, or has given up."""
        now = time.monotonic()
        may_block = state.waiting_since is None
        state.waiting_since = state.waiting_since or now
        if state.awaited_store in self._storing and may_still_wait(state):
            return False
        # An answer that the request has already waited for is used however old: it is its turn.
        stale = now - state.asked_at > FRESH_SECONDS and (may_block or not state.question)
        if state.awaited_store or stale or self._was_spilt(state):
            if state.found is not None and not may_still_wait(state):
                self._send(state, whole=True)
            else:
                self.ask(state)
            may_block = True
        while (question := state.question) is not None:
            if may_block and not question.answer.done():
                self._block_on(question.answer, state)
            if question.answer.done():
                self._read(state, question)
                may_block = True
            elif time.monotonic() < (question.shared_until or 0):
                return False
            elif state.found is not None:
                break  # It goes by the older answer, or later requests would take its turn.
            elif self._connection_for(state) and now - state.asked_at < GIVE_UP_SECONDS:
                return False
            else:
                state.question = None
        if self._connection_for(state) is None:
            state.tiers = {}
        return not (state.awaited_store and state.found is None)

    def _was_spilt(self, state: RequestState) -> bool:
        """Since it asked. The pool had those blocks then, and may have lost them by now."""
        return bool(state.tiers) and self._storing.any_ended(state.tiers, state.asked_at)

    def _block_on(self, answer: Answer, state: RequestState) -> None:
        seconds = BLOCKING_SECONDS - self._blocked_seconds
        if seconds > 0 and self._connection_for(state):
            began = time.monotonic()
            wait([answer], seconds)
            self._blocked_seconds += time.monotonic() - began

    def _read(self, state: RequestState, question: Question) -> None:
        state.question = None
        if not isinstance(found := question.answer.result(), p.Found):
            return
        state.restrict(found.reach)
        self._spills.note_answer(state.owner, found)
        if not question.whole and self._is_known(state, question):
            self.ask(state, whole=True)
            return
        tiers, tokens = found.tiers, state.request.num_tokens
        first = len(tiers) * state.pool_hit_tokens // tokens
        past_pool = tiers[first:].replace(bytes([Tier.DISK]), bytes([Tier.RAM]), found.read_ahead)
        if found.ram_usable and self._ask_pool(state, question.keys[first:], past_pool):
            return
        shared, lacking = found.shared, tokens - state.pool_hit_tokens
        rates = {Tier.DISK: found.disk_rate, Tier.SHARED: shared.rate if shared else None}
        for tier, rate in rates.items():
            if self._load_cost.should_compute(past_pool, lacking, tier, rate):
                self._stats.declined(state)
                tiers = tiers.replace(bytes([tier]), bytes([Tier.NONE]))
        state.found, state.tiers = found, dict(zip(question.keys, tiers, strict=True))
        if self._was_spilt(state) and may_still_wait(state):
            self.ask(state, whole=True)
        elif shared and question.shared_until is None and not state.failed_until:
            self._ask_shared(state, shared.round_trip, len(tiers.rstrip(b"\0")))

    def _ask_shared(self, state: RequestState, round_trip: float | None, held_keys: int) -> None:
        """For what this host lacks, if that is enough to be worth the wait."""
        request, block_keys = state.request, self._block_keys
        first = max(held_keys, block_keys.keys_before(state.pool_hit_tokens))
        lacking = (keys := block_keys.keys_before(request.num_tokens - 1)) - first
        may_load = request.prefix_cache_hit_limit is None
        if round_trip is not None and lacking > 0 and may_load:
            wait = self._load_cost.worth_waiting(request.num_tokens, lacking / keys, round_trip)
            if wait:
                self._send(state, whole=True, shared=(first, wait))

    def _ask_pool(self, state: RequestState, keys: list[OffloadKey], tiers: bytes) -> bool:
        """A hybrid's pool can't serve its attention blocks once it has lost their window or state.

        So they take the way through RAM, to join those there. True if the request is to wait.
        """
        if state.has_asked_pool or not (held := len(tiers.rstrip(b"\0"))):
            return False
        end = held + len(self._block_keys.block_tokens) - 1
        absent = (key for key, tier in zip(keys[:end], tiers, strict=False) if not tier)
        state.has_asked_pool = True
        state.awaited_store = self._spills.store_for(state.owner, absent)
        if state.awaited_store:
            state.found, state.tiers = None, {}
        return state.awaited_store is not None
