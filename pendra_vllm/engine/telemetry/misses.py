"""Gives each prompt token a tier or a reason. The scheduler's thread owns it.

The keeper is asked as a request first runs, and answers during its prefill. The request is counted
when vLLM counts it, at its first token, so the sums agree.
"""

import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.metrics.stats import PrefillStats

from ...ipc import protocol as p
from ...ipc.connection import Answer, Connection
from ...ipc.descriptions import Blocks
from ...rules.privacy import Reach
from ...rules.reasons import Reason
from .incompatible import Incompatible, keys_at
from .stats import EngineStats, RequestStats

MAX_SAMPLES = 256  # Of a prompt's missed blocks. Each stands for those since the one before.
ANSWER_SECONDS = 1.0
MAX_UNSENT = 4096


class Asker(NamedTuple):
    connection: Connection
    reach: Reach
    salt: bytes


def groups_to_ask(config: OffloadingConfig) -> list[Blocks]:
    """One with full attention if there is any, and then one with a window or a state."""
    kinds = {group.sliding_window_size_in_chunks is not None: group for group in config.groups}
    chosen = (kinds[has_window] for has_window in sorted(kinds))
    return [Blocks(x.group_id, x.tokens_per_block, config.cache.tokens_per_hash) for x in chosen]


@dataclass(eq=False)
class _Started:
    state: RequestStats
    prefill: PrefillStats
    reused: dict[str, int]
    lost: int  # To a divergence.
    first: int  # Of the tokens that the keeper is asked about.
    ends: list[int]
    answer: Answer | None
    is_counted: bool = False
    give_up_at: float = 0.0


def _tokens_by_reason(started: _Started, reasons: bytes | None) -> Counter[Reason]:
    state, start = started.state, started.first
    missed, cause = Counter[Reason](), Reason.DECLINED
    may_reuse = state.request.prefix_cache_hit_limit is None
    if state.found is None and may_reuse:  # Its lookup got no answer in time.
        cause = Reason.UNAVAILABLE
    for place, end in enumerate(started.ends):
        reason = Reason(reasons[place]) if reasons else Reason.UNAVAILABLE
        if reason is Reason.NOT_SAVED and not may_reuse:  # The pool may well have it.
            reason = Reason.DECLINED
        cause = reason or cause  # A block that is held is of no use without those before it.
        missed[cause] += end - start
        start = end
    missed[Reason.NEW] += started.prefill.num_prompt_tokens - start
    missed[Reason.DIVERGED] = min(started.lost, missed[Reason.NEW])
    missed[Reason.NEW] -= missed[Reason.DIVERGED]
    reused = state.reused_tokens or 0
    missed[Reason.TRANSFERRED] = reused - sum(started.reused.values())
    missed[Reason.LOAD_FAILED] += started.first - reused
    return missed


class Misses:
    def __init__(self, stats: EngineStats, groups: list[Blocks], others: Incompatible) -> None:
        self.unsent: deque[p.Served] = deque(maxlen=MAX_UNSENT)  # The session's thread takes them.
        self.awaits_keeper = False
        self._stats, self._groups, self._others = stats, groups, others
        self._started: list[_Started] = []

    def started(self, state: RequestStats, lost: int, asker: Asker | None) -> None:
        """Call as a request first runs."""
        request, reused, size = state.request, state.reused_tokens or 0, self._groups[0].tokens
        if request.prefill_stats is None:
            return
        first = max(reused, state.failed_until)
        # A prompt's last token is always computed, and so is the block that it is in.
        hashed = len(request.block_hashes) * self._groups[0].hash_tokens
        last = min(request.num_prompt_tokens - 1, hashed) // size * size
        step = size * -(-max(last - first, 1) // (size * MAX_SAMPLES))
        ends, answer = list(range(last, first, -step))[::-1], None
        if ends and asker:
            groups = [keys_at(list(request.block_hashes), x, ends) for x in self._groups]
            others = self._others.keys(request, ends, reused)
            answer = asker.connection.request(p.WhyMissed(groups, others, *asker[1:]))[1]
        tokens = self._stats.by_tier(state)
        self._started.append(
            _Started(state, request.prefill_stats, tokens, lost, first, ends, answer)
        )

    def count(self) -> bool:
        """Call after each step. Returns whether any count has changed."""
        started, self._started, self.awaits_keeper = self._started, [], False
        for each in started:
            request = each.state.request
            if request.prefill_stats is None:  # vLLM has taken them.
                if not self._count(each):
                    self._started.append(each)
                    self.awaits_keeper = True
            elif not request.is_finished():
                self._started.append(each)
        return self.awaits_keeper or len(self._started) < len(started)

    def _count(self, started: _Started) -> bool:
        """False while the keeper's answer is due."""
        state, answer, now = started.state, started.answer, time.monotonic()
        if not started.is_counted:
            started.is_counted, started.give_up_at = True, now + ANSWER_SECONDS
            self._stats.reused(state, started.reused)
        if answer and not answer.done() and now < started.give_up_at:
            return False
        reply = answer.result() if answer and answer.done() else None
        tokens = _tokens_by_reason(started, reply.reasons if isinstance(reply, p.Why) else None)
        self._stats.missed(missed := {why.label: count for why, count in tokens.items() if count})
        reused = {tier: count for tier, count in started.reused.items() if count}
        id, total = p.short_id(state.request.request_id), started.prefill.num_prompt_tokens
        self.unsent.append(p.Served(id, time.time(), total, reused, missed))
        return True
