"""Decides if computing would beat a slow or busy store. The scheduler's thread owns it."""

import time

from ....ipc.protocol import Tier
from ....rules.rates import Rate, loading_clearly_loses
from .requests import RequestState

MIN_MEASURED_TOKENS = 128  # Below this, a step's fixed cost is all that shows.
LEAST_WAIT_SECONDS, MOST_WAIT_SECONDS = 0.01, 0.25  # For the shared store's answer.


class LoadCostModel:
    def __init__(self) -> None:
        self.block_bytes = 0
        self.prefill = Rate(time.monotonic)
        self._prefilling: dict[RequestState, tuple[int, float]] = {}
        self._loading: dict[RequestState, bytes] = {}  # The tier of each block on its way.

    def prefill_began(self, state: RequestState, reused_tokens: int) -> None:
        if (tokens := state.request.num_prompt_tokens - reused_tokens) >= MIN_MEASURED_TOKENS:
            self._prefilling[state] = tokens, time.monotonic()

    def load_began(self, state: RequestState, tiers: bytes) -> None:
        if tiers.count(Tier.RAM) < len(tiers):
            self._loading[state] = tiers

    def step_ended(self) -> None:
        for state, (tokens, began_at) in list(self._prefilling.items()):
            request = state.request
            if request.num_output_tokens or request.is_finished():
                del self._prefilling[state]
                if request.num_computed_tokens >= request.num_prompt_tokens:
                    self.prefill.record(tokens, began_at)
        if self._loading:
            self._loading = {t: blocks for t, blocks in self._loading.items() if t.load_began}

    def worth_waiting(self, tokens: int, lacking: float, round_trip: float) -> float:
        """Seconds, for the shared store's answer about that share of a prompt. 0 is not at all.

        A third of what computing would take, and the less of that the more is a hit already.
        """
        rate = self.prefill.recent()
        allowed = tokens * lacking / rate * lacking / 3 if rate else MOST_WAIT_SECONDS * lacking
        if round_trip > allowed:
            return 0
        return max(min(allowed, MOST_WAIT_SECONDS), LEAST_WAIT_SECONDS) + 2 * round_trip

    def should_compute(self, tiers: bytes, tokens: int, tier: Tier, rate: float | None) -> bool:
        """`tiers` are those of the keys of `tokens` tokens. With no measurement yet, it loads."""
        if not rate or (prefill_rate := self.prefill.recent()) is None:
            return False
        if (first := tiers.find(tier)) < 0:
            return False
        saved_tokens = tokens * (len(tiers.rstrip(b"\0")) - first) / len(tiers)
        blocks = sum(each.count(tier) for each in (tiers, *self._loading.values()))
        queued_tokens = sum(tokens for tokens, _ in self._prefilling.values())
        return loading_clearly_loses(
            blocks * self.block_bytes / rate, (saved_tokens + queued_tokens) / prefill_rate
        )
