"""What the divergence finder costs the scheduler, fingerprints included."""

import logging
import random
from functools import partial

from vllm import SamplingParams
from vllm.v1.request import Request

from pendra_vllm.engine.telemetry.divergence import Divergences

from . import measure

ROUNDS = 300


def main() -> None:
    logging.disable(logging.WARNING)
    rows = [["tokens", "unrelated prompts, ms", "a changing stamp, ms"]]
    for length in (1000, 10_000, 100_000):
        fixed, row = random.choices(range(49000), k=length), [f"{length:,}"]
        for stamped in (False, True):
            finder, times = Divergences(16), []
            for number in range(ROUNDS):
                stamp = random.choices(range(49000), k=9 + number % 3)
                rest = fixed if stamped else random.choices(range(49000), k=length)
                request = Request("0", stamp + rest, SamplingParams(), None)
                times.append(measure.timed(partial(finder.observe, request, 0)) * 1000)
            measure.require(bool(finder.lost_tokens) == stamped, "the finder was wrong")
            row.append(measure.spread(times, ".2f"))
        rows.append(row)
    print(f"Median (least-most) of {ROUNDS} prompts. {measure.machine()}.")
    measure.print_table(*rows)


if __name__ == "__main__":
    main()
