"""64 clients replay prompts of 1K to 8K tokens from a throttled drive, beside no connector."""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from pendra_vllm.rules.units import MIB
from tests.support.cgroups import slow_reads
from tests.support.models import model
from tests.support.server import prompt

from . import measure
from .contenders import Contender, Pendra
from .disk import add_folder_option, scratch_host
from .workloads import stream, warm_up

LENGTHS = [1030] * 44 + [2050] * 14 + [4100] * 4 + [8100] * 2


def replay(contender: Contender) -> list[str]:
    prompts = [prompt(number, length) for number, length in enumerate(LENGTHS)]
    np.random.default_rng(0).shuffle(prompts)
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = list(threads.map(partial(stream, contender), prompts))
    seconds = [reply.arrivals[0] for reply in replies]
    figures = statistics.mean(seconds), np.percentile(seconds, 99)
    return [*(f"{figure:.1f}" for figure in figures), str(sum(r.reused > 0 for r in replies))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib-a-second", type=measure.positive, default=2)
    add_folder_option(parser)
    options = parser.parse_args()
    rows = [["first token", "mean, s", "p99, s", "requests that loaded"]]
    with (
        scratch_host(options.folder) as scratch,
        slow_reads(scratch.folder, options.mib_a_second * MIB) as words,
    ):
        served = scratch.folder, model("llama"), ["--max-model-len", "8192"]
        plain, ours = Contender(*served), Pendra(*served)
        ours.host.home.write_setting("keeper", "external")
        with plain.host, ours.host:
            ours.host.start_keeper()
            for contender in (plain, ours):
                contender.start()
                warm_up(contender)
            rows.append(["Pendra, nothing saved yet", *replay(ours)])
            ours.host.settle()
            ours.host.stop_keeper()
            ours.host.start_keeper(*words)
            ours.host.await_engines()
            ours.server.reset_pool()
            rows.append([plain.name, *replay(plain)])
            rows.append(["Pendra, from the slow drive", *replay(ours)])
            measure.require(not ours.host.status().evictions["disk"], "a slow file was deleted")
    print(f"Reads are held to {options.mib_a_second} MiB/s. {measure.machine()}.")
    measure.print_table(*rows)


if __name__ == "__main__":
    main()
