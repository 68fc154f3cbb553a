"""Decode throughput at many streams, beside no connector."""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tests.support.server import prompt

from .. import measure
from ..contenders import Contender, Pendra
from ..workloads import in_turn
from .sizes import OPENING_TOKENS, Size

TARGET = 0.99
GAPS, PREEMPTIONS = "vllm:inter_token_latency_seconds", "vllm:num_preemptions_total"


class Round(NamedTuple):
    rate: float  # Tokens a second, with all the streams' arrivals and ends.
    gap: float  # The mean between two tokens of a stream, in ms, by vLLM's own count.
    preempted: float


def decode(contender: Contender, size: Size, number: int) -> Round:
    """One request holds every stream: a client that read each token would be the limit."""
    prompts = [prompt(("decoding", number, n), OPENING_TOKENS) for n in range(size.streams)]
    body = {"prompt": prompts, "max_tokens": size.new_tokens, "temperature": 0, "ignore_eos": True}
    before, began = contender.server.metrics(), time.perf_counter()
    reply = contender.server.post("/v1/completions", body)
    seconds = time.perf_counter() - began
    tokens = reply.json()["usage"]["completion_tokens"]
    measure.require(tokens == size.streams * size.new_tokens, f"{contender.name} stopped early")
    counts = {name: n - before.get(name, 0) for name, n in contender.server.metrics().items()}
    contender.finish_writes()  # Or they would slow the next one's turn.
    contender.free_disk()
    gap = 1000 * counts[f"{GAPS}_sum"] / counts[f"{GAPS}_count"]
    return Round(tokens / seconds, gap, counts[PREEMPTIONS])


class Decoding:
    def __init__(self, contenders: Sequence[Contender], size: Size) -> None:
        self._contenders, self._size = contenders, size
        self._rounds: list[dict[str, Round]] = []

    def run(self, deadline: float) -> None:
        """As many rounds as there is time for."""
        for number in range(self._size.most_rounds):
            began, order = time.time(), in_turn(self._contenders, number)
            self._rounds.append({c.name: decode(c, self._size, number) for c in order})
            if 1.5 * (time.time() - began) > deadline - time.time():
                return

    def show(self) -> None:
        if not self._rounds:
            return
        rates = {name: [round[name].rate for round in self._rounds] for name in self._rounds[0]}
        gaps = ([round[name].gap for round in self._rounds] for name in rates)
        base = rates.get(Contender.name)
        ratios = {name: list(np.divide(rates[name], base)) for name in rates if base}
        measure.print_table(
            [f"decoding, {self._size.streams} streams", *rates],
            ["tokens/s", *(measure.spread(values, ",.0f") for values in rates.values())],
            [
                "to no connector",
                *(measure.spread(ratios[n], ".3f") if base else "-" for n in rates),
            ],
            ["between tokens, ms", *(measure.spread(values, ".2f") for values in gaps)],
        )
        most = max(each.preempted for round in self._rounds for each in round.values())
        print(f"Streams preempted in a round: at most {most:.0f}.")
        print(f"Median (least-most) of {len(self._rounds)} interleaved rounds.")
        if ours := ratios.get(Pendra.name):
            verdict = "met" if statistics.median(ours) >= TARGET else "missed"
            doubt = ", with rounds on both sides of it" * bool(min(ours) < TARGET <= max(ours))
            print(f"Pendra's median {verdict} the target of {TARGET}{doubt}.")
        for pendra in (c for c in self._contenders if isinstance(c, Pendra)):
            # A store that it skips costs it nothing, which would flatter it.
            tiers = pendra.host.status().skipped_stores
            skipped = {tier: causes for tier, causes in tiers.items() if causes}
            print(f"Blocks that Pendra didn't store: {skipped or 'none'}.")
