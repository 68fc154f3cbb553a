"""Decides if computing would beat a slow or busy drive. The scheduler's thread owns it."""

import time

from ....ipc.protocol import Tier
from ....rules.rates import Rate, loading_clearly_loses
from .requests import RequestState

MIN_MEASURED_TOKENS = 128  # Below this, a step's fixed cost is all that shows.


class LoadCostModel:
    def __init__(self) -> None:
        self.block_bytes = 0
        self.prefill = Rate(time.monotonic)
        self._prefilling: dict[RequestState, tuple[int, float]] = {}
        self._loading: dict[RequestState, int] = {}  # Blocks on their way from the disk.

    def prefill_began(self, state: RequestState, reused_tokens: int) -> None:
        if (tokens := state.request.num_prompt_tokens - reused_tokens) >= MIN_MEASURED_TOKENS:
            self._prefilling[state] = tokens, time.monotonic()

    def load_began(self, state: RequestState, disk_blocks: int) -> None:
        if disk_blocks:
            self._loading[state] = disk_blocks

    def step_ended(self) -> None:
        for state, (tokens, began_at) in list(self._prefilling.items()):
            request = state.request
            if request.num_output_tokens or request.is_finished():
                del self._prefilling[state]
                if request.num_computed_tokens >= request.num_prompt_tokens:
                    self.prefill.record(tokens, began_at)
        if self._loading:
            self._loading = {t: blocks for t, blocks in self._loading.items() if t.load_began}

    def should_compute(self, tiers: bytes, tokens: int, disk_rate: float | None) -> bool:
        """`tiers` are those of the keys of `tokens` tokens. With no measurement yet, it loads."""
        if not disk_rate or (prefill_rate := self.prefill.recent()) is None:
            return False
        if (first := tiers.find(Tier.DISK)) < 0:
            return False
        saved_tokens = tokens * (len(tiers.rstrip(b"\0")) - first) / len(tiers)
        blocks = tiers.count(Tier.DISK) + sum(self._loading.values())
        queued_tokens = sum(tokens for tokens, _ in self._prefilling.values())
        return loading_clearly_loses(
            blocks * self.block_bytes / disk_rate, (saved_tokens + queued_tokens) / prefill_rate
        )
